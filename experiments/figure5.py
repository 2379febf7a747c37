"""Figure 5 of the RP-layer paper: a fine-tuned Li layer with and without ReLU, against k."""

from matplotlib.figure import Figure

from experiments.common import Experiment, main, training
from experiments.networks import SHRINK, network
from experiments.tables import markdown, percent, points
from rp_jax.pipeline.config import updated

SIZES = {"mnist": ((100, 300, 500, 700), 300), "synthetic": ((1000, 2000, 3000, 4000), 3000)}
"""The values of k, and the one hidden layer."""

LAYERS = {"linear": "linear", "relu": "ReLU"}


def figure5(experiment: Experiment) -> None:
    configs = {}
    for data, (dims, hidden) in SIZES.items():
        shrink = int(SHRINK**0.5) if experiment.is_reduced and data == "synthetic" else 1
        for k in dims:
            sizes = {"projection.dim": k // shrink, "model.hidden": (hidden // shrink,)}
            for layer in LAYERS:
                config = updated(network(experiment, data, "li", layer), sizes)
                configs[data, k // shrink, layer] = config
    cells = {key: training("{}-k{}-{}".format(*key), config) for key, config in configs.items()}
    finished = experiment.run(cells.values())
    figure = Figure((10, 3.8), layout="constrained")
    rows = [["Error (%)", *LAYERS.values()]]
    for axes, data in zip(figure.subplots(1, 2), SIZES, strict=True):
        dims = list(dict.fromkeys(k for name, k, _ in cells if name == data))
        results = {a: {k: finished.get(cells[data, k, a].name) for k in dims} for a in LAYERS}
        for layer, title in LAYERS.items():
            axes.plot(*points(results[layer]), "o-", label=title)
        rows += [[f"{data}, k = {k}", *(percent(results[a][k]) for a in LAYERS)] for k in dims]
        config = configs[data, dims[0], "linear"]
        size = "{rows:,} rows, d = {features:,}".format(**config.synthetic)
        size = size if data == "synthetic" else f"{config.train.epochs} epochs"
        axes.set(title=f"{data}: {size}", xlabel="k", ylabel="test error (%)", xticks=dims)
        axes.legend(frameon=False)
    experiment.write_figure("figure5", figure)
    experiment.write_text("figure5", markdown(rows))


if __name__ == "__main__":
    main(figure5)

"""Figure 5 of the RP-layer paper: a fine-tuned Li layer with and without ReLU, against k.

As in the paper, each k and each kind of layer is tuned on validation rows.
"""

import itertools

from matplotlib.figure import Figure

from experiments.common import Experiment, main
from experiments.networks import SHRINK, network
from experiments.tables import Results, markdown, percent, points
from experiments.tuning import Choices, multiples, tuned
from rp_jax.pipeline.config import updated

SIZES = {"mnist": ((100, 300, 500, 700), 300), "synthetic": ((1000, 2000, 3000, 4000), 3000)}
"""The values of k, and the one hidden layer."""

LAYERS = {"linear": "linear", "relu": "ReLU"}

_FACTORS: dict[str, Choices] = {
    "mnist": {"train.learning_rate": (0.25, 0.5, 1)},
    "synthetic": {"train.l2": (0.25, 1), "projection.learning_rate": (0.25, 1)},
}
"""The multiples of the usual values that each network chooses from."""


def _sizes(experiment: Experiment, data: str) -> tuple[list[int], int]:
    dims, hidden = SIZES[data]
    shrink = int(SHRINK**0.5) if experiment.is_reduced and data == "synthetic" else 1
    return [k // shrink for k in dims], hidden // shrink


def _name(data: str, k: int, layer: str) -> str:
    return f"{data}-k{k}-{layer}"


def table(experiment: Experiment, results: Results) -> str:
    rows = [["Error (%)", *LAYERS.values()]]
    for data in SIZES:
        for k in _sizes(experiment, data)[0]:
            errors = [percent(results.get(_name(data, k, layer))) for layer in LAYERS]
            rows.append([f"{data}, k = {k}", *errors])
    return markdown(rows)


def figure(experiment: Experiment, results: Results) -> Figure:
    figure = Figure((10, 3.8), layout="constrained")
    for axes, data in zip(figure.subplots(1, 2), SIZES, strict=True):
        dims, _ = _sizes(experiment, data)
        for layer, title in LAYERS.items():
            line = points({k: results.get(_name(data, k, layer)) for k in dims})
            axes.plot(*line, "o-", label=title)
        config = network(experiment, data, "li", "linear")
        size = "{rows:,} rows, d = {features:,}".format(**config.synthetic)
        size = size if data == "synthetic" else f"{config.train.epochs} epochs"
        axes.set(title=f"{data}: {size}", xlabel="k", ylabel="test error (%)", xticks=dims)
        axes.legend(frameon=False)
    return figure


def figure5(experiment: Experiment) -> None:
    cells = []
    for data in SIZES:
        dims, hidden = _sizes(experiment, data)
        for k, layer in itertools.product(dims, LAYERS):
            sizes = {"projection.dim": k, "model.hidden": (hidden,)}
            config = updated(network(experiment, data, "li", layer), sizes)
            choices = multiples(config, _FACTORS[data])
            cells.append(tuned(experiment, _name(data, k, layer), config, choices))
    results = experiment.run(cells)
    experiment.write_figure("figure5", figure(experiment, results))
    experiment.write_text("figure5", table(experiment, results))


if __name__ == "__main__":
    main(figure5)

"""What pretraining gains on MNIST: test error (%) of a fixed Achlioptas layer's network.

Both sides use the settings of the pretrained network. `layers` tunes each, on the synthetic data.
"""

from experiments.common import Experiment, main, training
from experiments.networks import network
from experiments.tables import Results, markdown, mean_with_interval, percent
from rp_jax.pipeline.config import updated

SEEDS = range(5)


def _names(seed: int) -> tuple[str, str]:
    """With and without pretraining. Seed 0 with it is the cell that Table 3 has."""
    name = "mnist-achlioptas-fixed" + (f"-seed{seed}" if seed else "")
    return name, f"{name}-unpretrained"


def table(results: Results) -> str:
    pairs = [[results.get(name) for name in _names(seed)] for seed in SEEDS]
    pairs = [pair for pair in pairs if all(pair)]
    sides = [", ".join(percent(pair[side]) for pair in pairs) or "not run" for side in (0, 1)]
    gain = ""
    if pairs and not any(result.get("diverged") for pair in pairs for result in pair):
        gain = mean_with_interval([100 * (b["test_error"] - a["test_error"]) for a, b in pairs])
    header = ["Error (%)", "Seeds", "Pretrained", "From He's weights", "Mean gain"]
    return markdown([header, ["mnist", str(len(pairs)), *sides, gain]])


def pretraining(experiment: Experiment) -> None:
    cells = []
    for seed in SEEDS:
        config = updated(network(experiment, "mnist", "achlioptas"), {"seed": seed})
        cells += map(training, _names(seed), (config, updated(config, {"pretrain.epochs": 0})))
    experiment.write_text("pretraining", table(experiment.run(cells)))


if __name__ == "__main__":
    main(pretraining)

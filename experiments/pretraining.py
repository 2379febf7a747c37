"""What pretraining gains: test error (%) of a fixed layer's network with and without it."""

from experiments.common import Experiment, main, training
from experiments.networks import network
from experiments.tables import Results, markdown, mean_with_interval, percent
from rp_jax.pipeline.config import updated

CASES = {"mnist": "achlioptas", "synthetic": "count_sketch"}
SEEDS = range(5)


def _names(data: str, seed: int) -> tuple[str, str]:
    """With and without pretraining. Seed 0 with it is the cell that Tables 3 and 4 have."""
    name = f"{data}-{CASES[data]}-fixed" + (f"-seed{seed}" if seed else "")
    return name, f"{name}-unpretrained"


def table(results: Results) -> str:
    rows = [["Error (%)", "Seeds", "Pretrained", "From He's weights", "Mean gain"]]
    for data, scheme in CASES.items():
        pairs = [[results.get(name) for name in _names(data, seed)] for seed in SEEDS]
        pairs = [pair for pair in pairs if all(pair)]
        arms = [", ".join(percent(pair[arm]) for pair in pairs) or "not run" for arm in (0, 1)]
        gain = ""
        if pairs and not any(result.get("diverged") for pair in pairs for result in pair):
            gain = mean_with_interval([100 * (b["test_error"] - a["test_error"]) for a, b in pairs])
        rows.append([f"{data}, {scheme}", str(len(pairs)), *arms, gain])
    return markdown(rows)


def pretraining(experiment: Experiment) -> None:
    cells = []
    for data, scheme in CASES.items():
        for seed in SEEDS:
            config = updated(network(experiment, data, scheme), {"seed": seed})
            plain = updated(config, {"pretrain.epochs": 0, "linear": "off"})
            cells += map(training, _names(data, seed), (config, plain))
    experiment.write_text("pretraining", table(experiment.run(cells)))


if __name__ == "__main__":
    main(pretraining)

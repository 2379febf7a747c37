"""The RP-layer paper's claims about its layers, on the synthetic data with five seeds.

Each kind of network is tuned on validation rows with seed 0, and keeps those values for all seeds.
"""

import itertools

from experiments.common import SCHEMES, Experiment, main
from experiments.networks import network
from experiments.tables import Results, markdown, mean_with_interval
from experiments.tuning import Choices, multiples, tuned
from rp_jax.pipeline.config import updated
from rp_jax.sweep import Cell

SEEDS = range(5)
_SCHEMES = "li", "count_sketch"

KINDS = {
    "unpretrained": "Fixed, not pretrained",
    "fixed": "Fixed",
    "linear": "Fine-tuned",
    "relu": "Fine-tuned, with ReLU",
}
_GAINS = {  # the kind without the change, and the kind with it
    "Gain from pretraining": ("unpretrained", "fixed"),
    "Gain from fine-tuning": ("fixed", "linear"),
    "Gain from a ReLU": ("linear", "relu"),
}
_FINETUNED = {"train.l2": (0.5, 1), "projection.learning_rate": (0.25, 1, 2)}
_FACTORS: dict[str, Choices] = {
    "unpretrained": {"train.l2": (2, 5, 10), "model.hidden_dropout": (0, 0.5)},
    "fixed": {"train.l2": (0.25, 1, 5), "model.hidden_dropout": (0.5, 1)},
    "linear": _FINETUNED,
    "relu": _FINETUNED,
}
"""The multiples of each kind's usual values that it chooses from."""


def _name(scheme: str, kind: str, seed: int) -> str:
    return f"layers/{scheme}-{kind}-seed{seed}"


def _cell(experiment: Experiment, scheme: str, kind: str, seed: int) -> Cell:
    config = network(experiment, "synthetic", scheme, "fixed" if kind == "unpretrained" else kind)
    config = updated(config, {"linear": "off"})
    if kind == "unpretrained":
        config = updated(config, {"pretrain.epochs": 0})
    choices = multiples(config, _FACTORS[kind])
    return tuned(experiment, _name(scheme, kind, seed), config, choices, seed)


def _errors(results: Results, scheme: str, kind: str) -> list[float]:
    """Each seed's test error in percent, or none of them unless every seed has one."""
    runs = [results.get(_name(scheme, kind, seed), {}) for seed in SEEDS]
    has_all = all("test_error" in run for run in runs)
    return [100 * run["test_error"] for run in runs] if has_all else []


def table(results: Results) -> str:
    """Means over the seeds. A gain compares the runs that have the same seed, and so one matrix."""
    columns = []
    for scheme in _SCHEMES:
        errors = {kind: _errors(results, scheme, kind) for kind in KINDS}
        gains = [
            [a - b for a, b in zip(errors[without], errors[changed], strict=False)]
            for without, changed in _GAINS.values()
        ]
        series = *errors.values(), *gains
        columns.append([mean_with_interval(values) if values else "not run" for values in series])
    header = ["Error (%)", *(SCHEMES[scheme] for scheme in _SCHEMES)]
    return markdown([header, *zip([*KINDS.values(), *_GAINS], *columns, strict=True)])


def layers(experiment: Experiment) -> None:
    cells = [_cell(experiment, *run) for run in itertools.product(_SCHEMES, KINDS, SEEDS)]
    experiment.write_text("layers", table(experiment.run(cells)))


if __name__ == "__main__":
    main(layers)

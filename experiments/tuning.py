"""Choosing settings on validation rows, so that each side of a comparison is tuned alike."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

from ml_collections import ConfigDict

import rp_jax as rp
from experiments.common import Experiment, settings_of, training
from rp_jax.core.errors import DivergedError, InputError
from rp_jax.pipeline.config import updated
from rp_jax.sweep import Cell, Result, sweep

Choices = Mapping[str, Sequence[float]]
"""The values to try for each of some dotted fields."""


def multiples(config: ConfigDict, factors: Choices) -> Choices:
    """The config's own values times the factors, which then suit either preset."""
    return {field: [config[field] * x for x in each] for field, each in factors.items()}


def search(
    config: ConfigDict, choices: Choices, folder: Path, metric: str = "validation_loss"
) -> tuple[dict[str, float], Result]:
    """Trains every combination, and returns the one with the least `metric` and its result.

    Processes that ask for the same search share its trials and wait for them.
    """
    trials = {}
    for values in itertools.product(*choices.values()):
        name = "-".join(["trial", *(f"{value:g}" for value in values)])
        trials[name] = dict(zip(choices, values, strict=True))
    cells = [training(name, updated(config, changes)) for name, changes in trials.items()]
    results = sweep(cells, folder, wait=True)
    if len(results) < len(cells):
        raise InputError(f"the runs that choose {' and '.join(choices)} failed")
    finished = [name for name, result in results.items() if not result.get("diverged")]
    if not finished:
        raise DivergedError
    best = min(finished, key=lambda name: results[name][metric])
    return trials[best], results[best]


def tuned(
    experiment: Experiment, name: str, config: ConfigDict, choices: Choices, seed: int = 0
) -> Cell:
    """The cell that runs a config with the values that do best for seed 0, and records them."""

    def run(workdir: Path) -> Result:
        chosen, result = search(updated(config, {"seed": 0}), choices, experiment.root / "trials")
        if seed:
            result = rp.run(updated(config, chosen | {"seed": seed}), workdir)
        return result | {"chosen": chosen}

    return Cell(name, settings_of(config) | {"seed": seed} | dict(choices), run)

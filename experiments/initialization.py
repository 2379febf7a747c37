"""Figures 1 and 2 of the initialization paper: each scheme against the reference, with its test.

Cells are named like cifar10/srht-seed3, and --only also takes data sets, as in 'cifar10 mnist'.
The reduced preset has a shallow ResNet, narrower RBMs, few epochs, five seeds and part of CIFAR-10.
"""

import csv
import functools
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from ml_collections import ConfigDict

import rp_jax as rp
from experiments.common import SCHEMES, Experiment, main, settings_of, shipped, training
from experiments.tables import Results
from rp_jax.core.errors import InputError
from rp_jax.data import sets
from rp_jax.data.sets.images import first_of_each_class
from rp_jax.pipeline.config import updated
from rp_jax.study import Outcome
from rp_jax.sweep import Cell, Result, sweep
from rp_jax.system.files import atomic_write

CONFIGS = {  # and how many final epochs make a run's score
    "cifar10": ("cifar10_srht", 100),
    "cifar100": ("cifar100_srht", 100),
    "svhn": ("svhn_srht", 10),
    "mnist": ("mnist_dbn", 10),
    "norb": ("norb_dbn", 10),
}
INITIALIZERS = "he", *SCHEMES
SEEDS = {"reduced": range(5), "paper": range(10)}

GAMMAS = 0.1, 0.3, 1.0
"""The sizes of Count Sketch's weights to choose from."""

CIFAR10_SUBSET = {"train": 1000, "test": 300}
"""How many images of each class the reduced preset takes."""

_REDUCED: dict[str, dict[str, Any]] = {
    "resnet": {"model.depth": 8, "train.epochs": 3, "train.batch_size": 64},
    "dbn": {
        "model.hidden": (500, 500),
        "pretrain.epochs": 1,
        "train.epochs": 5,
        "train.decay": 0.6,
        "train.momentum_epochs": 1,
    },
}


def _config(experiment: Experiment, data: str) -> ConfigDict:
    config = shipped(CONFIGS[data][0], {"data.path": experiment.local(data)})
    return updated(config, _REDUCED[config.model.kind]) if experiment.is_reduced else config


def _cifar10_subset(source: str, folder: Path) -> Path:
    """Writes the first images of each class to a file, once."""
    path = folder / "cifar10-subset.npz"
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            data, arrays = sets.load("cifar10", path=source, as_images=True), {}
            for part, count in CIFAR10_SUBSET.items():
                if (images := getattr(data, part)) is None:
                    raise InputError(f"{source} has no {part} images")
                images = images.subset(first_of_each_class(images.y, count))
                arrays |= {f"x_{part}": images.X, f"y_{part}": images.y}
            with atomic_write(path, "wb") as file:
                np.savez(file, **arrays)
    return path


def _best_gamma(config: ConfigDict, folder: Path) -> float:
    """Chosen on validation images, with a seed that the study does not use.

    Every Count Sketch run asks. Processes that ask at once share the trials and wait for them.
    """
    cells = {
        gamma: training(f"gamma{gamma}", updated(config, {"seed": 1000, "init.gamma": gamma}))
        for gamma in GAMMAS
    }
    results = sweep(cells.values(), folder, wait=True)
    if len(results) < len(cells):
        raise InputError("the runs that choose γ failed")
    return min(cells, key=lambda gamma: results[cells[gamma].name].get("validation_error", 1))


def _train(experiment: Experiment, data: str, config: ConfigDict, workdir: Path) -> Result:
    if experiment.is_reduced and data == "cifar10":
        config = updated(config, {"data.path": _cifar10_subset(config.data.path, experiment.root)})
    if config.init.scheme == "count_sketch":
        config = updated(config, {"init.gamma": _best_gamma(config, experiment.root / data)})
    rp.run(config, workdir)
    with (workdir / "curve.csv").open() as file:
        epochs = list(csv.DictReader(file))
    best = min(epochs, key=lambda epoch: float(epoch["validation_error"]))
    return {
        "curve": [float(epoch["test_error"]) for epoch in epochs],
        "test_error_at_best_validation": float(best["test_error"]),  # as Huang et al. report it
        "gamma": config.init.gamma,
    }


def _name(data: str, initializer: str, seed: int) -> str:
    return f"{data}/{initializer}-seed{seed}"


def _cells(experiment: Experiment, data: str) -> list[Cell]:
    cells, base = [], _config(experiment, data)
    for seed in SEEDS[experiment.preset]:
        for initializer in INITIALIZERS:
            config = updated(base, {"init.scheme": initializer, "seed": seed})
            run = functools.partial(_train, experiment, data, config)
            cells.append(Cell(_name(data, initializer, seed), settings_of(config), run))
    return cells


def outcome(results: Results, data: str, preset: str) -> Outcome | None:
    """The study on one data set, once all of its runs have finished."""
    runs = {
        initializer: [results.get(_name(data, initializer, seed)) for seed in SEEDS[preset]]
        for initializer in INITIALIZERS
    }
    if not all(map(all, runs.values())):
        return None
    curves = {name: [run.get("curve") for run in group] for name, group in runs.items()}
    return Outcome(curves, last=1 if preset == "reduced" else CONFIGS[data][1])


def initialization(experiment: Experiment) -> None:
    words = experiment.only.split()
    if len(words) > 1 and (unknown := [word for word in words if word not in CONFIGS]):
        raise InputError(f"--only takes names from {', '.join(CONFIGS)}; got {unknown[0]}")
    experiment.only = "|".join(f"^{word}/" if word in CONFIGS else word for word in words)
    results = experiment.run(cell for data in CONFIGS for cell in _cells(experiment, data))
    for data in CONFIGS:
        runs = [run for name, run in results.items() if name.startswith(f"{data}/")]
        if study := outcome(results, data, experiment.preset):
            gamma = max(run.get("gamma", 0) for run in runs)  # The other initializers have 0.
            experiment.write_figure(f"initialization-{data}", study.figure())
            experiment.write_text(f"initialization-{data}", f"{study}\n\nγ = {gamma}")
        elif runs:
            total = len(INITIALIZERS) * len(SEEDS[experiment.preset])
            print(f"{data}: {len(runs)} of {total} runs have finished; the table needs them all")


if __name__ == "__main__":
    main(initialization)

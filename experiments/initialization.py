"""Figures 1 and 2 of the initialization paper: each scheme against the reference, with its test.

Name the data sets as --only 'cifar10 mnist'. The reduced preset has a shallow ResNet, narrower
RBMs, few epochs and five seeds.
"""

import csv
import functools
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

import rp_jax as rp
from experiments.common import SCHEMES, Study, main, settings_of, shipped, training
from rp_jax.core.errors import InputError
from rp_jax.pipeline.config import updated
from rp_jax.study import compare
from rp_jax.sweep import sweep

CONFIGS = {  # and how many final epochs make a run's score
    "cifar10": ("cifar10_srht", 100),
    "cifar100": ("cifar100_srht", 100),
    "svhn": ("svhn_srht", 10),
    "mnist": ("mnist_dbn", 10),
    "norb": ("norb_dbn", 10),
}

GAMMAS = 0.1, 0.3, 1.0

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


def _config(study: Study, data: str) -> ConfigDict:
    config = shipped(CONFIGS[data][0], {"data.path": study.local(data)})
    return updated(config, _REDUCED[config.model.kind]) if study.is_reduced else config


def _best_gamma(study: Study, data: str, config: ConfigDict) -> float:
    """On validation images, with a seed that the study does not use."""
    base = {"init.scheme": "count_sketch", "seed": 1000}
    cells = {
        gamma: training(f"gamma{gamma}", updated(config, base | {"init.gamma": gamma}))
        for gamma in GAMMAS
    }
    results = sweep(cells.values(), study.output / study.preset / data)
    if len(results) < len(cells):
        raise InputError(f"{data}: the runs that choose γ have no result yet")
    return min(cells, key=lambda gamma: results[cells[gamma].name].get("validation_error", 1))


def _test_errors(config: ConfigDict, scheme: str, seed: int, workdir: Path) -> list[float]:
    rp.run(updated(config, {"init.scheme": scheme, "seed": seed}), workdir)
    with (workdir / "curve.csv").open() as file:
        return [float(row["test_error"]) for row in csv.DictReader(file)]


def initialization(study: Study) -> None:
    for data in study.only.split() or CONFIGS:
        if data not in CONFIGS:
            raise InputError(f"--only takes names from {', '.join(CONFIGS)}; got {data}")
        config = _config(study, data)
        config.init.gamma = _best_gamma(study, data, config)
        outcome = compare(
            functools.partial(_test_errors, config),
            ["he", *SCHEMES],
            study.output / study.preset / data,
            seeds=5 if study.is_reduced else 10,
            last=1 if study.is_reduced else CONFIGS[data][1],
            settings=settings_of(config),
            shard=study.shard,
        )
        study.write_figure(f"initialization-{data}", outcome.figure())
        study.write_text(f"initialization-{data}", f"{outcome}\n\nγ = {config.init.gamma}")


if __name__ == "__main__":
    main(initialization)

"""Figures 1 and 2 of the initialization paper: each scheme against the reference, with its test.

Cells are named like cifar10/srht-seed3, and --only also takes data sets, as in 'cifar10 mnist'.
The reduced preset has a shallow ResNet, narrower RBMs, few epochs, five seeds and part of CIFAR-10.

Besides the options below, there are two for the ResNets:
  --side-by-side N   train up to N runs in one program (default: 1 on a CPU, else 10)
  --shared-seed      vary only the initial weights, so that any runs can go side by side
"""

import argparse
import csv
import dataclasses
import functools
import hashlib
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import jax
import numpy as np
from ml_collections import ConfigDict

import rp_jax as rp
from experiments.common import SCHEMES, Experiment, main, settings_of, shipped
from experiments.tables import Results
from experiments.tuning import search
from rp_jax.core.errors import DivergedError, InputError, check_count
from rp_jax.data import sets
from rp_jax.data.sets.images import first_of_each_class
from rp_jax.pipeline.config import updated
from rp_jax.pipeline.side_by_side import run_side_by_side
from rp_jax.pipeline.workdir import CONFIG, CURVE
from rp_jax.study import Outcome
from rp_jax.sweep import Cell, Result, selected, sweep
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

GAMMA_SEED = 1000
"""The seed of the runs that choose among them. The study does not use it."""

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


class _Run(NamedTuple):
    """One run of the study. Its `cell` trains it by itself."""

    data: str
    config: ConfigDict
    cell: Cell


def config_of(experiment: Experiment, data: str) -> ConfigDict:
    config = shipped(CONFIGS[data][0], {"data.path": experiment.local(data)})
    return updated(config, _REDUCED[config.model.kind]) if experiment.is_reduced else config


def _cifar10_subset(source: str, folder: Path) -> Path:
    """Writes some images of each class to a file, once. Any order of the source gives the same."""
    path = folder / "cifar10-subset.npz"
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            data, arrays = sets.load("cifar10", path=source, as_images=True), {}
            for part, count in CIFAR10_SUBSET.items():
                if (images := getattr(data, part)) is None:
                    raise InputError(f"{source} has no {part} images")
                digests = [hashlib.sha256(image.tobytes()).hexdigest() for image in images.X]
                images = images.subset(np.argsort(digests))
                images = images.subset(first_of_each_class(images.y, count))
                arrays |= {f"x_{part}": images.X, f"y_{part}": images.y}
            with atomic_write(path, "wb") as file:
                np.savez(file, **arrays)
    return path


def with_images(experiment: Experiment, data: str, config: ConfigDict) -> ConfigDict:
    """The config, reading the reduced preset's part of CIFAR-10 if that applies."""
    if not (experiment.is_reduced and data == "cifar10"):
        return config
    return updated(config, {"data.path": _cifar10_subset(config.data.path, experiment.root)})


def _best_gamma(config: ConfigDict, folder: Path) -> float:
    """Chosen on validation images."""
    config = updated(config, {"seed": GAMMA_SEED, "init.seed": -1})
    chosen, _ = search(config, {"init.gamma": GAMMAS}, folder, "validation_error")
    return chosen["init.gamma"]


def _prepared(experiment: Experiment, data: str, config: ConfigDict) -> ConfigDict:
    """The config with the values that take work to find."""
    config = with_images(experiment, data, config)
    if config.init.scheme == "count_sketch":
        config = updated(config, {"init.gamma": _best_gamma(config, experiment.root / data)})
    return config


def result_of(config: ConfigDict, workdir: Path) -> Result:
    """What the study keeps of a finished run."""
    with (workdir / CURVE).open() as file:
        epochs = list(csv.DictReader(file))
    best = min(epochs, key=lambda epoch: float(epoch["validation_error"]))
    return {
        "curve": [float(epoch["test_error"]) for epoch in epochs],
        "test_error_at_best_validation": float(best["test_error"]),  # as Huang et al. report it
        "validation_error": float(epochs[-1]["validation_error"]),
        "gamma": config.init.gamma,
    }


def _train(experiment: Experiment, data: str, config: ConfigDict, workdir: Path) -> Result:
    config = _prepared(experiment, data, config)
    rp.run(config, workdir)
    return result_of(config, workdir)


def _train_in_group(
    experiment: Experiment, data: str, group: Sequence[ConfigDict], number: int, _: Path
) -> Result:
    """One run's result. The first of the group's runs to ask trains them all."""

    def train(workdir: Path) -> Result:
        configs = [_prepared(experiment, data, config) for config in group]
        runs = zip(configs, run_side_by_side(configs, workdir), strict=True)
        return {"runs": [folder and result_of(config, folder) for config, folder in runs]}

    cell = Cell(f"{data}/side-by-side", {"runs": list(map(settings_of, group))}, train)
    if not (results := sweep([cell], experiment.root, wait=True)):
        raise InputError("its group could not run")
    if (result := results[cell.name]["runs"][number]) is None:
        raise DivergedError
    return result


def _name(data: str, initializer: str, seed: int) -> str:
    return f"{data}/{initializer}-seed{seed}"


def _runs(experiment: Experiment, shared_seed: bool) -> list[_Run]:
    runs = []
    for data in CONFIGS:
        base = config_of(experiment, data)
        varied = "init.seed" if shared_seed and base.model.kind == "resnet" else "seed"
        for seed, initializer in itertools.product(SEEDS[experiment.preset], INITIALIZERS):
            config = updated(base, {"init.scheme": initializer, varied: seed})
            train = functools.partial(_train, experiment, data, config)
            cell = Cell(_name(data, initializer, seed), settings_of(config), train)
            runs.append(_Run(data, config, cell))
    return runs


def _groups(runs: Sequence[_Run], size: int) -> list[list[_Run]]:
    """Up to `size` ResNets that share their data and their `seed`, or any other run by itself."""
    groups = []
    for _, same in itertools.groupby(runs, lambda run: (run.data, run.config.seed)):
        alike = list(same)
        most = size if alike[0].config.model.kind == "resnet" else 1
        groups += map(list, itertools.batched(alike, most, strict=False))
    return groups


def _cells_side_by_side(experiment: Experiment, group: Sequence[_Run]) -> list[Cell]:
    """The group's cells, trained together. A run that was begun by itself goes on by itself."""
    root = experiment.root
    fresh = [run for run in group if not run.cell.result_file(root).with_name(CONFIG).exists()]
    if len(fresh) < 2:
        return []
    configs = [run.config for run in fresh]
    train = functools.partial(_train_in_group, experiment, fresh[0].data, configs)
    return [run.cell._replace(run=functools.partial(train, i)) for i, run in enumerate(fresh)]


def _run_share(experiment: Experiment, runs: Sequence[_Run], size: int) -> Results:
    """Runs this process's share. Shards take whole groups, so that none waits for another."""
    by_name, cells = {run.cell.name: run for run in runs}, {run.cell.name: run.cell for run in runs}
    asked = [by_name[cell.name] for cell in selected(cells.values(), experiment.only)]
    groups = {group[0].cell.name: group for group in _groups(asked, size)}
    firsts = [cells[name] for name in groups]
    mine = [groups[cell.name] for cell in selected(firsts, shard=experiment.shard)]
    if not mine:
        print(f"This shard has nothing to run: there is work for only {len(groups)}")
        return {}
    for group in mine:
        cells |= {cell.name: cell for cell in _cells_side_by_side(experiment, group)}
    only = "|".join(f"^{re.escape(run.cell.name)}$" for group in mine for run in group)
    # The copy shares the list of missing cells with `experiment`.
    return dataclasses.replace(experiment, only=only, shard=(0, 1)).run(cells.values())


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


def initialization(
    experiment: Experiment, *, side_by_side: int | None = None, shared_seed: bool = False
) -> None:
    if side_by_side is None:  # A CPU is faster with one run after another.
        side_by_side = 1 if jax.default_backend() == "cpu" else 10
    size = check_count("--side-by-side", side_by_side, most=1000)
    if shared_seed and experiment.record:
        raise InputError("--record keeps the results of the paper's protocol; omit --shared-seed")
    words = experiment.only.split()
    if len(words) > 1 and (unknown := [word for word in words if word not in CONFIGS]):
        raise InputError(f"--only takes names from {', '.join(CONFIGS)}; got {unknown[0]}")
    experiment.only = "|".join(f"^{word}/" if word in CONFIGS else word for word in words)
    results = _run_share(experiment, _runs(experiment, shared_seed), size)
    for data in CONFIGS:
        runs = [run for name, run in results.items() if name.startswith(f"{data}/")]
        if study := outcome(results, data, experiment.preset):
            gamma = max(run.get("gamma", 0) for run in runs)  # The other initializers have 0.
            is_shared = shared_seed and config_of(experiment, data).model.kind == "resnet"
            title = f"initialization-{data}{'-shared-seed' if is_shared else ''}"
            experiment.write_figure(title, study.figure())
            experiment.write_text(title, f"{study}\n\nγ = {gamma}")
        elif runs:
            total = len(INITIALIZERS) * len(SEEDS[experiment.preset])
            print(f"{data}: {len(runs)} of {total} runs have finished; the table needs them all")


def command(argv: Sequence[str] | None = None) -> None:
    """Reads this script's own options, and leaves the others to `main`."""
    options = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    options.add_argument("--side-by-side", type=int)
    options.add_argument("--shared-seed", action="store_true")
    own, others = options.parse_known_args(argv)
    main(lambda experiment: initialization(experiment, **vars(own)), others)


if __name__ == "__main__":
    command()

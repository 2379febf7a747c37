"""Training ResNets that differ only in their initial weights, as one program."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from rp_jax.core.errors import DivergedError, InputError
from rp_jax.data.dataset import Dataset
from rp_jax.pipeline import papers
from rp_jax.pipeline import workdir as folders
from rp_jax.pipeline.config import as_json, completed, flattened, validated
from rp_jax.pipeline.effects import check_effects
from rp_jax.pipeline.loading import load_data
from rp_jax.pipeline.model import make_model
from rp_jax.pipeline.recipes import recipe_of
from rp_jax.pipeline.run import run
from rp_jax.pipeline.run_identity import check_same_run
from rp_jax.system.files import read_json, write_json
from rp_jax.training.checkpoints import Stage
from rp_jax.training.loop import History
from rp_jax.training.side_by_side import history_of, stacked, unstacked
from rp_jax.training.supervised import NetworkTrainer, Recipe, Side
from rp_jax.training.tasks import Task, task_of


def run_side_by_side(
    configs: Sequence[ConfigDict], workdir: str | os.PathLike[str]
) -> list[Path | None]:
    """Trains a ResNet for each config, as `run` would up to rounding, but all in one program.

    The configs may differ only in their `init` fields. The runs so share `seed`, and with it the
    order of the images, their augmentation and the dropped blocks. If `workdir` holds these runs
    already, unfinished ones resume and finished ones are not repeated.

    Returns:
        For each config, the folder that has its model.npz and curve.csv, or `None` if it diverged.

    Raises:
        InputError: If the configs or the data are wrong, or `workdir` holds different runs.
    """
    configs, folder = [validated(config) for config in configs], Path(workdir)
    fields, data = _joint_fields(configs), load_data(configs[0])
    fields["data.fingerprint"] = data.fingerprint()
    places = [folder / f"run{number}" for number in range(len(configs))]
    with folders.claimed(folder):
        if check_same_run(folder, fields):
            folders.discard_checkpoints(folder)
        write_json(folder / folders.CONFIG, fields)
        if not (results := read_json(folder / folders.RESULTS)):
            finished = _train_and_write(configs, data, Stage(folder), places)
            # A backend may compute the runs' convolutions as one, with zeros between the runs, and
            # zero times NaN is NaN. So a run counts as diverged only if it does so by itself.
            diverged = [
                not is_finished and _diverges_alone(config, place)
                for is_finished, config, place in zip(finished, configs, places, strict=True)
            ]
            results = {"diverged": diverged}
            write_json(folder / folders.RESULTS, results)
        folders.discard_checkpoints(folder)
    return [
        None if lost else place for lost, place in zip(results["diverged"], places, strict=True)
    ]


def _joint_fields(configs: Sequence[ConfigDict]) -> dict[str, Any]:
    """The configs' dotted fields, with a list of the runs' values for each `init` field."""
    if not configs:
        raise InputError("there are no configs to run side by side")
    if jax.process_count() > 1:
        raise InputError("runs side by side take one host; give each host runs of its own")
    for config in configs:
        check_effects(config)
        if config.model.kind != "resnet" or config.train.patience != 0:
            raise InputError("runs side by side need model.kind=resnet and train.patience=0")
    by_run = [flattened(config) for config in configs]
    for name, first in by_run[0].items():
        if not name.startswith("init.") and any(each[name] != first for each in by_run):
            raise InputError(f"runs side by side may differ only in init.*, but {name} differs")
    by_run = [as_json(each) for each in by_run]
    own = [name for name in by_run[0] if name.startswith("init.")]
    return by_run[0] | {name: [each[name] for each in by_run] for name in own}


class _SideBySideTrainer(NetworkTrainer):
    """Trains the stack of the recipes' networks. All but their initial weights is the first's."""

    is_side_by_side = True

    def __init__(self, task: Task, recipes: Sequence[Recipe], shape: tuple[int, ...]) -> None:
        super().__init__(task, recipes[0], shape)
        self._recipes = recipes

    def _fresh_network(self, recipe: Recipe, training: Side) -> Any:
        of_one_run = super()._fresh_network
        return stacked([of_one_run(each, training) for each in self._recipes])

    def _finished(self, network: Any, history: History) -> Any:
        """The first run that did not diverge."""
        for number, one in enumerate(unstacked(network)):
            if history_of(history, number):
                return one
        raise DivergedError("every run diverged")


def _train_and_write(
    configs: Sequence[ConfigDict], data: Dataset, stage: Stage, places: Sequence[Path]
) -> list[bool]:
    """Writes each run that stayed finite to its place, and says which did."""
    papers.check_has_channels(data.train)
    config, shape = configs[0], papers.input_shape(data)
    task, held = task_of(data.train, "classes", config.data.positive), np.zeros(0, int)
    if not data.validation:
        share = completed(config, {}).train.validation_share
        held = papers.rows_to_hold_out(data.train, task, share, seed=0)
    recipes = [recipe_of(each, len(data.train.y), shape[0]) for each in configs]
    trainer = _SideBySideTrainer(task, recipes, shape)
    try:
        trained, _ = papers.train(data, held, trainer, config.train.class_weights, None, stage)
    except DivergedError:
        return [False] * len(configs)
    histories = [history_of(trained.history, number) for number in range(len(configs))]
    for network, history, place in zip(unstacked(trained.network), histories, places, strict=True):
        if history:
            model = make_model(task, recipes[0].architecture, network, shape)
            folders.save(model, place / folders.MODEL)
            folders.write_curve(place / folders.CURVE, history.curve)
    return [history is not None for history in histories]


def _diverges_alone(config: ConfigDict, workdir: Path) -> bool:
    try:
        run(config, workdir)
    except DivergedError:
        return True
    return False

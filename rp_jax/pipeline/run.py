"""From a config to results: load the data, train, evaluate, and write the workdir."""

import contextlib
import dataclasses
import os
import sys
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from rp_jax.auto import labels, vision
from rp_jax.auto.evaluation import evaluate, table
from rp_jax.auto.fitting import train
from rp_jax.auto.influence import influential
from rp_jax.core.errors import InputError
from rp_jax.data import sets
from rp_jax.data.dataset import Dataset
from rp_jax.data.files import own_files
from rp_jax.pipeline import report
from rp_jax.pipeline import workdir as folders
from rp_jax.pipeline.config import flattened, result_fields, validated
from rp_jax.pipeline.recipes import image_architecture_of, recipe_of
from rp_jax.system import devices
from rp_jax.system.files import atomic_write, read_json, write_json
from rp_jax.system.terminal import format_table
from rp_jax.training.checkpoints import Stage, has_progress


def load_data(config: ConfigDict) -> Dataset:
    """The data set that `config` names."""
    data, as_images = config.data, config.model.kind != "projection"
    if data.name != "file" or as_images:
        return sets.load(**data, synthetic=config.synthetic, as_images=as_images)
    if not data.path:
        raise InputError("data.path must name a training file")
    return own_files(data.path, data.test_path)


def run(config: ConfigDict, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Trains and evaluates as `config` says, and returns the contents of results.json.

    `workdir` gets the model, results.json, the resolved config, the learning curve, TensorBoard's
    files and, for a projection network, a report. If it holds this run already, an unfinished run
    resumes and a finished one is not repeated.

    Raises:
        InputError: If the config or the data is wrong, or `workdir` holds a different run.
    """
    config, folder = validated(config), Path(workdir)
    fields = flattened(config)
    config.verbose &= devices.is_leader()
    folders.check_same_run(folder, fields)
    data = load_data(config)
    if data.test:  # A label that training lacks should stop the run now, not after it.
        labels.class_indices(labels.classes_of(data.train), data.test.y, data.test.name)
    fields["data.fingerprint"] = data.fingerprint()
    devices.check_agreed("config or data", result_fields(fields))
    devices.check_agreed("number of devices", jax.local_device_count())
    with contextlib.ExitStack() as stack:
        if devices.is_leader():
            stack.enter_context(folders.claimed(folder))
            if folders.check_same_run(folder, fields):
                folders.discard_checkpoints(folder)
            write_json(folder / folders.CONFIG, fields)
        devices.wait_for_hosts()
        if results := folders.finished(folder):
            if config.verbose:
                print(f"{folder} holds this run, finished. Delete it to train again.")
        else:
            if config.verbose:
                verb = "Resuming" if has_progress(folder) else "Training"
                print(f"{verb} on {len(data.train.y):,} rows of {data.train.name}", file=sys.stderr)
            results = _train_and_write(config, data, folder)
    if config.verbose:
        part = "test" if data.test else "validation"
        print(f"On {results[f'{part}_rows']:,} {part} rows:\n{format_table(table(results, part))}")
        print(f"Trained in {results['train_seconds']:.0f} s. See {folder}")
    return results


def _train_and_write(config: ConfigDict, data: Dataset, folder: Path) -> dict[str, Any]:
    recipe = dataclasses.replace(recipe_of(config, len(data.train.y)), stage=Stage(folder))
    model: Any
    if not data.train.is_images:
        model, history, shown = train(data.train, recipe, d=data.d)
    else:
        model, history, held = vision.train(data, image_architecture_of(config), recipe)
        shown = evaluate(model, held.blocks(), held.name)
    results = {
        "test_error": None,
        "test_loss": None,
        "train_seconds": recipe.stage.clock(),
        "train_rows": len(data.train.y),
        "best_epoch": history.best_epoch,
    } | shown.summary("validation")
    if devices.is_leader():
        folders.save(model, folder / folders.MODEL)
        folders.write_curve(folder / folders.CURVE, history.curve)
        if data.test:
            shown = evaluate(model, data.test.blocks(), data.test.name)
            results |= shown.summary("test") | {"unseen_id_share": shown.unseen_share}
        if not data.train.is_images:
            part, features = "test" if data.test else "validation", influential(model, data.train)
            with atomic_write(folder / folders.REPORT) as file:
                file.write(report.page(model, data.train, history, shown, part, features))
        write_json(folder / folders.RESULTS, results)
    devices.wait_for_hosts()
    if not devices.is_leader():
        return read_json(folder / folders.RESULTS)
    folders.discard_checkpoints(folder)
    return results

"""From a config to results: load the data, train, evaluate, and write the workdir."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from rp_jax.core.forks import check_not_forked
from rp_jax.data import features
from rp_jax.data.dataset import Dataset, checksum
from rp_jax.data.files import files_read
from rp_jax.pipeline import evaluation, migrations
from rp_jax.pipeline import workdir as folders
from rp_jax.pipeline.config import as_json, completed, flattened, result_fields, validated
from rp_jax.pipeline.effects import check_effects
from rp_jax.pipeline.loading import load_data
from rp_jax.pipeline.run_identity import check_same_run
from rp_jax.pipeline.training import train_model
from rp_jax.system import devices
from rp_jax.system.files import atomic_write, read_json, write_json
from rp_jax.system.terminal import printable
from rp_jax.training import summaries
from rp_jax.training.checkpoints import Stage, has_progress
from rp_jax.training.tasks import UNSEEN, Classes, Task, task_of

CONFIG_FORMAT = 2


def run(config: ConfigDict, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Trains and evaluates as `config` says, and returns the contents of results.json.

    `workdir` gets the model, results.json, the config, the learning curve, TensorBoard's files
    and, except for images, a report. If it holds this run already, an unfinished run resumes and a
    finished one is not repeated.

    Raises:
        InputError: If the config or the data is wrong, or `workdir` holds a different run.
    """
    check_not_forked()
    config, folder = validated(config), Path(workdir)
    if is_first_format := migrations.holds_first_format_run(folder):
        config = completed(config, {})
    else:
        check_effects(config)
    fields = as_json(flattened(config))
    config.verbose &= devices.is_leader()
    check_same_run(folder, fields)
    data = load_data(config)
    task = _task_of(config, data)
    fields |= _about_the_data(config, data, is_first_format)
    devices.check_agreed("config or data", result_fields(fields))
    devices.check_agreed("number of devices", jax.local_device_count())
    with contextlib.ExitStack() as stack:
        if devices.is_leader():
            stack.enter_context(folders.claimed(folder))
            if check_same_run(folder, fields):
                folders.discard_checkpoints(folder)
            if not is_first_format:
                write_json(folder / folders.CONFIG, {"format": CONFIG_FORMAT} | fields)
        devices.wait_for_hosts()
        if results := folders.finished(folder, **folders.own_code(config)):
            _say(config, f"{folder} holds this run, finished. Delete it to train again.")
        else:
            _introduce(config, data, has_progress(folder))
            if isinstance(task, Classes):
                _explain_classes(config, data, task)
            results = _train_and_write(config, data, task, folder, is_first_format)
    if config.verbose:
        print(evaluation.as_text(results, "test" if data.test else "validation"))
        print(printable(f"Trained in {results['train_seconds']:.0f} s. See {folder}"))
    return results


def _task_of(config: ConfigDict, data: Dataset) -> Task:
    """Also checks the test labels, so that wrong ones stop the run now and not after it."""
    kind = "classes" if data.train.is_images else config.data.task
    task = task_of(data.train, kind, config.data.positive)
    if data.test:
        targets = task.encode(data.test.y, data.test.name)
        if isinstance(task, Classes) and (targets == UNSEEN).all():
            raise evaluation.no_label_in_common(task, data.test.y, data.test.name)
    return task


def _about_the_data(config: ConfigDict, data: Dataset, is_first_format: bool) -> dict[str, Any]:
    """What config.json keeps in order to notice other data, and to protect the files."""
    fingerprint = data.fingerprint()
    if data.train.groups is not None and not is_first_format:
        fingerprint += f"{checksum([data.train.groups]):08x}"
    paths = [config.data[name] for name in ("path", "test_path", "validation_path")]
    if config.data.name == "file":
        paths = [file for path in paths if path for file in files_read(path)]
    files = [str(Path(path).resolve()) for path in paths if path and Path(path).exists()]
    return {"data.fingerprint": fingerprint, "data.files": files}


def _say(config: ConfigDict, text: str) -> None:
    if config.verbose:
        print(printable(text), file=sys.stderr)


def _introduce(config: ConfigDict, data: Dataset, is_resuming: bool) -> None:
    train = data.train
    _say(
        config,
        f"{'Resuming' if is_resuming else 'Training'} on {len(train.y):,} rows of {train.name}",
    )
    if train.groups is not None:
        _say(config, f"They form {len(np.unique(train.groups)):,} groups, which no split parts.")
    if data.schema and config.verbose:
        _say(config, "\n".join(f"  {line}" for line in data.schema.describe().splitlines()))
        for column in features.find_giveaway_columns(data.schema, train.X.source, train.y):
            _say(
                config,
                f"Column {column!r} alone gives the label away. If new rows will not have it in "
                "time, leave it out with --ignore.",
            )


def _explain_classes(config: ConfigDict, data: Dataset, task: Classes) -> None:
    is_guessed = config.data.name == "file" and config.data.task == "auto"
    if is_guessed and task.classes.dtype.kind in "iu" and len(task.classes) > 2:
        _say(
            config,
            f"The labels are taken as {len(task.classes):,} classes. If they are amounts, add "
            "--task regression.",
        )
    if held := data.validation:
        count = (task.encode(held.y, held.name) == UNSEEN).sum()
        if 0 < count < len(held.y):
            _say(
                config,
                f"Left out: {count:,} of the rows of {held.name}, whose labels training never had.",
            )


def _train_and_write(
    config: ConfigDict, data: Dataset, task: Task, folder: Path, is_first_format: bool
) -> dict[str, Any]:
    stage = Stage(folder)
    outcome = train_model(config, data, task, stage, is_first_format=is_first_format)
    results = {
        "task": task.kind,
        "test_error": None,
        "test_loss": None,
        "train_seconds": stage.clock(),
        "train_rows": len(data.train.y),
        "best_epoch": outcome.history.best_epoch,
        "refitted": outcome.is_refitted,
    } | summaries.summary(outcome.validation, "validation")
    if devices.is_leader():
        folders.save(outcome.model, folder / folders.MODEL)
        folders.write_curve(folder / folders.CURVE, outcome.history.curve)
        shown, part = outcome.validation, "validation"
        if data.test:
            tested = evaluation.evaluate(outcome.model, data.test.blocks(), data.test.name)
            shown, part, results = tested.by_blend, "test", results | tested.summary()
        if not data.train.is_images:
            from rp_jax.pipeline import report  # Matplotlib is slow to import.

            page = report.page(outcome, data.train, config.data.path, shown, results, part)
            with atomic_write(folder / folders.REPORT) as file:
                file.write(page)
        write_json(folder / folders.RESULTS, results)
    devices.wait_for_hosts()
    if not devices.is_leader():
        return read_json(folder / folders.RESULTS)
    folders.discard_checkpoints(folder)
    return results

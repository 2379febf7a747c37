"""A run's folder: who may write to it, and what it holds."""

import contextlib
import csv
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from rp_jax.auto.model import Classifier
from rp_jax.auto.vision import ImageClassifier
from rp_jax.core.errors import InputError
from rp_jax.pipeline import model_file
from rp_jax.pipeline.config import result_fields
from rp_jax.system.files import atomic_write, read_json
from rp_jax.training.checkpoints import FOLDER as CHECKPOINTS
from rp_jax.training.checkpoints import has_progress

CONFIG, CURVE, MODEL, REPORT, RESULTS = FILES = (
    "config.json",
    "curve.csv",
    "model.npz",
    "report.html",
    "results.json",
)


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Creates `folder` and keeps other runs out of it."""
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"{folder}: another run is using this workdir") from None
    except OSError as error:
        raise InputError(f"{folder}: cannot be a workdir: {error.strerror}") from None
    try:
        yield
    finally:
        lock.release()


def check_same_run(folder: Path, fields: dict[str, Any]) -> bool:
    """Refuses a folder with anything to lose, unless its config agrees with these dotted `fields`.

    Returns whether it holds the mere start of another run.
    """
    if not (found := [name for name in (*FILES, CHECKPOINTS) if (folder / name).exists()]):
        return False
    old, new = read_json(folder / CONFIG), json.loads(json.dumps(fields))
    if "data.fingerprint" not in old:
        raise InputError(f"{folder} already holds {found[0]}; choose another workdir")
    changed = [name for name, value in result_fields(new).items() if old.get(name, value) != value]
    if changed and (has_progress(folder) or set(found) - {CONFIG, CHECKPOINTS}):
        how = ", ".join(
            "the data has changed" if name == "data.fingerprint" else f"{name} was {old[name]!r}"
            for name in changed
        )
        raise InputError(
            f"{folder} holds a different run ({how}); choose another workdir or delete it"
        )
    return bool(changed)


def discard_checkpoints(folder: Path) -> None:
    shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)


def finished(folder: Path) -> dict[str, Any]:
    """The results of the run in `folder`, or nothing unless they and its model are whole."""
    with contextlib.suppress(InputError):
        if (results := read_json(folder / RESULTS)) and load(folder):
            return results
    return {}


def write_curve(path: Path, curve: list[dict[str, float]]) -> None:
    with atomic_write(path) as file:
        writer = csv.DictWriter(file, curve[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(curve)


def save(model: Classifier | ImageClassifier, path: Path) -> None:
    with atomic_write(path, "wb") as file:
        model_file.write(model, file)


def load(workdir: str | os.PathLike[str]) -> Classifier | ImageClassifier:
    """The model that a run left in `workdir`. The path of a model file works too."""
    path = Path(workdir) / MODEL if Path(workdir).is_dir() else Path(workdir)
    try:
        with path.open("rb") as file:
            return model_file.read(file, str(path))
    except OSError as error:
        cause = error.strerror
        if (path.parent / CHECKPOINTS).exists():
            cause = "its run is unfinished; the training command resumes it"
        raise InputError(f"{path}: no trained model: {cause}") from None

"""A run's folder: who may write to it, and what it holds."""

import contextlib
import csv
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from rp_jax.core.errors import InputError
from rp_jax.pipeline import model_file
from rp_jax.pipeline.model import Model
from rp_jax.pipeline.stored_networks import UnusableModelError
from rp_jax.system.files import atomic_write, read_json
from rp_jax.training.checkpoints import FOLDER as CHECKPOINTS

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


def discard_checkpoints(folder: Path) -> None:
    shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)


def finished(folder: Path, **code: Any) -> dict[str, Any]:
    """The results of the run in `folder`, or nothing unless they and its model are whole."""
    if results := read_json(folder / RESULTS):
        try:
            load(folder, **code)
        except UnusableModelError:  # It is whole, so training again must not replace it.
            raise
        except InputError:
            return {}
    return results


def write_curve(path: Path, curve: list[dict[str, float]]) -> None:
    with atomic_write(path) as file:
        writer = csv.DictWriter(file, curve[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(curve)


def files_of_run(workdir: Path) -> list[Path]:
    """The files that a run wrote or read, which no command's output may replace."""
    folder = workdir if workdir.is_dir() else workdir.parent
    fields = read_json(folder / CONFIG)
    # A relative path is from wherever training ran, and the project may have moved since.
    written = [fields.get(f"data.{name}") for name in ("path", "test_path", "validation_path")]
    places = Path(), *folder.resolve().parents
    guessed = [place / path for path in written if isinstance(path, str) for place in places]
    return [
        workdir,
        *(folder / name for name in FILES),
        *map(Path, fields.get("data.files", ())),
        *guessed,
    ]


def own_code(config: Any) -> dict[str, Any]:
    """The arguments that `load` needs for a model that was trained with this config."""
    return {"scheme": config.projection.scheme, "module": config.model.module}


def save(model: Model, path: Path) -> None:
    with atomic_write(path, "wb") as file:
        model_file.write(model, file)


def load(workdir: str | os.PathLike[str], *, scheme: Any = None, module: Any = None) -> Any:
    """The `Model` or `Classifier` that a run left in `workdir`, or that is in a model file.

    Loading runs no code that the file names. So pass the config's `projection.scheme` as `scheme`,
    or its `model.module` as `module`, if that was your own.
    """
    path = Path(workdir) / MODEL if Path(workdir).is_dir() else Path(workdir)
    try:
        with path.open("rb") as file:
            return model_file.read(file, str(path), {"scheme": scheme, "module": module})
    except OSError as error:
        cause = error.strerror
        if (path.parent / CHECKPOINTS).exists():
            cause = "its run is unfinished; the training command resumes it"
        raise InputError(f"{path}: no trained model: {cause}") from None

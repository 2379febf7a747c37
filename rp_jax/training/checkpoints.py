"""What a run has done so far, kept with Orbax so that the run can go on after a crash.

A run is a series of stages. Each has a folder of numbered checkpoints, and each of those is a JSON
record, the arrays that it refers to, and a checksum of both.
"""

import contextlib
import dataclasses
import functools
import json
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rp_jax.core.errors import InputError, NoRoomError
from rp_jax.data.dataset import checksum
from rp_jax.system import devices

FORMAT = 1

FOLDER = "checkpoints"

WORTH_SAVING = 1.0
"""Seconds of work. Less is done again."""

_KEPT = 2  # checkpoints of each stage
_NO_ROOM = re.compile("No space left|Disk quota exceeded|File too large")


class Clock:
    """Seconds of training, those before a restart included."""

    def __init__(self) -> None:
        self._started, self.earlier = time.perf_counter(), 0.0

    def __call__(self) -> float:
        return self.earlier + time.perf_counter() - self._started

    def is_worth_saving(self, seconds: float) -> bool:
        """Whether to save this much work. A short run saves nothing, and so never imports Orbax."""
        return seconds >= WORTH_SAVING and self() >= 10 * WORTH_SAVING


@dataclasses.dataclass
class Stage:
    """A part of the run in `workdir`. Without a workdir it keeps nothing."""

    workdir: Path | None = None
    name: str = ""
    clock: Clock = dataclasses.field(default_factory=Clock)
    _readable: list[Path] = dataclasses.field(default_factory=list)

    def __truediv__(self, name: str) -> "Stage":
        return Stage(self.workdir, f"{self.name}.{name}".lstrip("."), self.clock)

    @property
    def folder(self) -> Path:
        assert self.workdir is not None
        return self.workdir / FOLDER / self.name

    def once(self, compute: Callable[[], Any]) -> Any:
        """`compute()`, by one host and in one attempt at the run. Tuples may come back as lists."""
        value = None
        if self.workdir is None:
            return compute()
        if devices.is_leader() and (value := self.latest()) is None:
            started, value = self.clock(), compute()
            if self.clock.is_worth_saving(self.clock() - started) or jax.process_count() > 1:
                self.save(value)
        devices.wait_for_hosts()
        if value is None and (value := self.latest()) is None:
            raise InputError(f"{self.workdir}: all hosts must share the workdir")
        return value

    def save(self, value: Any) -> None:
        """Keeps JSON values and arrays, nested at will. One host writes; the others do nothing."""
        if self.workdir is None or not devices.is_leader():
            return
        path = self.folder / str(1 + max(self._numbers(), default=0))
        is_saved = False
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with _plain_path(path) as plain:
                _checkpointer().save(plain, _packed(value, self.clock()))
            is_saved = True
        except (OSError, ValueError) as error:  # TensorStore raises ValueError, at great length.
            raise _cannot_write(self.folder, error) from None
        finally:
            if not is_saved:
                shutil.rmtree(path, ignore_errors=True)
        self._readable.append(path)
        while len(self._readable) > _KEPT:
            shutil.rmtree(self._readable.pop(0), ignore_errors=True)

    def latest(self) -> Any:
        """The value of the newest whole checkpoint, or `None`."""
        paths = [self.folder / str(n) for n in self._numbers()] if self.workdir else []
        while paths:
            try:
                with _plain_path(paths[-1]) as plain:
                    record = _unpacked(_checkpointer().restore(plain), paths[-1])
            except (InputError, MemoryError):
                raise
            except Exception as error:  # It can come from Orbax, TensorStore, JSON or the checksum.
                cause = type(error).__name__
                print(f"{paths.pop()} is damaged ({cause}); going back before it", file=sys.stderr)
            else:
                self._readable = paths
                self.clock.earlier += max(0, record["seconds"] - self.clock())
                return record["value"]
        return None

    def _numbers(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdigit())


def has_progress(workdir: Path | None) -> bool:
    """Whether `workdir` has checkpoints of more than a first look at the data."""
    stages = (workdir / FOLDER).glob("*") if workdir else ()
    return any(stage.name not in ("ids", "counts") for stage in stages)


def _cannot_write(folder: Path, error: Exception) -> InputError:
    found = _NO_ROOM.search(str(error))
    cause = found[0] if found else getattr(error, "strerror", None) or str(error)[:200]
    text = f"{folder}: cannot write a checkpoint ({cause}); the earlier ones are whole"
    if found:
        return NoRoomError(f"{text}, so make room and run the same command again")
    return InputError(" ".join(text.splitlines()))


@contextlib.contextmanager
def _plain_path(path: Path) -> Iterator[Path]:
    """Another way to `path`, by a link. Orbax reads brackets and the like in a path as patterns."""
    with tempfile.TemporaryDirectory() as temporary:
        link = Path(temporary, "stage")
        link.symlink_to(path.parent.resolve(), target_is_directory=True)
        yield link / path.name


@functools.cache
def _checkpointer() -> Any:
    """Orbax, set up to involve no other host.

    It marks a checkpoint as whole with a file, since a mounted bucket cannot rename a folder.
    Weights do not compress, and trying is nine times slower.
    """
    import orbax.checkpoint as ocp  # Slow to import, and many runs end before they need it.

    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=alone)
    in_place = ocp.path.atomicity.CommitFileTemporaryPath
    return ocp.Checkpointer(handler, multiprocessing_options=alone, temporary_path_class=in_place)


def _checksum(tree: dict[str, np.ndarray]) -> int:
    return checksum(tree[name] for name in sorted(tree))


def _packed(value: Any, seconds: float) -> dict[str, np.ndarray]:
    tree: dict[str, np.ndarray] = {}

    def refer(leaf: Any) -> dict[str, Any]:
        array, name = np.asarray(leaf, order="C"), str(len(tree))
        if array.size:  # Orbax refuses empty arrays.
            tree[name] = array.reshape(-1)
        return {"array": array.size and name, "dtype": array.dtype.name, "shape": array.shape}

    record = json.dumps({"format": FORMAT, "seconds": seconds, "value": value}, default=refer)
    tree["record"] = np.frombuffer(record.encode(), np.uint8)
    return tree | {"checksum": np.array([_checksum(tree)], np.uint32)}


def _unpacked(tree: dict[str, np.ndarray], path: Path) -> dict[str, Any]:
    if tree.pop("checksum")[0] != _checksum(tree):
        raise ValueError("the checksum differs")
    text = tree["record"].tobytes()
    if (version := json.loads(text)["format"]) > FORMAT:
        raise InputError(
            f"{path}: the checkpoint has format {version} and this rp_jax reads up to {FORMAT}; "
            "upgrade rp_jax"
        )

    def resolve(node: dict[str, Any]) -> Any:
        if "array" not in node:
            return node
        return np.asarray(tree[node["array"]] if node["array"] else [], node["dtype"]).reshape(
            node["shape"]
        )

    return json.loads(text, object_hook=resolve)

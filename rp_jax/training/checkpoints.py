"""What a run has done so far, kept with Orbax so that the run can go on after a crash.

A run is a series of stages. Each has a folder of numbered checkpoints, and each of those is a JSON
record, the arrays that it refers to, and a checksum of both.
"""

import dataclasses
import functools
import json
import re
import shutil
import sys
import time
from collections.abc import Callable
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

_KEPT = 2


class Clock:
    """Seconds of training, those before a restart included."""

    def __init__(self) -> None:
        self._started, self.earlier = time.perf_counter(), 0.0

    def __call__(self) -> float:
        return self.earlier + time.perf_counter() - self._started


@dataclasses.dataclass
class Stage:
    """A part of the run in `workdir`. Without a workdir it keeps nothing."""

    workdir: Path | None = None
    name: str = ""
    clock: Clock = dataclasses.field(default_factory=Clock)
    _sound: list[Path] = dataclasses.field(default_factory=list)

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
            if self.clock() - started >= WORTH_SAVING or jax.process_count() > 1:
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
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            _checkpointer().save(path.resolve(), _packed(value, self.clock()))
        except (OSError, ValueError) as error:  # TensorStore raises ValueError, at great length.
            found = re.search(r"No space left|Disk quota exceeded|File too large", str(error))
            cause = found[0] if found else str(error).splitlines()[0][:200]
            raise NoRoomError(
                f"{self.folder}: cannot write a checkpoint ({cause}); the earlier ones are whole, "
                "so make room and run the same command again"
            ) from None
        finally:
            for partial in self.folder.glob("*tmp*"):
                shutil.rmtree(partial, ignore_errors=True)
        self._sound.append(path)
        while len(self._sound) > _KEPT:
            shutil.rmtree(self._sound.pop(0), ignore_errors=True)

    def latest(self) -> Any:
        """The value of the newest whole checkpoint, or `None`."""
        paths = [self.folder / str(n) for n in self._numbers()] if self.workdir else []
        while paths:
            try:
                record = _unpacked(_checkpointer().restore(paths[-1].resolve()), paths[-1])
            except (InputError, MemoryError):
                raise
            except Exception as error:  # It can come from Orbax, TensorStore, JSON or the checksum.
                cause = type(error).__name__
                print(f"{paths.pop()} is damaged ({cause}); going back before it", file=sys.stderr)
            else:
                self._sound = paths
                self.clock.earlier += max(0, record["seconds"] - self.clock())
                return record["value"]
        return None

    def _numbers(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdigit())


def has_progress(workdir: Path | None) -> bool:
    """Whether `workdir` has checkpoints of more than a first look at the data."""
    stages = (workdir / FOLDER).glob("*") if workdir else ()
    return any(stage.name not in ("ids", "counts") for stage in stages)


@functools.cache
def _checkpointer() -> Any:
    """It involves no other host. Weights do not compress, and trying is nine times slower."""
    import orbax.checkpoint as ocp  # Slow to import, and many runs end before they need it.

    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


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


def arrays_by_path(tree: Any) -> dict[str, Any]:
    """A pytree's arrays by path, without the steps that differ between versions of Flax."""

    def name(path: Any) -> str:
        steps = (jax.tree_util.keystr((step,), simple=True).lstrip(".") for step in path)
        return "/".join(step for step in steps if step not in ("value", "raw_value"))

    return {name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def restore_tree(template: Any, arrays: dict[str, np.ndarray]) -> Any:
    """The inverse of `arrays_by_path`, for a pytree like `template`."""
    shapes = {name: leaf.shape for name, leaf in arrays_by_path(template).items()}
    if shapes != {name: array.shape for name, array in arrays.items()}:
        raise InputError("the workdir's checkpoint is of another network; choose another workdir")
    leaves = [jax.numpy.array(arrays[name]) for name in shapes]
    return jax.tree.unflatten(jax.tree.structure(template), leaves)

"""Refusing, before the work starts, a job that memory or a disk cannot hold."""

import contextlib
import shutil
from pathlib import Path

import jax
import psutil

from rp_jax.core.errors import NoRoomError

_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def memory() -> int:
    """The bytes that this machine, or this container, has."""
    limits = [psutil.virtual_memory().total]
    for file in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)


def free_disk(folder: Path) -> int:
    """The bytes left where `folder` is or would be."""
    folder = folder.resolve()
    return shutil.disk_usage(next(filter(Path.exists, (folder, *folder.parents)))).free


def check_memory(what: str, size: float, advice: str, *, on_device: bool = False) -> None:
    limit, where = memory(), "this machine"
    if on_device and (device := jax.local_devices()[0]).platform != "cpu":
        limit, where = (
            (device.memory_stats() or {}).get("bytes_limit", size),
            f"the {device.device_kind}",
        )
    if size > limit:
        raise NoRoomError(
            f"{what} needs at least {_readable(size)} of memory and {where} has "
            f"{_readable(limit)}; {advice}"
        )


def check_disk(what: str, size: float, folder: Path, advice: str) -> None:
    if size > (free := free_disk(folder)):
        raise NoRoomError(
            f"{what} needs about {_readable(size)} in {folder}, which has {_readable(free)} free; "
            f"{advice}"
        )


def _readable(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"

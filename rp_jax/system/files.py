"""Writing a file so that a crash leaves the old one or the new one, never a part."""

import contextlib
import json
import os
import re
import signal
import socket
import stat
import threading
import uuid
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import psutil

from rp_jax.core.errors import InputError

_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_ACCESS_LIST = "system.posix_acl_access"
_partial_files: set[Path] = set()  # those that this process is writing


@contextlib.contextmanager
def atomic_write(path: Path, mode: str = "w") -> Iterator[IO[Any]]:
    """Opens a file that takes the place of `path` once the block has ended without an error.

    The new file gets the old one's permissions. A stream (see `is_stream`) is written directly.
    """
    text: dict[str, Any] = {"encoding": "utf-8", "errors": "backslashreplace", "newline": ""}
    text = {} if "b" in mode else text
    if is_stream(path):
        descriptor = _descriptor_of(path)
        with open(path if descriptor is None else os.dup(descriptor), mode, **text) as file:  # noqa: PTH123
            yield file
        return
    target = path.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _partial_file(target.parent) as partial:
            # Nobody else may open it before it has the permissions of the file that it replaces.
            permissions = 0o600 if target.exists() else 0o666
            partial.touch(permissions, exist_ok=False)
            with partial.open(mode, **text) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                _copy_permissions(target, partial)
            partial.replace(target)
    except OSError as error:
        raise InputError(f"{path}: cannot write: {error.strerror}") from None


def is_stream(path: Path) -> bool:
    """Whether `path` is a pipe, a device, or a file that the shell has opened for this process."""
    return path.exists() and (not path.is_file() or _descriptor_of(path) is not None)


def _descriptor_of(path: Path) -> int | None:
    """The descriptor that `path` stands for. Opening the path anew would undo the shell's `>>`."""
    numbered = re.fullmatch(r"/(?:dev|proc/self)/fd/(\d+)", str(path))
    for descriptor in [int(numbered[1])] if numbered else [1, 2]:
        with contextlib.suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def _copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    permissions = stat.S_IMODE(status.st_mode)
    try:
        if new.stat().st_gid != status.st_gid:
            os.chown(new, -1, status.st_gid)
    except OSError:  # The old group's rights must not pass to another group.
        permissions &= ~stat.S_IRWXG
    with contextlib.suppress(OSError, AttributeError):  # Only Linux has these lists.
        os.setxattr(new, _ACCESS_LIST, os.getxattr(old, _ACCESS_LIST))
    with contextlib.suppress(OSError, AttributeError):  # Only root can give a file away.
        os.chown(new, status.st_uid, -1)
    with contextlib.suppress(OSError):  # Some mounts have one mode for all files.
        new.chmod(permissions)


@contextlib.contextmanager
def _partial_file(folder: Path) -> Iterator[Path]:
    """A hidden name in `folder`. Its file is deleted when the block ends or a signal stops us.

    Nothing can be done about SIGKILL, so the name holds the machine and the process, and the next
    write to the folder deletes the files of processes that are gone.
    """
    prefix = f".rp_jax-{zlib.crc32(os.fsencode(socket.gethostname())):08x}"
    for left in folder.glob(f"{prefix}-*-*.partial"):
        with contextlib.suppress(OSError, ValueError):
            if not psutil.pid_exists(int(left.name.split("-")[2])):
                left.unlink()
    partial = folder / f"{prefix}-{os.getpid()}-{uuid.uuid4().hex[:8]}.partial"
    is_main = threading.current_thread() is threading.main_thread()
    fatal = [n for n in _STOP_SIGNALS if is_main and signal.getsignal(n) == signal.SIG_DFL]
    _partial_files.add(partial)
    for number in fatal:
        signal.signal(number, _delete_partial_files_and_stop)
    try:
        yield partial
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
        _partial_files.discard(partial)
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _delete_partial_files_and_stop(number: int, _frame: Any) -> None:
    for partial in list(_partial_files):
        with contextlib.suppress(OSError):
            partial.unlink()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # A container's first process survives a signal that has no handler.


def write_json(path: Path, content: dict[str, Any]) -> None:
    """NumPy's and JAX's values are written as numbers and lists."""

    def plain(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise InputError(f"{path}: JSON cannot hold a {type(value).__name__}")
        return value.tolist()

    with atomic_write(path) as file:
        file.write(json.dumps(content, indent=2, allow_nan=False, default=plain) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, or an empty one if there is no such file or it holds anything else."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def check_distinct(output: str, inputs: Iterable[str | Path]) -> None:
    """Refuses to write over one of the command's own inputs."""
    for source in map(Path, inputs):
        if Path(output).is_file() and source.exists() and source.samefile(output):
            raise InputError(f"{output}: the output would overwrite the input {source}")

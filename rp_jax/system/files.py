"""Writing a file so that a crash leaves the old one or the new one, never a part."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from rp_jax.core.errors import InputError


@contextlib.contextmanager
def atomic_write(path: Path, mode: str = "w") -> Iterator[IO[Any]]:
    """Opens a file that takes the place of `path` once the block has ended without an error."""
    text = {} if "b" in mode else {"encoding": "utf-8", "newline": ""}
    if path.exists() and not path.is_file():  # A pipe or /dev/stdout must be written, not replaced.
        with path.open(mode, **text) as file:  # type: ignore[call-overload]
            yield file
        return
    target = path.resolve()
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open(mode, **text) as file:  # type: ignore[call-overload]
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise InputError(f"{path}: cannot write: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_json(path: Path, content: dict[str, Any]) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(content, indent=2, allow_nan=False) + "\n")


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

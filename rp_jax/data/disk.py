"""Writing rows to files in a private folder, and memory-mapping them."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from rp_jax.core.errors import NoRoomError
from rp_jax.core.sparse import Csr
from rp_jax.data.blocks import Block, joined_groups, joined_labels
from rp_jax.data.sets.download import cache_folder

ADVICE = "free some space, or set RP_JAX_DATA to a folder on another disk"


def rows_folder() -> Path:
    return cache_folder() / "rows"


def private_folder() -> Path | None:
    """`rows_folder()`, made private as it holds the user's data. `None` if it cannot be written."""
    root = rows_folder()
    with contextlib.suppress(OSError):
        root.mkdir(0o700, parents=True, exist_ok=True)
    return root if os.access(root, os.W_OK | os.X_OK) else None


def scratch_folder() -> Path:
    return private_folder() or Path(tempfile.gettempdir())


def write_to_temporary_files(blocks: Iterable[Block]) -> Block:
    """The blocks as one, in files that have no names and so last as long as their maps."""
    folder = scratch_folder()
    with writing(folder), contextlib.ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in Csr._fields]
        id_type, y, groups = write_rows(blocks, *files)
        for file in files:
            file.flush()
        return Block(mapped_rows(files, id_type), y, groups)


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Turns a failure to write in `folder` into advice."""
    try:
        yield
    except OSError as error:
        raise NoRoomError(f"{folder}: cannot write: {error.strerror}; {ADVICE}") from None


def write_rows(
    blocks: Iterable[Block], indptr: IO[bytes], ids: IO[bytes], values: IO[bytes]
) -> tuple[str, np.ndarray, np.ndarray | None]:
    """Returns the type of the ids, which is int32 if all fit, and the labels and the groups."""
    id_type, nnz, without_rows = "int32", 0, []
    indptr.write(bytes(8))
    for block in blocks:
        X = block.X.trimmed()
        if X.ids.itemsize == 8 and id_type == "int32":
            _widen(ids, nnz)
            id_type = "int64"
        indptr.write((X.indptr[1:] + nnz).data)
        ids.write(X.ids.astype(id_type, copy=False).data)
        values.write(X.values.data)
        nnz += X.nnz
        without_rows.append(Block(None, block.y, block.groups))
    return id_type, joined_labels(without_rows), joined_groups(without_rows)


def _widen(file: IO[bytes], count: int, step: int = 1 << 22) -> None:
    """Rewrites int32s as int64s in place, from the end so that none is lost."""
    for start in reversed(range(0, count, step)):
        file.seek(4 * start)
        narrow = np.frombuffer(file.read(4 * min(step, count - start)), np.int32)
        file.seek(8 * start)
        file.write(narrow.astype(np.int64).data)
    file.seek(8 * count)


def mapped_rows(files: Sequence[Any], id_type: str) -> Csr:
    """The rows in the three files, open or by path, that `write_rows` wrote."""

    def mapped(file: Any, dtype: str) -> np.ndarray:
        return np.asarray(np.memmap(file, dtype, "r"))

    indptr = mapped(files[0], "int64")
    if not indptr[-1]:  # An empty file cannot be mapped.
        return Csr(indptr, np.zeros(0, id_type), np.zeros(0, np.float32))
    return Csr(indptr, mapped(files[1], id_type), mapped(files[2], "float32"))

"""Rows on disk: parsed once, then memory-mapped."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np
import xopen

from rp_jax.core.errors import NoRoomError
from rp_jax.core.sparse import Csr
from rp_jax.data.readers.libsvm import Block, joined
from rp_jax.data.sets.download import cache_folder
from rp_jax.system import resources
from rp_jax.system.files import read_json

SMALLEST_CACHED = 1 << 22
"""Bytes of source. Less is parsed in milliseconds."""

SCRATCH_IN_MEMORY = 1 << 27
"""Bytes. A larger working array is backed by a file."""

_VERSION = 1  # An entry of another version is built again.
_INDEX = "index.json"  # Written last, so an entry without one is unfinished.
_SAMPLE_BYTES = 1 << 23
_ADVICE = "free some space, or set RP_JAX_DATA to a folder on another disk"


def cached(sources: Sequence[Path], part: str, parse: Callable[[], Iterable[Block]]) -> Block:
    """The blocks of `parse()` as one, mapped from disk unless the sources are small.

    Args:
        sources: The files that `parse` reads. The rows are kept until one of them changes.
        part: Tells apart different rows from the same files.
        parse: Runs only if no entry is valid, and in one process at a time.
    """
    sources = [source.resolve() for source in sources if source.is_file()]
    stamps = _stamps(sources)
    if stamps and sum(size for size, *_ in stamps.values()) < SMALLEST_CACHED:
        return joined(list(parse()))
    if not stamps or not (root := _root()):
        return write_to_temporary_files(parse())
    name = hashlib.sha256(json.dumps([part, *stamps]).encode()).hexdigest()[:24]
    entry, wanted = root / name, {"version": _VERSION, "sources": stamps}
    with filelock.FileLock(f"{entry}.lock"):
        index = read_json(entry / _INDEX)
        if not (index.items() >= wanted.items() and index["files"] == _sizes_and_times(entry)):
            shutil.rmtree(entry, ignore_errors=True)
            _prune(root)
            resources.check_disk(
                f"caching {sources[0]}", sum(map(_estimate, sources)), root, _ADVICE
            )
            index = _build(entry, parse(), wanted)
        X = _mapped([entry / name for name in Csr._fields], index["id_type"])
        return X, np.asarray(np.load(entry / "y.npy", mmap_mode="r"))


def scratch(shape: tuple[int, int]) -> np.ndarray:
    """Float32 zeros, in memory if they are few and else in a file that has no name."""
    if (size := 4 * shape[0] * shape[1]) <= SCRATCH_IN_MEMORY:
        return np.zeros(shape, np.float32)
    folder = _scratch_folder()
    resources.check_disk("a working array", size, folder, _ADVICE)
    with _writing(folder), tempfile.TemporaryFile(dir=folder) as file:
        if hasattr(os, "posix_fallocate"):  # Else a disk that fills up later ends us with SIGBUS.
            os.posix_fallocate(file.fileno(), 0, size)
        return np.asarray(np.memmap(file, np.float32, "r+", shape=shape))


def has_room_for(size: int) -> bool:
    """Whether so many bytes of working files would leave at least half of the free disk."""
    return size <= SCRATCH_IN_MEMORY or size <= resources.free_disk(_scratch_folder()) / 2


def _root() -> Path | None:
    """Private, as it holds copies of the user's data. `None` where it cannot be written."""
    root = cache_folder() / "rows"
    with contextlib.suppress(OSError):
        root.mkdir(0o700, parents=True, exist_ok=True)
    return root if os.access(root, os.W_OK | os.X_OK) else None


def _scratch_folder() -> Path:
    return _root() or Path(tempfile.gettempdir())


def _stamps(files: Iterable[Path]) -> dict[str, list[int]]:
    """ctime finds an edit that kept the size and set the time back."""
    stats = {str(file): file.stat() for file in files}
    return {name: [s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino] for name, s in stats.items()}


def _sizes_and_times(entry: Path) -> dict[str, list[int]]:
    files = (file for file in entry.iterdir() if file.suffix != ".json")
    return {name: stamp[:2] for name, stamp in _stamps(files).items()}


def _prune(root: Path) -> None:
    """Deletes entries that nobody is building, if they are unfinished or their source is gone."""
    for lock in root.glob("*.lock"):
        with contextlib.suppress(filelock.Timeout), filelock.FileLock(lock, blocking=False):
            sources = read_json(lock.with_suffix("") / _INDEX).get("sources")
            if not (sources and all(map(os.path.exists, sources))):
                shutil.rmtree(lock.with_suffix(""), ignore_errors=True)


def _estimate(source: Path) -> float:
    """The bytes that a text file's rows will take, judging by its start."""
    with (
        contextlib.suppress(Exception),
        source.open("rb") as raw,
    ):  # Parsing will say what is wrong.
        text = (file := xopen.xopen(raw, "rb", threads=0)).read(_SAMPLE_BYTES)
        share = raw.tell() / source.stat().st_size
        file.close()
        return (8 * text.count(b":") + 16 * text.count(b"\n")) / share
    return 0


def _build(entry: Path, blocks: Iterable[Block], index: dict[str, Any]) -> dict[str, Any]:
    try:
        with _writing(entry.parent), contextlib.ExitStack() as stack:
            entry.mkdir()
            files = [stack.enter_context((entry / n).open("w+b")) for n in (*Csr._fields, "y.npy")]
            id_type, y = _write(blocks, *files[:3])
            np.save(files[3], y)
            for file in files:
                file.flush()
                os.fsync(file.fileno())
            index = index | {"id_type": id_type, "files": _sizes_and_times(entry)}
            (entry / _INDEX).write_text(json.dumps(index))
    except BaseException:
        shutil.rmtree(entry, ignore_errors=True)
        raise
    return index


def write_to_temporary_files(blocks: Iterable[Block]) -> Block:
    """The blocks as one, in files that have no names and so last as long as their maps."""
    with _writing(folder := _scratch_folder()), contextlib.ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in Csr._fields]
        id_type, y = _write(blocks, *files)
        for file in files:
            file.flush()
        return _mapped(files, id_type), y


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NoRoomError(f"{folder}: cannot write: {error.strerror}; {_ADVICE}") from None


def _write(
    blocks: Iterable[Block], indptr: IO[bytes], ids: IO[bytes], values: IO[bytes]
) -> tuple[str, np.ndarray]:
    """Returns the type of the ids, which widen from int32 if a block needs it, and the labels."""
    id_type, nnz, labels = "int32", 0, []
    indptr.write(bytes(8))
    for block, y in blocks:
        X = block.trimmed()
        if X.ids.itemsize == 8 and id_type == "int32":
            _widen(ids, nnz)
            id_type = "int64"
        indptr.write((X.indptr[1:] + nnz).data)
        ids.write(X.ids.astype(id_type, copy=False).data)
        values.write(X.values.data)
        nnz += X.nnz
        labels.append(y)
    return id_type, np.concatenate(labels)


def _widen(file: IO[bytes], count: int, step: int = 1 << 22) -> None:
    """Rewrites int32s as int64s in place, from the end so that none is lost."""
    for start in reversed(range(0, count, step)):
        file.seek(4 * start)
        narrow = np.frombuffer(file.read(4 * min(step, count - start)), np.int32)
        file.seek(8 * start)
        file.write(narrow.astype(np.int64).data)
    file.seek(8 * count)


def _mapped(files: Sequence[Any], id_type: str) -> Csr:
    def mapped(file: Any, dtype: str) -> np.ndarray:
        return np.asarray(np.memmap(file, dtype, "r"))

    indptr = mapped(files[0], "int64")
    if not indptr[-1]:  # An empty file cannot be mapped.
        return Csr(indptr, np.zeros(0, id_type), np.zeros(0, np.float32))
    return Csr(indptr, mapped(files[1], id_type), mapped(files[2], "float32"))

"""The cache on disk: a file's rows, kept until its contents change, and large working arrays."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from rp_jax.core.sparse import Csr
from rp_jax.cpu.runtime import parallel_map
from rp_jax.data import disk
from rp_jax.data.blocks import Block, joined
from rp_jax.data.readers.opening import decompressed, reading
from rp_jax.system import resources
from rp_jax.system.files import read_json

SMALLEST_CACHED = 1 << 22
"""Bytes of source. Less is parsed in milliseconds."""

SCRATCH_IN_MEMORY = 1 << 27
"""Bytes. A larger working array is backed by a file."""

_VERSION = 3  # Raise it whenever a reader would give other rows for the same file.
_INDEX = "index.json"  # Written last, so an entry without one is unfinished.
_SAMPLE_BYTES = _CHECKSUM_BYTES = 1 << 23


def cached(sources: Sequence[Path], key: str, parse: Callable[[], Iterable[Block]]) -> Block:
    """The blocks of `parse()` as one, mapped from disk unless the sources are small.

    Args:
        sources: The files that `parse` reads. If there are none, it runs every time.
        key: Tells apart different rows from the same files.
        parse: Runs only if no entry is valid, and in one process at a time.
    """
    sources = [source.resolve() for source in sources if source.is_file()]
    is_small = bool(sources) and sum(s.stat().st_size for s in sources) < SMALLEST_CACHED
    if is_small or not sources or not (root := disk.private_folder()):
        _delete_stale_entries({})
        return joined(list(parse())) if is_small else disk.write_to_temporary_files(parse())
    digests = _digests(sources)
    _delete_stale_entries(digests)
    entry = root / hashlib.sha256(json.dumps([key, *map(str, sources)]).encode()).hexdigest()[:24]
    with filelock.FileLock(f"{entry}.lock"):
        index = read_json(entry / _INDEX)
        if _is_current(index, digests) and index["files"] == _stamps(_files_of(entry)):
            return _open(entry, index["id_type"])
        shutil.rmtree(entry, ignore_errors=True)
        size = sum(map(_estimated_size, sources))
        resources.check_disk(f"caching {sources[0]}", size, root, disk.ADVICE)
        return _build(entry, parse(), sources, digests)


def cached_text(sources: Sequence[Path], key: str, compute: Callable[[], str]) -> str:
    """As `cached`, for a text that takes a pass over the sources. It is stored as a row's label."""
    empty_row = Csr(np.zeros(2, np.int64), np.zeros(0, np.int32), np.zeros(0, np.float32))
    return cached(sources, key, lambda: [Block(empty_row, np.array([compute()], object))]).y[0]


def scratch(shape: tuple[int, int]) -> np.ndarray:
    """Float32 zeros, in memory if they are few and else in a file that has no name."""
    if (size := 4 * shape[0] * shape[1]) <= SCRATCH_IN_MEMORY:
        return np.zeros(shape, np.float32)
    folder = disk.scratch_folder()
    resources.check_disk("a working array", size, folder, disk.ADVICE)
    with disk.writing(folder), tempfile.TemporaryFile(dir=folder) as file:
        if hasattr(os, "posix_fallocate"):  # Else a disk that fills up later ends us with SIGBUS.
            os.posix_fallocate(file.fileno(), 0, size)
        return np.asarray(np.memmap(file, np.float32, "r+", shape=shape))


def has_room_for(size: int) -> bool:
    """Whether so many bytes of working files would leave at least half of the free disk."""
    return size <= SCRATCH_IN_MEMORY or size <= resources.free_disk(disk.scratch_folder()) / 2


def _digests(files: Iterable[Path]) -> dict[str, str]:
    return {str(file): _digest(file) for file in files}


def _digest(path: Path) -> str:
    """A digest of the contents. Times cannot be trusted: a write through a memory map keeps them.

    It is made of a CRC-32 for every few megabytes, which takes a fraction of the time of parsing.
    """

    def checksum(start: int) -> int:
        with path.open("rb") as file:
            file.seek(start)
            return zlib.crc32(file.read(_CHECKSUM_BYTES))

    with reading(str(path)):
        size = path.stat().st_size
        checksums = parallel_map(checksum, range(0, size, _CHECKSUM_BYTES))
    return hashlib.sha256(json.dumps([size, checksums]).encode()).hexdigest()


def _stamps(files: Iterable[Path]) -> dict[str, list[int]]:
    """The size and the time of change of each file that exists."""
    stamps = {}
    for file in files:
        with contextlib.suppress(OSError):
            status = file.stat()
            stamps[str(file)] = [status.st_size, status.st_mtime_ns]
    return stamps


def _files_of(entry: Path) -> list[Path]:
    return [file for file in entry.iterdir() if file.name != _INDEX]


def _is_current(index: dict[str, Any], digests: dict[str, str]) -> bool:
    """Goes by content for the sources in `digests`, and by size and time for any others."""
    if index.get("version") != _VERSION:
        return False
    stamps = _stamps(map(Path, index["sources"]))
    return all(
        digests[name] == digest if name in digests else stamps.get(name) == stamp
        for name, (digest, stamp) in index["sources"].items()
    )


def _delete_stale_entries(digests: dict[str, str]) -> None:
    """Rows that their owner has changed or deleted must not live on in the cache."""
    for entry in disk.rows_folder().glob("?" * 24):
        # An entry that is being built is locked, and a lock's timeout is an OSError.
        with contextlib.suppress(OSError):
            if not _is_current(read_json(entry / _INDEX), digests):
                with filelock.FileLock(f"{entry}.lock", timeout=0):
                    if not _is_current(read_json(entry / _INDEX), digests):
                        shutil.rmtree(entry, ignore_errors=True)


def _estimated_size(source: Path) -> float:
    """The bytes that a file's rows will take if it is LIBSVM text, judging by its start."""
    # If the file cannot be read, parsing will say why.
    with contextlib.suppress(Exception), source.open("rb") as raw, decompressed(raw) as file:
        text = file.read(_SAMPLE_BYTES)
        share = raw.tell() / source.stat().st_size
        return (8 * text.count(b":") + 16 * text.count(b"\n")) / share
    return 0


def _build(
    entry: Path, blocks: Iterable[Block], sources: Sequence[Path], digests: dict[str, str]
) -> Block:
    stamps, is_finished = _stamps(sources), False
    try:
        with disk.writing(entry.parent):
            entry.mkdir()
            with contextlib.ExitStack() as stack:
                files = [stack.enter_context((entry / name).open("w+b")) for name in Csr._fields]
                id_type, y, groups = disk.write_rows(blocks, *files)
            _save_labels(entry, y)
            if groups is not None:
                np.save(entry / "groups.npy", groups)
            for path in _files_of(entry):
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
            # Rows from a file that changed while it was read belong to neither of its versions.
            if _digests(sources) == digests:
                index = {
                    "version": _VERSION,
                    "sources": {name: [digests[name], stamps.get(name)] for name in digests},
                    "id_type": id_type,
                    "files": _stamps(_files_of(entry)),
                }
                (entry / _INDEX).write_text(json.dumps(index))
                is_finished = True
        return _open(entry, id_type)
    finally:
        if not is_finished:
            shutil.rmtree(entry, ignore_errors=True)


def _save_labels(entry: Path, y: np.ndarray) -> None:
    """NumPy would pickle Python strings, so each is saved as its place in a list of them."""
    if y.dtype == object:
        places: dict[str, int] = {}
        y = np.array([places.setdefault(text, len(places)) for text in y], np.int32)
        (entry / "texts.json").write_text(json.dumps(list(places)))
    np.save(entry / "y.npy", y)


def _open(entry: Path, id_type: str) -> Block:
    X = disk.mapped_rows([entry / name for name in Csr._fields], id_type)
    y = np.asarray(np.load(entry / "y.npy", mmap_mode="r"))
    if (texts := entry / "texts.json").exists():
        y = np.array(json.loads(texts.read_text()), object)[y]
    groups = entry / "groups.npy"
    return Block(X, y, np.load(groups) if groups.exists() else None)

"""Finding a user's files, opening them whole, and naming them in errors."""

import bz2
import contextlib
import functools
import io
import lzma
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import xopen

from rp_jax.core.errors import InputError
from rp_jax.system.terminal import printable

STANDARD_INPUT = "-"

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
"""A file, a folder of part files, or a list of either."""

_COMPRESSED_BYTES = 1 << 16
_BESIDE_AN_ARRAY = (".labels.npy", ".groups.npy")


def part_files(paths: Paths) -> list[str]:
    """The files that `paths` stands for, in order. Empty ones are left out if others remain."""
    files: list[str] = []
    for path in _as_list(paths):
        is_folder = path != STANDARD_INPUT and Path(path).is_dir()
        files += _files_in(Path(path)) if is_folder else [path]
    if not files:
        raise InputError("no file was named")
    return [file for file in files if not _is_empty(Path(file))] or files[:1]


def name_of(paths: Paths) -> str:
    """What messages call these files."""
    first, *others = _as_list(paths)
    name = "<stdin>" if first == STANDARD_INPUT else printable(first)
    return f"{name} and {len(others):,} more" if others else name


def can_reread(path: str) -> bool:
    """Whether `path` is a regular file. A pipe, or standard input, can be read only once."""
    return path != STANDARD_INPUT and Path(path).is_file()


def _as_list(paths: Paths) -> list[str]:
    return [os.fspath(p) for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def _is_empty(file: Path) -> bool:
    return file.is_file() and not file.stat().st_size


def _files_in(folder: Path) -> list[str]:
    """Spark and Hadoop mark what is not data, such as _SUCCESS, with a leading _ or dot."""
    name = name_of(folder)
    with reading(name):
        files = [
            file
            for file in folder.iterdir()
            if not file.name.startswith(("_", ".")) and not file.name.endswith(_BESIDE_AN_ARRAY)
        ]
    if inner := next(filter(Path.is_dir, files), None):
        raise InputError(f"{name} holds the folder {name_of(inner.name)}; name the files to read")
    if not files:
        raise InputError(f"{name}: the folder holds no data files")
    return [str(file) for file in sorted(files, key=_natural_order)]


def _natural_order(file: Path) -> tuple[str, str]:
    """Puts part-2 before part-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name), file.name


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Names the file in the errors that opening and decompressing it raise."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Each decompressor has an error class of its own.
        cause = getattr(error, "strerror", None) or f"damaged or cut short ({error})"
        if re.search("allow_pickle|Python objects", cause):
            cause = (
                "it holds pickled Python objects, which are unsafe to load; save a SciPy matrix "
                "with scipy.sparse.save_npz, and text labels as y.astype(str)"
            )
        raise InputError(f"{printable(name)}: {cause}") from None


@contextlib.contextmanager
def open_decompressed(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Opens a plain, gzip, bzip2, xz or Zstandard file, or standard input for "-".

    Raises:
        InputError: If the file cannot be opened, or on reading any part that is damaged.
    """
    with reading(name_of(path)), contextlib.ExitStack() as stack:
        is_piped = os.fspath(path) == STANDARD_INPUT
        raw = sys.stdin.buffer if is_piped else stack.enter_context(Path(path).open("rb"))
        with decompressed(raw) as file:
            yield file


def decompressed(raw: IO[bytes]) -> contextlib.AbstractContextManager[IO[bytes]]:
    """As `open_decompressed`, for an open file, which stays open."""
    file = xopen.xopen(raw, "rb", threads=0)
    if isinstance(file, bz2.BZ2File):
        return io.BufferedReader(_AllStreams(raw, bz2.BZ2Decompressor))
    if isinstance(file, lzma.LZMAFile):
        new_decompressor = functools.partial(lzma.LZMADecompressor, lzma.FORMAT_XZ)
        return io.BufferedReader(_AllStreams(raw, new_decompressor))
    return contextlib.nullcontext(file) if file is raw else file


class _AllStreams(io.RawIOBase):
    """Decompresses one stream after another, up to the file's last byte.

    Python's own bzip2 and xz readers take a stream that they cannot start, and the zeros that may
    pad an xz stream, for the end of the file. They have no option to do otherwise.
    """

    def __init__(self, raw: Any, new_decompressor: Callable[[], Any]) -> None:
        self._raw, self._new_decompressor = raw, new_decompressor
        self._decompressor = new_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data:
            compressed = b""
            if self._decompressor.eof:
                if not (compressed := self._start_of_next_stream()):
                    return 0
                self._decompressor = self._new_decompressor()
            elif self._decompressor.needs_input and not (compressed := self._more()):
                raise EOFError("the last compressed stream has no end")
            data = self._decompressor.decompress(compressed, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _start_of_next_stream(self) -> bytes:
        start = self._decompressor.unused_data.lstrip(b"\0")
        while not start and (more := self._more()):
            start = more.lstrip(b"\0")
        return start

    def _more(self) -> bytes:
        return self._raw.read1(_COMPRESSED_BYTES)

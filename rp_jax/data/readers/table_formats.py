"""Opening a table's file, whichever of the formats it is in."""

import contextlib
import functools
import io
import itertools
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from rp_jax.core.errors import InputError
from rp_jax.data.features import cells
from rp_jax.data.features.cells import TEXT, Batch, Table
from rp_jax.data.readers.delimited import read_delimited
from rp_jax.data.readers.libsvm import MAX_LINE_BYTES
from rp_jax.data.readers.opening import decompressed, reading

_pipe_copies: dict[Any, IO[bytes]] = {}
"""Temporary files that hold what came through pipes, which training has to read several times."""


def open_table(
    path: str | os.PathLike[str],
    wanted: Sequence[str],
    *,
    keep_empty_rows: bool = False,
    will_reread: bool = False,
) -> Table:
    """A file, or standard input for "-", as a table. Its first bytes tell the format.

    Args:
        path: Taken literally, never as a pattern or an address.
        wanted: Columns by which to recognize a CSV file's header.
        keep_empty_rows: Whether a CSV line of bare separators is a row.
        will_reread: Whether to copy a pipe to a temporary file, for this and later calls.
    """
    name = "<stdin>" if str(path) == "-" else str(path)
    origin: Any = sys.stdin.buffer if str(path) == "-" else Path(path)
    is_pipe = not isinstance(origin, Path) or not origin.is_file()
    if is_pipe and will_reread and origin not in _pipe_copies:
        copy = tempfile.NamedTemporaryFile(prefix="rp_jax_")  # noqa: SIM115
        with reading(name), _opened(origin) as file:
            shutil.copyfileobj(file, copy)
            copy.flush()
        _pipe_copies[origin] = copy
    if origin in _pipe_copies:
        origin, is_pipe = Path(_pipe_copies[origin].name), False

    def batches() -> Iterator[Batch]:
        with reading(name), _opened(origin) as file:
            start = file.peek(4)[:4]
            if start == b"PAR1":
                yield from _read_parquet(file, name)
                return
            if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
                raise InputError(f"{name}: this is a spreadsheet or an archive; save it as CSV")
            lines = _text_lines(file, json.detect_encoding(start), name)
            head = list(_through_first_filled(lines))
            lines = itertools.chain(head, lines)
            if _is_json("".join(head)):
                yield from _read_json(lines, name)
            else:
                yield from read_delimited(lines, name, wanted, keep_empty_rows=keep_empty_rows)

    return Table(name, batches, rereadable=not is_pipe)


@contextlib.contextmanager
def _opened(origin: Path | IO[bytes]) -> Iterator[Any]:
    """Decompressed bytes that can be peeked at."""
    with contextlib.ExitStack() as stack:
        raw = stack.enter_context(origin.open("rb")) if isinstance(origin, Path) else origin
        file: Any = stack.enter_context(decompressed(raw))
        yield file if hasattr(file, "peek") else io.BufferedReader(file)


def _text_lines(file: IO[bytes], encoding: str, name: str) -> Iterator[str]:
    text = io.TextIOWrapper(file, encoding, errors="surrogateescape", newline="")
    try:
        for number, line in enumerate(
            iter(functools.partial(text.readline, MAX_LINE_BYTES), ""), 1
        ):
            if len(line) == MAX_LINE_BYTES:
                cause = f"the line is longer than {MAX_LINE_BYTES >> 20} MiB"
                raise InputError(f"{name}:{number}: {cause}")
            if not line.isascii():
                line.encode()
            yield line
    except UnicodeEncodeError as error:
        near = line[max(0, error.start - 20) : error.end + 20].encode(errors="replace").decode()
        cause = f"the text near {near.strip()!r} is not UTF-8; save the file as UTF-8"
        raise InputError(f"{name}:{number}: {cause}") from None
    finally:
        if not file.closed:
            text.detach()  # or else the wrapper would close standard input


def _through_first_filled(lines: Iterator[str]) -> Iterator[str]:
    for line in lines:
        yield line
        if line.strip():
            return


def _is_json(first_line: str) -> bool:
    start = "".join(first_line.lstrip()[:100].split())
    return start in ("[", "{", "[]") or start.startswith(('{"', "{}", "[{"))


def _read_parquet(file: IO[bytes], name: str) -> Iterator[Batch]:
    import pyarrow.parquet

    with contextlib.ExitStack() as stack:
        if not (isinstance(getattr(file, "raw", None), io.FileIO) and file.seekable()):
            copy = stack.enter_context(tempfile.TemporaryFile())  # Parquet is read from its end.
            shutil.copyfileobj(file, copy)
            file = copy
        parquet = pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
        metadata, first_row = parquet.metadata, 1
        cells.check_width(metadata.num_columns, name)
        size = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
        rows_that_fit = cells.BATCH_CHARACTERS * metadata.num_rows // max(size, 1)
        step = max(1, min(cells.batch_rows(metadata.num_columns), rows_that_fit))
        for rows in parquet.iter_batches(step, use_threads=False):
            yield cells.arrow_batch(name, rows, first_row)
            first_row += len(rows)


def _read_json(lines: Iterator[str], name: str) -> Iterator[Batch]:
    """JSON Lines, or one JSON array of objects. A key that a row lacks is an empty cell."""
    records = _json_records(lines, name)
    while True:
        columns: dict[str, list[bytes]] = {}
        numbers: list[int] = []
        size, has_lines = 0, True
        for number, has_lines, record in records:  # noqa: B007
            for key, value in _flattened(record):
                column = columns.setdefault(key, [])
                del column[len(numbers) :]
                column += [b""] * (len(numbers) - len(column))
                column.append(cells.plain_text(value).encode(errors="replace"))
                size += len(column[-1])
            numbers.append(number)
            if len(numbers) >= cells.batch_rows(len(columns)) or size > cells.BATCH_CHARACTERS:
                break
        if not numbers:
            return
        arrays = [pa.array(x + [b""] * (len(numbers) - len(x)), TEXT) for x in columns.values()]
        yield Batch(name, list(columns), arrays, np.array(numbers), has_lines, omits_empty=True)


def _json_records(lines: Iterator[str], name: str) -> Iterator[tuple[int, bool, dict[str, Any]]]:
    """Each object, after its number and whether that counts lines or an array's items."""
    is_first = True
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        is_array = is_first and line.lstrip().startswith("[")
        is_first = False
        try:
            value = json.loads(line + "".join(lines) if is_array else line.rstrip())
        except (ValueError, RecursionError) as error:
            place = number + getattr(error, "lineno", 1) - 1
            cause = getattr(error, "msg", "too long or too deep")
            raise InputError(
                f"{name}:{place}: expected a JSON object on each line ({cause})"
            ) from None
        for place, record in enumerate(value, 1) if is_array else [(number, value)]:
            if not isinstance(record, dict):
                where = f": row {place}" if is_array else f":{place}"
                raise InputError(
                    f"{name}{where}: expected a JSON object, with a key for each column"
                )
            yield place, not is_array, record


def _flattened(record: dict[str, Any], prefix: str = "") -> Iterable[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key.strip()}.")
        else:
            yield prefix + key.strip(), value

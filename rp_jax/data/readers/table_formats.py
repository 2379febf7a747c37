"""Opening a table's file, whichever of the formats it is in."""

import contextlib
import functools
import io
import itertools
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from rp_jax.core.errors import InputError
from rp_jax.data.features import batches, cells
from rp_jax.data.features.batches import Batch, Table
from rp_jax.data.features.cells import TEXT
from rp_jax.data.readers.delimited import read_delimited
from rp_jax.data.readers.opening import STANDARD_INPUT, open_decompressed

_MAX_LINE_LENGTH = 1 << 27


def open_table(path: str, name: str, wanted: Sequence[str], *, is_labelled: bool = True) -> Table:
    """A file, or standard input for "-", as a table. Its first bytes tell the format.

    Args:
        path: Taken literally, never as a pattern or an address.
        name: What messages call it.
        wanted: Columns by which to recognize a CSV file's header.
        is_labelled: As for `read_delimited`.
    """

    def read_batches() -> Iterator[Batch]:
        with open_decompressed(path) as file:
            start = file.peek(4)[:4]  # type: ignore[attr-defined]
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
                yield from read_delimited(lines, name, wanted, is_labelled=is_labelled)

    return Table(name, read_batches, rereadable=path != STANDARD_INPUT and Path(path).is_file())


def _text_lines(file: IO[bytes], encoding: str, name: str) -> Iterator[str]:
    text = io.TextIOWrapper(file, encoding, errors="surrogateescape", newline="")
    try:
        for number, line in enumerate(
            iter(functools.partial(text.readline, _MAX_LINE_LENGTH), ""), 1
        ):
            if len(line) == _MAX_LINE_LENGTH:
                cause = f"the line is longer than {_MAX_LINE_LENGTH >> 20} MiB"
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
        batches.check_width(metadata.num_columns, name)
        size = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
        rows_that_fit = batches.BATCH_CHARACTERS * metadata.num_rows // max(size, 1)
        step = max(1, min(batches.batch_rows(metadata.num_columns), rows_that_fit))
        for rows in parquet.iter_batches(step, use_threads=False):
            yield batches.arrow_batch(name, rows, first_row)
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
            if len(numbers) >= batches.batch_rows(len(columns)) or size > batches.BATCH_CHARACTERS:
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

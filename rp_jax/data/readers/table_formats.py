"""Opening a table's file, whichever of the formats it is in."""

import contextlib
import functools
import io
import itertools
import json
import os
import re
import select
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa

from rp_jax.core.errors import InputError
from rp_jax.data.features import batches, cells
from rp_jax.data.features.batches import Batch, Table
from rp_jax.data.features.cells import TEXT
from rp_jax.data.readers.delimited import Rows, read_delimited
from rp_jax.data.readers.opening import can_reread, open_decompressed

_MAX_LINE_LENGTH = 1 << 27
_JSON_SUFFIX = re.compile(r"\.(jsonl|ndjson|json)(\.(gz|bz2|xz|zst))?$")
_JSON_START = re.compile(r'(\[\s*)?\{\s*("|\}|$)|\[\s*\]?$')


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
            first, lines = _first_filled(lines)
            if _JSON_START.match(first) or _JSON_SUFFIX.search(name):
                names: list[str] = []
                is_array = first.startswith("[")
                rows = _json_rows(lines, names, name, is_array=is_array)
                new_batch = functools.partial(Batch, has_lines=not is_array, omits_empty=True)
            elif first:
                names, separator, rows = read_delimited(
                    lines, name, wanted, is_labelled=is_labelled
                )
                new_batch = functools.partial(Batch, has_lines=True, separator=separator)
            else:
                return
            for arrays, numbers in _in_batches(rows, file):
                yield new_batch(name, names.copy(), arrays, numbers)

    return Table(name, read_batches, rereadable=can_reread(path))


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


def _first_filled(lines: Iterator[str]) -> tuple[str, Iterator[str]]:
    """The first line that is not blank, and all the lines again."""
    head = []
    for line in lines:
        head.append(line)
        if line.strip():
            break
    return "".join(head).strip(), itertools.chain(head, lines)


def _in_batches(rows: Rows, file: IO[bytes]) -> Iterator[tuple[list[pa.Array], np.ndarray]]:
    """Each batch's columns and line numbers. A batch also ends when a pipe's writer pauses."""
    is_pipe = os.name == "posix" and _is_uncompressed(file) and not file.seekable()
    while True:
        # One flat list, because keeping a list for each row doubles the time in garbage collection.
        numbers, widths, flat, characters = [], [], [], 0
        for number, row in itertools.islice(rows, batches.BATCH_ROWS):
            numbers.append(number)
            widths.append(len(row))
            flat += row
            characters += len("".join(row))
            is_full = len(numbers) * len(row) >= batches.BATCH_CELLS
            if is_full or characters > batches.BATCH_CHARACTERS:
                break
            if is_pipe and not select.select([file], [], [], 0)[0]:
                break
        if not numbers:
            return
        # Rows of JSON get wider as keys turn up. What the earlier ones lack is null.
        all_cells, width = pa.array(flat, TEXT), np.array(widths)
        starts = np.cumsum(width) - width
        positions = (pa.array(starts + at, mask=width <= at) for at in range(width.max()))
        yield [all_cells.take(column) for column in positions], np.array(numbers)


def _is_uncompressed(file: IO[bytes]) -> bool:
    return isinstance(getattr(file, "raw", None), io.FileIO)


def _read_parquet(file: IO[bytes], name: str) -> Iterator[Batch]:
    import pyarrow.parquet

    with contextlib.ExitStack() as stack:
        if not (_is_uncompressed(file) and file.seekable()):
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


def _json_rows(lines: Iterator[str], names: list[str], source: str, *, is_array: bool) -> Rows:
    """JSON Lines, or one array of objects. Appends to `names` each column that first turns up."""
    positions: dict[str, int] = {}  # of every spelling of a key
    first_spellings: dict[str, str] = {}
    records: Iterator[tuple[int, Any]]
    if is_array:
        records = enumerate(_parse_json("".join(lines), 1, source), 1)
    else:
        filled = ((number, line.rstrip()) for number, line in enumerate(lines, 1) if line.strip())
        records = ((number, _parse_json(line, number, source)) for number, line in filled)
    for number, record in records:
        place = f"{source}: row {number}" if is_array else f"{source}:{number}"
        if not isinstance(record, dict):
            raise InputError(f"{place}: expected a JSON object, with a key for each column")
        values = dict(_flattened(record))
        for key in (key for key in values if key not in positions):
            first = first_spellings.setdefault(batches.name_key(key), key)
            if first in values:  # The key is new, or this row shows that two spellings differ.
                positions[key] = len(names)
                names.append(key)
            else:
                positions[key] = positions[first]
        row = {positions[key]: cells.plain_text(value) for key, value in values.items()}
        if len(row) < len(values):
            raise InputError(f"{place}: two keys differ only in letter case or spacing; rename one")
        yield number, [row.get(position, "") for position in range(len(names))]


def _parse_json(text: str, first_line: int, source: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        cause = getattr(error, "msg", "too long or too deep")
        raise InputError(
            f"{source}:{line}: expected a JSON object on each line ({cause})"
        ) from None


def _flattened(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key.strip()}.")
        else:
            yield prefix + key.strip(), value

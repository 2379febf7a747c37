"""CSV and its relatives: a line of column names, then cells between commas, semicolons or tabs.

Python's `csv` module splits the cells. It is strict about quotes and counts lines, where the faster
readers take a damaged line for a header or join rows at a stray quote without a word.
"""

import collections
import csv
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from rp_jax.core.errors import InputError
from rp_jax.data.features import cells
from rp_jax.data.features.cells import TEXT, Batch, name_key
from rp_jax.data.features.schema import MAX_CELL_BYTES

_SEPARATORS = ",;\t|"
_LINES_ABOVE_HEADER = 30

Record = tuple[int, list[str]]
"""The line that a row starts on, and its cells."""


def read_delimited(
    lines: Iterator[str], source: str, wanted: Sequence[str], *, keep_empty_rows: bool
) -> Iterator[Batch]:
    """Yields the rows below the header, which is the line that names the most wanted columns.

    Args:
        lines: The file's lines, with their ends.
        source: The file's name, for messages.
        wanted: Names by which to tell the header from a title above it.
        keep_empty_rows: Whether a line of bare separators is a row.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_BYTES))
    head = list(itertools.islice(lines, _LINES_ABOVE_HEADER))
    if not any(line.strip() for line in head):
        return
    skipped, separator, width = _find_header(head, wanted, source)
    lines = itertools.chain(head[skipped:], lines)
    if separator == "\t" or width == 1:
        records = _loosely_quoted_records(lines, skipped, width)
    else:
        records = _quoted_records(lines, skipped, separator, source)
    _, header = next(records)
    cells.check_width(len(header), source)
    names = [name.strip() for name in header]
    while len(names) > 1 and not names[-1]:
        names.pop()
    records = _table_rows(records, header, len(names), source, keep_empty_rows)
    for numbers, flat in _in_batches(records, cells.batch_rows(len(names))):
        starts = np.arange(0, len(flat), len(names))
        arrays = [flat.take(starts + column) for column in range(len(names))]
        yield Batch(source, names, arrays, numbers, has_lines=True, separator=separator)


def _split(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:  # The cell is too long, which is reported when its row is read.
        return []


def _find_header(head: list[str], wanted: Sequence[str], source: str) -> tuple[int, str, int]:
    """The number of lines above the header, the separator, and the number of cells."""
    keys = {name_key(name) for name in wanted}
    best, best_score = (0, ",", 1), (0, 0)
    for number, line in enumerate(head):
        for separator in _SEPARATORS:
            row = _split(line, separator)
            filled = [cell for cell in row[: cells.MAX_COLUMNS + 1] if cell.strip()]
            named = len(keys.intersection(name_key(cell[:1000]) for cell in filled))
            # A later line wins only by naming more columns, or if no line names any.
            is_rival = number == best[0] or named > best_score[0] or best_score < (0, 2)
            if is_rival and (named, len(filled)) > best_score:
                best, best_score = (number, separator, len(row)), (named, len(filled))
        if keys and best_score[0] == len(keys):
            break
    number, separator, _ = best
    above = head[number - 1] if number else ""
    if sum(bool(cell.strip()) for cell in _split(above, separator)) >= best_score[1] > 0 and not (
        above.startswith(("#", "sep="))
    ):
        raise InputError(
            f"{source}:{number + 1}: the column names come after what looks like a row; "
            "move them to the first line"
        )
    return best


def _quoted_records(
    lines: Iterator[str], skipped: int, separator: str, source: str
) -> Iterator[Record]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    start = skipped + 1
    try:
        for row in reader:
            yield start, row
            start = skipped + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            cause = f"a cell is longer than {MAX_CELL_BYTES >> 20} MiB, or a quote is never closed"
        else:
            cause = 'a quoted cell does not end properly; write a quote inside it as ""'
        raise InputError(f"{source}:{start}: {cause}") from None


def _loosely_quoted_records(lines: Iterator[str], skipped: int, width: int) -> Iterator[Record]:
    """Rows of tab-separated text, or of one column, where a quote may be an ordinary character.

    Spreadsheets quote such files as they do CSV, and most other programs do not quote them at all.
    A row counts as quoted if it is well formed that way, and its lines are not rows by themselves.
    """
    put_back: collections.deque[str] = collections.deque()
    taken: list[str] = []

    def take() -> str:
        taken.append(put_back.popleft() if put_back else next(lines))
        return taken[-1]

    number = skipped + 1
    for line in iter(take, None):
        row = line.rstrip("\r\n").split("\t") if width > 1 else [line.rstrip("\r\n")]
        used = 1
        if '"' in line:
            try:
                following = itertools.chain([line], iter(take, None))
                quoted = next(csv.reader(following, delimiter="\t", strict=True))
            except csv.Error:
                quoted = []
            are_rows = width > 1 and all(x.count("\t") == width - 1 for x in taken if x.strip())
            is_header = number == skipped + 1
            if quoted and (is_header or len(quoted) == width) and not (len(taken) > 1 and are_rows):
                row, used = quoted, len(taken)
        put_back.extendleft(reversed(taken[used:]))
        taken.clear()
        yield number, row
        number += used


def _table_rows(
    records: Iterable[Record], header: list[str], width: int, source: str, keep_empty_rows: bool
) -> Iterator[Record]:
    """The records that are rows, each with `width` cells."""
    for number, row in records:
        if width > 1 and (not row or not row[0].strip()) and not "".join(row).strip():
            if len(row) < width or not keep_empty_rows:
                continue
        elif width > 1 and row[-1] == header[-1] and [row[0].lstrip("\ufeff"), *row[1:]] == header:
            continue  # Files that were joined end to end repeat their header.
        if len(row) != width:
            if len(row) < width or "".join(row[width:]).strip():
                advice = "; quote cells that contain the separator" if len(row) > width else ""
                cause = f"the row has {len(row):,} cells but the header has {width:,}{advice}"
                raise InputError(f"{source}:{number}: {cause}")
            row = row[:width]
        yield number, row


def _in_batches(records: Iterator[Record], most_rows: int) -> Iterator[tuple[np.ndarray, pa.Array]]:
    """Each batch's line numbers, and its cells row after row."""
    while True:
        numbers, flat, characters = [], [], 0
        for number, row in itertools.islice(records, most_rows):
            numbers.append(number)
            flat += row
            characters += len("".join(row))
            if characters > cells.BATCH_CHARACTERS:
                break
        if not numbers:
            return
        yield np.array(numbers), pa.array(flat, TEXT)

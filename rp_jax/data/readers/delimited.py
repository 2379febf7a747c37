"""CSV and its relatives: a line of column names, then cells between commas, semicolons or tabs.

Python's `csv` module splits the cells. It is strict about quotes and counts lines, where the faster
readers take a damaged line for a header or join rows at a stray quote without a word.
"""

import collections
import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from rp_jax.core.errors import InputError
from rp_jax.data.features import batches
from rp_jax.data.features.batches import Batch, name_key
from rp_jax.data.features.cells import TEXT
from rp_jax.data.features.schema import MAX_CELL_BYTES, MAX_COLUMNS

_SEPARATORS = ",;\t|"
_LINES_ABOVE_HEADER = 30
_NEEDS_QUOTES = re.compile('["\t\n]')
_TOTALS = {"total", "totals", "total:", "grand total"}

Record = tuple[int, list[str]]
"""The line that a row starts on, and its cells."""


def read_delimited(
    lines: Iterator[str], source: str, wanted: Sequence[str], *, is_labelled: bool
) -> Iterator[Batch]:
    """Yields the rows below the header, which is the line that names the most wanted columns.

    Args:
        lines: The file's lines, with their ends.
        source: The file's name, for messages.
        wanted: Names by which to tell the header from a title above it.
        is_labelled: Whether the rows are examples. If so, a line of bare separators is none, and
            a row of totals is refused. If not, both are rows to predict.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_BYTES))
    head = list(itertools.islice(lines, _LINES_ABOVE_HEADER))
    if not any(line.strip() for line in head):
        return
    skipped, separator, width = _find_header(head, wanted, source)
    lines = itertools.chain(head[skipped:], lines)
    if separator == "\t" or width == 1:
        records = _loosely_quoted_records(lines, skipped, width, source)
    else:
        records = _quoted_records(lines, skipped, separator, source)
    _, header = next(records)
    batches.check_width(len(header), source)
    names = batches.column_names(header)
    while len(names) > 1 and not header[len(names) - 1].strip():
        names.pop()
    records = _table_rows(records, header, len(names), source, is_labelled)
    if is_labelled and len(names) > 1:
        records = _refusing_totals(records, source)
    for numbers, flat in _in_batches(records, batches.batch_rows(len(names))):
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
            filled = [cell for cell in row[: MAX_COLUMNS + 1] if cell.strip()]
            named = len(keys.intersection(name_key(cell[:1000]) for cell in filled))
            # A later line wins only by naming more columns, or if no line names any.
            is_rival = number == best[0] or named > best_score[0] or best_score < (0, 2)
            if is_rival and (named, len(filled)) > best_score:
                best, best_score = (number, separator, len(row)), (named, len(filled))
        if keys and best_score[0] == len(keys):
            break
    number, separator, _ = best
    above = head[number - 1] if number else ""
    filled_above = sum(bool(cell.strip()) for cell in _split(above, separator))
    if filled_above >= best_score[1] > 0 and not above.startswith(("#", "sep=")):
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


def _loosely_quoted_records(
    lines: Iterator[str], skipped: int, width: int, source: str
) -> Iterator[Record]:
    """Rows of tab-separated text, or of one column, where a quote may be an ordinary character.

    Spreadsheets quote such files as they do CSV, and most other programs do not quote them at all.
    A row counts as quoted if it is well formed that way. Where its lines could also be rows by
    themselves, the rows before it must show which kind of file this is.
    """
    put_back: collections.deque[str] = collections.deque()
    taken: list[str] = []

    def take() -> str:
        taken.append(put_back.popleft() if put_back else next(lines))
        return taken[-1]

    number, has_escapes, has_bare_quotes = skipped + 1, False, False
    for line in iter(take, None):
        row = line.rstrip("\r\n").split("\t") if width > 1 else [line.rstrip("\r\n")]
        used = 1
        if '"' in line:
            quoted = _quoted_row(itertools.chain([line], iter(take, None)))
            is_quoted = len(quoted) == width and quoted != row
            has_bare_quotes |= not is_quoted
            are_rows = all(x.count("\t") == width - 1 for x in taken if x.strip())
            if is_quoted and are_rows and len(taken) > 1 and width > 1:
                if has_escapes == has_bare_quotes:
                    last = number + len(taken) - 1
                    raise InputError(
                        f"{source}:{number}: a quote here and one on line {last} "
                        "may or may not enclose one cell; save the file as CSV, or remove them"
                    )
                is_quoted = has_escapes
            if is_quoted:
                row, used = quoted, len(taken)
                has_escapes |= bool(_NEEDS_QUOTES.search("".join(quoted)))
        put_back.extendleft(reversed(taken[used:]))
        taken.clear()
        yield number, row
        number += used


def _quoted_row(lines: Iterator[str]) -> list[str]:
    """The first tab-separated row, or no cells if its quotes are not well formed."""
    try:
        return next(csv.reader(lines, delimiter="\t", strict=True))
    except csv.Error:
        return []


def _table_rows(
    records: Iterable[Record], header: list[str], width: int, source: str, is_labelled: bool
) -> Iterator[Record]:
    """The records that are rows, each with `width` cells."""
    for number, row in records:
        is_blank = not row or not (row[0].strip() or "".join(row).strip())
        if width > 1 and is_blank:
            if len(row) < width or is_labelled:
                continue
        elif width > 1 and row[-1] == header[-1] and [row[0].lstrip("\ufeff"), *row[1:]] == header:
            continue  # Files that were joined end to end repeat their header.
        if len(row) != width:
            if len(row) < width or "".join(row[width:]).strip():
                advice = "; quote cells that contain the separator" if len(row) > width else ""
                cause = f"the header has {width:,} cells but this row has {len(row):,}{advice}"
                raise InputError(f"{source}:{number}: {cause}")
            row = row[:width]
        yield number, row


def _refusing_totals(records: Iterable[Record], source: str) -> Iterator[Record]:
    """The same records. A spreadsheet's last row of sums would be learned as an extreme case."""
    first_total = number = 0
    for number, row in records:
        if not first_total and len(row[0]) < 20 and row[0].lower() in _TOTALS:
            first_total = number
        yield number, row
    if first_total and first_total == number and not any(map(str.isalpha, "".join(row[1:]))):
        raise InputError(f"{source}:{number}: the last row holds totals; remove it")


def _in_batches(records: Iterator[Record], most_rows: int) -> Iterator[tuple[np.ndarray, pa.Array]]:
    """Each batch's line numbers, and its cells row after row."""
    while True:
        numbers, flat, characters = [], [], 0
        for number, row in itertools.islice(records, most_rows):
            numbers.append(number)
            flat += row
            characters += len("".join(row))
            if characters > batches.BATCH_CHARACTERS:
                break
        if not numbers:
            return
        yield np.array(numbers), pa.array(flat, TEXT)

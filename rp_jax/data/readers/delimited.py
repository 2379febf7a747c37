"""CSV and its relatives: a line of column names, then cells between commas, semicolons or tabs.

Python's `csv` module splits the cells, because it refuses a stray quote and counts lines. Arrow's
reader joins rows at an unclosed quote, and DuckDB's drops the rows above a ragged one. No dialect
is guessed from the rows: the header and its separator are known by the names that are wanted.
"""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rp_jax.core.errors import InputError
from rp_jax.data.features.batches import check_width, column_names, name_key
from rp_jax.data.features.schema import MAX_CELL_BYTES, MAX_COLUMNS

_SEPARATORS = ",;\t|"
_LINES_TO_HEADER = 30
_TOTALS = {"total", "totals", "total:", "grand total"}

Rows = Iterator[tuple[int, list[str]]]
"""The line that each row starts on, and its cells."""


class _Header(NamedTuple):
    """A line that may be the header, split at one separator."""

    wanted_names: int
    filled_cells: int  # none in a comment
    line: int
    separator: str
    cells: list[str]


def read_delimited(
    lines: Iterator[str], source: str, wanted: Sequence[str], *, is_labelled: bool
) -> tuple[list[str], str, Rows]:
    """The columns' names, the separator, and the rows below the header.

    Args:
        lines: The file's lines, with their ends. At least one is not blank.
        source: The file's name, for messages.
        wanted: Names by which to tell the header from a title above it.
        is_labelled: Whether the rows are examples. If so, a line of bare separators is none, and
            a row of totals is refused. If not, both are rows to predict.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_BYTES))
    lines, ahead = itertools.tee(lines)
    found = _find_header(ahead, wanted, source)
    lines = itertools.islice(lines, found.line - 1, None)
    if found.separator == "\t" or len(found.cells) == 1:
        rows = _loosely_quoted_rows(lines, found.line, len(found.cells), source)
    else:
        rows = _quoted_rows(lines, found.line, found.separator, source)
    _, header = next(rows)
    check_width(len(header), source)
    names = column_names(header)
    while len(names) > 1 and not header[len(names) - 1].strip():
        names.pop()
    if len(header) > 1:  # In a file of one column every line is a row, even a blank one.
        rows = _checked_rows(rows, header, len(names), source, is_labelled)
    return names, found.separator, rows


def _find_header(lines: Iterator[str], wanted: Sequence[str], source: str) -> _Header:
    """The first line that has the most wanted names. No line is read after one that has all."""
    keys = {name_key(name) for name in wanted}
    candidates: dict[tuple[int, str], _Header] = {}
    for number, line in enumerate(itertools.islice(lines, _LINES_TO_HEADER), 1):
        for separator in _SEPARATORS:
            cells, _ = _peek_row(line, lines, delimiter=separator, skipinitialspace=True)
            filled = [cell[:1000] for cell in cells[: MAX_COLUMNS + 1] if cell.strip()]
            names = len(keys.intersection(map(name_key, filled)))
            is_comment = line.startswith(("#", "sep="))
            width = 0 if is_comment and not names else len(filled)
            candidates[number, separator] = _Header(names, width, number, separator, cells or [""])
        if any(candidate.wanted_names == len(keys) for candidate in candidates.values()):
            break
    # If no line has a wanted name, the error is to list the first line of several cells.
    first = max(candidates.values(), key=lambda one: (one.wanted_names, min(one.filled_cells, 2)))
    best = max(
        (candidates[first.line, separator] for separator in _SEPARATORS),
        key=lambda one: (one.wanted_names, one.filled_cells),
    )
    above = candidates.get((best.line - 1, best.separator))
    if above and above.filled_cells >= best.filled_cells > 0:
        cause = "the column names come after what looks like a row; move them to the first line"
        raise InputError(f"{source}:{best.line}: {cause}")
    return best


def _peek_row(line: str, later: Iterator[str], **dialect: object) -> tuple[list[str], int]:
    """The cells of the row that starts at `line`, none if it is malformed, and its line count.

    `later` must come from `itertools.tee`, so that reading a copy of it leaves it where it is.
    """
    copy = itertools.tee(later)[1]
    reader = csv.reader(itertools.chain([line], copy), **dialect)  # type: ignore[arg-type]
    try:
        return next(reader), reader.line_num
    except csv.Error:
        return [], 1


def _quoted_rows(lines: Iterator[str], first_line: int, separator: str, source: str) -> Rows:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    number = first_line
    try:
        for row in reader:
            yield number, row
            number = first_line + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            cause = f"a cell is longer than {MAX_CELL_BYTES >> 20} MiB, or a quote is never closed"
        else:
            cause = 'a quoted cell does not end properly; write a quote inside it as ""'
        raise InputError(f"{source}:{number}: {cause}") from None


def _loosely_quoted_rows(lines: Iterator[str], number: int, width: int, source: str) -> Rows:
    """Rows of tab-separated text, or of one column, where a quote may be an ordinary character.

    Spreadsheets quote such files as they do CSV, and most other programs do not quote them at all.
    A row counts as quoted if it is well formed that way. Where its lines could also be rows by
    themselves, the rows before it must show which kind of file this is.
    """
    lines = itertools.tee(lines)[0]
    has_escapes = has_bare_quotes = False
    for line in lines:
        row, length = line.rstrip("\r\n").split("\t", -1 if width > 1 else 0), 1
        if '"' in line:
            quoted, spanned = _peek_row(line, lines, delimiter="\t", strict=True)
            is_quoted = len(quoted) == width and quoted != row
            has_bare_quotes |= not is_quoted
            span = [line, *itertools.islice(itertools.tee(lines)[1], spanned - 1)]
            are_rows = all(one.count("\t") == width - 1 for one in span if one.strip())
            if is_quoted and are_rows and spanned > 1 and width > 1:
                if has_escapes == has_bare_quotes:
                    raise InputError(
                        f"{source}:{number}: a quote here and one on line {number + spanned - 1} "
                        "may or may not enclose one cell; save the file as CSV, or remove them"
                    )
                is_quoted = has_escapes
            if is_quoted:
                row, length = quoted, spanned
                has_escapes |= bool(re.search('["\t\n]', "".join(quoted)))
        for _ in range(length - 1):
            next(lines)
        yield number, row
        number += length


def _checked_rows(
    rows: Rows, header: list[str], width: int, source: str, is_labelled: bool
) -> Rows:
    """The rows that hold data, each with `width` cells."""
    first_total, last_line, last_row = 0, 0, header
    for number, row in rows:
        if not "".join(row).strip():
            if is_labelled or len(row) < width:
                continue
        elif row[-1] == header[-1] and [row[0].lstrip("\ufeff"), *row[1:]] == header:
            continue  # Files that were joined end to end repeat their header.
        if len(row) < width or (len(row) > width and "".join(row[width:]).strip()):
            advice = "; quote cells that contain the separator" if len(row) > width else ""
            cause = f"the header has {width:,} cells but this row has {len(row):,}{advice}"
            raise InputError(f"{source}:{number}: {cause}")
        if not first_total and row[0][:20].lower() in _TOTALS:
            first_total = number
        last_line, last_row = number, row[:width]
        yield number, last_row
    # A spreadsheet's last row of sums would be learned as an extreme case.
    ends_in_sums = first_total == last_line > 0 and not re.search(r"[^\W\d]", "".join(last_row[1:]))
    if is_labelled and ends_in_sums:
        raise InputError(f"{source}:{last_line}: the last row holds totals; remove it")

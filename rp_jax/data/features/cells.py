"""A table's cells as text, which is what every format has in common.

Typed values are written out as a CSV file would hold them. All later steps see only that text, so
the same data gives the same features wherever it comes from.
"""

import dataclasses
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rp_jax.core.errors import InputError
from rp_jax.data.features.schema import MAX_CELL_BYTES, MAX_COLUMNS, listed

BATCH_ROWS = 1 << 15
BATCH_CELLS = 1 << 21
BATCH_CHARACTERS = 1 << 24

TEXT = pa.large_string()

_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u2060\ufe0e\ufe0f\ufeff]")


@dataclasses.dataclass
class Batch:
    """Consecutive rows of a table.

    Attributes:
        source: The table's name, for messages.
        names: The columns' names, without surrounding spaces.
        arrays: An Arrow array for each name.
        numbers: `[n]`, each row's line in a text file, or else its row number.
        has_lines: Whether `numbers` are lines.
        separator: What separates the cells, if the table is CSV or the like.
        omits_empty: Whether a column without values may be absent, as in JSON.
    """

    source: str
    names: list[str]
    arrays: Sequence[pa.Array]
    numbers: np.ndarray
    has_lines: bool = False
    separator: str = ""
    omits_empty: bool = False

    def __post_init__(self) -> None:
        check_width(len(self.names), self.source)
        self.index = ColumnIndex(self.names, self.source)

    @property
    def n(self) -> int:
        return len(self.numbers)

    def error(self, row: int, name: str, cause: str) -> InputError:
        """An error that says where a cell is."""
        place = f":{self.numbers[row]}" if self.has_lines else f": row {self.numbers[row]}"
        return InputError(f"{self.source}{place}: column {name!r}: {cause}")

    def verbatim(self, name: str) -> pa.Array:
        """A column's cells as text. Nulls are empty, and so is a column that is absent."""
        position = self.index.find(name)
        if position is None:
            return pa.repeat(pa.scalar("", TEXT), self.n)
        try:
            cells = as_text(self.arrays[position])
        except (pa.ArrowException, TypeError):
            raise InputError(
                f"{self.source}: column {name!r} holds {self.arrays[position].type}, which is not "
                "text, a number or a date; convert it, or give it the kind 'ignore'"
            ) from None
        too_long = np.diff(buffers(cells)[0]) > MAX_CELL_BYTES
        if too_long.any():
            cause = f"the cell is longer than {MAX_CELL_BYTES >> 20} MiB"
            raise self.error(int(too_long.argmax()), name, cause)
        return cells

    def text(self, name: str) -> pa.Array:
        """A column's cells without surrounding spaces."""
        return pc.utf8_trim_whitespace(self.verbatim(name))


class Table(NamedTuple):
    """One file or data frame. `batches` starts anew on each call, unless it reads a pipe."""

    name: str
    batches: Callable[[], Iterator[Batch]]
    rereadable: bool = True


class ColumnIndex:
    """Finds columns by their exact name, or else whatever the letter case and spacing."""

    def __init__(self, names: Sequence[str], source: str) -> None:
        self.names, self.source = list(names), source
        self._exact: dict[str, list[int]] = {}
        self._loose: dict[str, list[int]] = {}
        for position, name in enumerate(names):
            self._exact.setdefault(name, []).append(position)
            self._loose.setdefault(name_key(name), []).append(position)

    def find(self, name: str) -> int | None:
        found = self._exact.get(name.strip()) or self._loose.get(name_key(name), [])
        if len(found) > 1:
            raise InputError(f"{self.source}: {len(found)} columns are called {name!r}")
        return found[0] if found else None

    def require(self, names: Sequence[str]) -> list[str]:
        """The table's own spelling of each name. Names that are missing are refused."""
        found = {name: self.find(name) for name in names}
        spelled = {name: self.names[at] for name, at in found.items() if at is not None}
        # Where both "x" and "X" are wanted, one column must not stand in for the other.
        missing = [
            name
            for name in found
            if name not in spelled or (spelled[name] != name and spelled[name] in found)
        ]
        if missing:
            raise InputError(
                f"{self.source}: no column {listed([repr(name) for name in missing])}; "
                f"the columns are {listed(self.names, 40)}"
            )
        return [spelled[name] for name in names]


def name_key(name: str) -> str:
    """What two spellings of a column's name share. NumPy starts a header with "#"."""
    return re.sub(r"^#\s|[\s_]", "", fold(name)) or name


def check_width(columns: int, source: str) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(
            f"{source}: {columns:,} columns are more than the limit of {MAX_COLUMNS:,}; "
            "give a matrix this wide as an array or as LIBSVM text"
        )


def batch_rows(columns: int) -> int:
    """How many rows of this width go into a batch."""
    return min(BATCH_ROWS, BATCH_CELLS // max(columns, 1))


def arrow_batch(source: str, rows: pa.RecordBatch | pa.Table, first_row: int) -> Batch:
    """A batch of typed columns. The fields of a struct become columns such as "user.age"."""
    table = pa.table(rows)
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    names = [name.strip() for name in table.column_names]
    arrays = [column.combine_chunks() for column in table.columns]
    return Batch(source, names, arrays, first_row + np.arange(len(table)))


def as_text(array: pa.Array) -> pa.Array:
    """Values of any plain type as text. A list's items are joined by "|"."""
    if pa.types.is_dictionary(array.type):
        return as_text(array.dictionary_decode())
    if pa.types.is_floating(array.type):
        values = array.to_numpy(zero_copy_only=False).astype(np.float64)
        return pc.if_else(np.isnan(values), "", with_plain_integers(array.cast(TEXT), values))
    if pa.types.is_duration(array.type):
        return as_text(pa.array(array.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s")))
    if hasattr(array.type, "value_type"):
        if pa.types.is_floating(array.type.value_type):
            raise TypeError("a vector's numbers mean nothing as words")
        lists = array.cast(pa.large_list(array.type.value_type))
        items = pa.LargeListArray.from_arrays(lists.offsets, as_text(lists.values))
        return pc.if_else(lists.is_null(), "", pc.binary_join(items, pa.scalar("|", TEXT)))
    if isinstance(array.type, pa.UuidType):
        return pa.array([str(item or "") for item in array.to_pylist()], TEXT)
    return array.cast(TEXT).fill_null("")


def with_plain_integers(cells: pa.Array, values: np.ndarray) -> pa.Array:
    """`cells`, with those whose value is a whole number spelled like "3", not "3.0" or "3e0"."""
    is_exact = (np.abs(values) < 2**53) & (values == np.floor(values))
    integers = pa.array(np.where(is_exact, values, 0).astype(np.int64))
    return pc.if_else(is_exact, integers.cast(TEXT), cells)


def buffers(cells: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Views of Arrow's int64 `[n + 1]` offsets and of the UTF-8 bytes that they point into."""
    _, offsets, data = cells.buffers()
    start = cells.offset
    offsets = np.frombuffer(offsets or bytes(8), np.int64)[start : start + len(cells) + 1]
    data = np.frombuffer(data or b"", np.uint8)
    offsets.flags.writeable = data.flags.writeable = False  # so that kernels compile only once
    return offsets, data


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    """`[n]`, true where a cell contains the regular expression."""
    return pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False)


def normalize(text: str) -> str:
    """One spelling for text that looks the same, such as full-width and ordinary letters."""
    return unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).replace("’", "'")


def fold(text: str) -> str:
    return normalize(text).casefold()


def map_non_ascii(cells: pa.Array, function: Callable[[str], str]) -> pa.Array:
    """Applies `function` to the cells that are not plain ASCII, which are often few."""
    is_other = pc.invert(pc.string_is_ascii(cells))
    if not is_other.true_count:
        return cells
    changed = [function(cell) for cell in cells.filter(is_other).to_pylist()]
    return pc.replace_with_mask(cells, is_other, pa.array(changed, TEXT))


def category_keys(cells: pa.Array, *, case_sensitive: bool) -> pa.Array:
    """The text that identifies each cell's category."""
    if case_sensitive:
        cells = map_non_ascii(cells, normalize)
    else:
        cells = pc.ascii_lower(map_non_ascii(cells, fold))
    # A data frame turns 3 into 3.0 as soon as the column has a gap.
    if pc.ends_with(cells, "0").true_count and pc.match_substring(cells, ".0").true_count:
        cells = pc.replace_substring_regex(cells, r"^(-?\d+)\.0+$", r"\1")
    return cells


def plain_text(value: Any) -> str:
    """A Python value as `as_text` writes it."""
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple | np.ndarray):
        return "|".join(map(plain_text, value))
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if str(value) in ("None", "nan", "NaT", "<NA>") else str(value)

"""Tables as batches of rows, and finding their columns by name."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rp_jax.core.errors import InputError
from rp_jax.data.features.cells import TEXT, as_text, buffers, fold
from rp_jax.data.features.schema import MAX_CELL_BYTES, MAX_COLUMNS, listed

BATCH_ROWS = 1 << 15
BATCH_CELLS = 1 << 21
BATCH_CHARACTERS = 1 << 24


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
        except pa.ArrowException:
            raise InputError(
                f"{self.source}: column {name!r} holds {self.arrays[position].type}, which is not "
                "text, a number or a date; convert it, or leave it out with --ignore"
            ) from None
        too_long = np.diff(buffers(cells)[0]) > MAX_CELL_BYTES
        if too_long.any():
            cause = f"the cell is longer than {MAX_CELL_BYTES >> 20} MiB"
            raise self.error(int(too_long.argmax()), name, cause)
        return cells

    def text(self, name: str) -> pa.Array:
        """A column's cells without surrounding spaces, or the NULs that pad fixed widths."""
        return pc.utf8_trim_whitespace(pc.ascii_rtrim(self.verbatim(name), "\0"))

    def floats(self, name: str) -> pa.Array | None:
        """A column that is float64 already, which is far quicker to take as it is than as text."""
        position = self.index.find(name)
        if position is None or self.arrays[position].type != pa.float64():
            return None
        return self.arrays[position]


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


def column_names(header: Sequence[str]) -> list[str]:
    """Names without surrounding spaces. A column that has none is called what pandas calls it."""
    return [name.strip() or f"Unnamed: {position}" for position, name in enumerate(header)]


@functools.lru_cache(2 * MAX_COLUMNS)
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
    names = column_names(table.column_names)
    arrays = [column.combine_chunks() for column in table.columns]
    return Batch(source, names, arrays, first_row + np.arange(len(table)))


def checked_batches(
    table: Table, required: Sequence[str], also: Sequence[str] = ()
) -> Iterator[Batch]:
    """The table's batches, if it has the `required` columns, each its own, and those in `also`."""
    names: dict[str, None] = {}
    for batch in table.batches():
        if not names and not batch.omits_empty:
            batch.index.require(required)
            batch.index.require(also)
        names.update(dict.fromkeys(batch.names or [""]))
        yield batch
    if names:  # Only the end of a JSON file shows that no row has a key.
        index = ColumnIndex(list(names), table.name)
        index.require(required)
        index.require(also)

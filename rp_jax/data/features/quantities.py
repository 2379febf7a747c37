"""Reading columns of numbers, dates and times.

Where a cell has two readings, other cells of the same file settle which notation holds. If none
does, the cell is refused.
"""

import contextlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rp_jax.data.features.batches import Batch, Table
from rp_jax.data.features.cells import matches
from rp_jax.data.features.schema import Column, Quantity
from rp_jax.data.features.spellings import readings_of

_MISSING = pa.array(
    [
        *("", "na", "n/a", "n.a.", "nan", "-nan", "nat", "<na>", "null", "none", "nil", "missing"),
        *("?", "-", "--", "–", "—", ".", "\\n", "#n/a", "#na", "#div/0!", "#value!", "#num!"),
        *("#ref!", "#name?", "#null!"),
    ],
    pa.large_string(),
)

_MAY_BE_THOUSANDS = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"


def is_missing(cells: pa.Array) -> pa.Array:
    return pc.is_in(pc.ascii_lower(cells), _MISSING)


class Parsed:
    """A column's cells read as one quantity.

    Attributes:
        values: float64 `[n]`, NaN where a cell is missing, unreadable or ambiguous.
        unreadable: `[n]`, true where a cell is neither missing nor such a quantity.
        notations: Those that some cell can only be read in.
        ambiguous: For each notation, `[n]` values of the ambiguous cells and NaN elsewhere.
    """

    def __init__(self, cells: pa.Array, quantity: Quantity) -> None:
        cells = pc.if_else(is_missing(cells), None, cells)
        self.unreadable = np.zeros(len(cells), bool)
        self.notations: set[str] = set()
        self.ambiguous: dict[str, np.ndarray] = {}
        if not self._read_standard_form(cells, quantity):
            self._read_each_distinct_cell(cells, quantity)

    def _read_standard_form(self, cells: pa.Array, quantity: Quantity) -> bool:
        """Lets Arrow read plain numbers and ISO dates, which is many times faster."""
        if quantity.kind == "date":
            cells = pc.replace_substring_regex(cells, r"(\.\d{6})\d+", r"\1")
            for zone in (None, "UTC"):
                with contextlib.suppress(pa.ArrowInvalid):
                    microseconds = cells.cast(pa.timestamp("us", zone)).cast(pa.int64())
                    self.values = microseconds.to_numpy(zero_copy_only=False) / 1e6
                    return True
        if quantity != Quantity("number"):
            return False
        try:
            self.values = cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid:
            return False
        with_point = cells.filter(pc.match_substring(cells, "."))
        if len(with_point):
            # Only a cell such as 1.234 is ambiguous, and one of the first is usually another.
            first_are_ambiguous = matches(with_point[:10], _MAY_BE_THOUSANDS).all()
            if first_are_ambiguous and matches(with_point, _MAY_BE_THOUSANDS).all():
                return False
            self.notations.add(".")
        return True

    def _read_each_distinct_cell(self, cells: pa.Array, quantity: Quantity) -> None:
        encoded = cells.dictionary_encode()
        distinct = [readings_of(cell, quantity) for cell in encoded.dictionary.to_pylist()]
        distinct.append({"": np.nan})
        which = encoded.indices.fill_null(len(distinct) - 1).to_numpy()
        counts = np.array([len(readings) for readings in distinct])[which]
        first = np.array([next(iter(readings.values()), np.nan) for readings in distinct])[which]
        self.values, self.unreadable = np.where(counts == 1, first, np.nan), counts == 0
        self.notations = {key for one in distinct if len(one) == 1 for key in one if key}
        for notation in next((readings for readings in distinct if len(readings) == 2), {}):
            values = np.array([readings.get(notation, np.nan) for readings in distinct])[which]
            self.ambiguous[notation] = np.where(counts == 2, values, np.nan)

    def values_in(self, notation: str) -> np.ndarray:
        """`values`, with the ambiguous cells read in the given notation."""
        if not self.ambiguous:
            return self.values
        return np.where(np.isnan(self.values), self.ambiguous[notation], self.values)


class QuantityReader:
    """Reads the numeric columns of one table, and remembers the notations that it has seen."""

    def __init__(self, table: Table, columns: Sequence[Column]) -> None:
        self._table, self._columns = table, [column for column in columns if column.quantity]
        self._seen: dict[str, set[str]] = {column.name: set() for column in self._columns}
        self._has_seen_all = False

    def read(self, batch: Batch, column: Column) -> np.ndarray:
        """float64 `[n]`, NaN where missing. Refuses what is unreadable or stays ambiguous."""
        floats = batch.floats(column.name)
        if floats is not None and column.quantity == Quantity("number"):
            return floats.to_numpy(zero_copy_only=False)
        cells = batch.text(column.name)
        parsed = self._parse(column, cells)
        if parsed.unreadable.any() and not column.odd_cell:
            row = int(parsed.unreadable.argmax())
            cause = f"{cells[row].as_py()[:40]!r} is not a {column.quantity}"
            raise batch.error(row, column.name, f"{cause}; correct it, or leave the cell empty")
        if not parsed.ambiguous:
            return parsed.values
        candidates = self._notations(batch, column, set(parsed.ambiguous))
        if len(candidates) == 1:
            return parsed.values_in(candidates.pop())
        one, other = parsed.ambiguous.values()
        row = int(np.isfinite(one).argmax())
        if "day" in parsed.ambiguous:
            doubt = "may have the day or the month first; write dates like 2024-01-31"
        else:
            doubt = f"may be {one[row]:g} or {other[row]:g}; write numbers like 1234 or 1.2340"
        cause = f"{cells[row].as_py()!r} {doubt}, or train with --category if these are codes"
        raise batch.error(row, column.name, cause)

    def _parse(self, column: Column, cells: pa.Array) -> Parsed:
        assert column.quantity
        parsed = Parsed(cells, column.quantity)
        self._seen[column.name] |= parsed.notations
        return parsed

    def _notations(self, batch: Batch, column: Column, possible: set[str]) -> set[str]:
        """The notations that the best evidence speaks for."""
        if not self._seen[column.name]:
            self._look_ahead(batch)
        if self._seen[column.name]:
            return set(self._seen[column.name])
        # One program wrote all of a CSV file. Typed formats mix true numbers with people's text.
        in_file = possible & set().union(*self._seen.values()) if batch.separator else set()
        if in_file:
            return in_file
        if "day" in possible:
            return possible & {column.notation}
        mark = "," if matches(batch.text(column.name), r"\d,\d").any() else "."
        if column.notation == mark:
            return {mark}
        # Semicolons separate cells where the comma is the decimal mark.
        expects_comma = batch.separator == ";" or (batch.separator and column.notation == ",")
        return {"."} if mark == "." and not expects_comma else set()

    def _look_ahead(self, current: Batch) -> None:
        """Collects the notations of the whole table, or of a pipe's current batch."""
        if self._has_seen_all:
            return
        for batch in self._table.batches() if self._table.rereadable else [current]:
            for column in self._columns:
                if not self._seen[column.name]:
                    self._parse(column, batch.text(column.name))
        self._has_seen_all = self._table.rereadable

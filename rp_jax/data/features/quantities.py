"""Reading numbers, percentages, dates and times as people write them.

A notation is a decimal mark, "." or ",", or an order of date fields, "day" or "month" first. A cell
such as 1,234 or 01/02/2024 means different things in two notations. Other cells of the same file
settle which one holds, and if none does, the cell is refused.
"""

import contextlib
import datetime
import re
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rp_jax.data.features.cells import Batch, Table, fold, matches
from rp_jax.data.features.schema import Column

Readings = dict[str, float]
"""A cell's value in each notation that can read it, or under "" if the notation does not matter."""

MISSING = pa.array(
    [
        *("", "na", "n/a", "n.a.", "nan", "-nan", "nat", "<na>", "null", "none", "nil", "missing"),
        *("?", "-", "--", "–", "—", ".", "\\n", "#n/a", "#na", "#div/0!", "#value!", "#num!"),
        *("#ref!", "#name?", "#null!"),
    ],
    pa.large_string(),
)

_WORDS = {"true": 1.0, "false": 0.0, "inf": np.inf, "infinity": np.inf}
_SIGNED = re.compile(r"([-+]?)[$€£¥₹]? ?([-+]?)(.+?) ?[$€£¥₹]?(-?)")
_UNSIGNED = {
    mark: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}([{other} ']\d{{3}})+|[1-9]\d?(,\d\d)+,\d{{3}})"
        rf"([{mark}]\d*)?(e[-+]?\d+)?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
_MAY_BE_THOUSANDS = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"
_TIME = re.compile(r"(\d{1,2}):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))? ?([ap]m)?")
_DATE = re.compile(
    r"(\d{1,4}|[a-z]{3,9})([-/. ])(\d{1,2}|[a-z]{3,9})(?:\2|, )(\d{1,4})"
    r"(?:(?:t|,? )(\d[\d:.,]+(?: ?[ap]m)?) ?(?:z|utc|gmt|([-+])(\d\d):?(\d\d)?)?)?"
)
_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    spelling: str(number)
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for spelling in (name, name[:3])
}


def _read_number(text: str) -> Readings:
    text = re.sub(r"^\((.*)\)$", r"-\1", text.replace("−", "-"))  # as accountants write it
    signed = _SIGNED.fullmatch(text)
    if not signed or len(signs := signed[1] + signed[2] + signed[4]) > 1:
        return {}
    sign, digits = -1 if signs == "-" else 1, signed[3]
    if digits in _WORDS:
        return {"": sign * _WORDS[digits]}
    readings = {}
    for mark, other in (".,", ",."):
        if _UNSIGNED[mark].fullmatch(digits):
            with contextlib.suppress(ValueError):
                plain = re.sub(f"[{other} ']", "", digits).replace(mark, ".")
                readings[mark] = sign * float(plain)
    return readings


def _read_percentage(text: str) -> Readings:
    return _read_number(text[:-1].rstrip()) if text.endswith("%") else {}


def _read_time(text: str) -> Readings:
    """Seconds since midnight."""
    if not (time := _TIME.fullmatch(text)):
        return {}
    hours = int(time[1]) % 12 + 12 * (time[4] == "pm") if time[4] else int(time[1])
    return {"": 3600 * hours + 60 * int(time[2]) + float((time[3] or "0").replace(",", "."))}


def _read_date(text: str) -> Readings:
    """Seconds since 1970. A date without a time zone is taken to be in UTC."""
    if not (date := _DATE.fullmatch(text)) or not (time := _read_time(date[5] or "0:00")):
        return {}
    first, separator, second, third = date.groups()[:4]
    offset = (3600 * int(date[7] or 0) + 60 * int(date[8] or 0)) * (-1 if date[6] == "-" else 1)
    if first.isdigit() and len(first) == 4:
        orders = {"": (first, second, third)}
    elif len(third) != 4 and (len(third) != 2 or (separator != "/" and second.isdigit())):
        return {}  # 1.2.10 is more likely a version than a date.
    elif first.isalpha():
        orders = {"": (third, first, second)}
    elif second.isalpha() or separator == ".":
        orders = {"": (third, second, first)}
    else:
        orders = {"day": (third, second, first), "month": (third, first, second)}
    readings = {}
    for notation, (year, month, day) in orders.items():
        with contextlib.suppress(ValueError):
            century = 0 if len(year) == 4 else 2000 if int(year) < 69 else 1900  # as POSIX does
            fields = century + int(year), int(_MONTHS.get(month, month)), int(day)
            midnight = datetime.datetime(*fields, tzinfo=datetime.UTC).timestamp()
            readings[notation] = midnight + time[""] - offset
    return readings


QUANTITIES: dict[str, Callable[[str], Readings]] = {
    "number": _read_number,
    "date": _read_date,
    "time": _read_time,
    "percentage": _read_percentage,
}


def readings_of(cell: str, quantity: str) -> Readings:
    """All that a cell may mean. Empty if it is no such quantity."""
    if len(cell) > 400:  # longer than any float64 written out in full
        return {}
    readings = QUANTITIES[quantity](cell.lower() if cell.isascii() else fold(cell))
    if len(readings) == 2 and len(values := set(readings.values())) == 1:
        return {"": values.pop()}
    return readings


def is_missing(cells: pa.Array) -> pa.Array:
    return pc.is_in(pc.ascii_lower(cells), MISSING)


class Parsed:
    """A column's cells read as one quantity.

    Attributes:
        values: float64 `[n]`, NaN where a cell is missing, unreadable or ambiguous.
        unreadable: `[n]`, true where a cell is neither missing nor such a quantity.
        notations: Those that some cell can only be read in.
        ambiguous: For each notation, `[n]` values of the ambiguous cells and NaN elsewhere.
    """

    def __init__(self, cells: pa.Array, quantity: str) -> None:
        cells = pc.if_else(is_missing(cells), None, cells)
        self.unreadable = np.zeros(len(cells), bool)
        self.notations: set[str] = set()
        self.ambiguous: dict[str, np.ndarray] = {}
        if not self._read_standard_form(cells, quantity):
            self._read_each_distinct_cell(cells, quantity)

    def _read_standard_form(self, cells: pa.Array, quantity: str) -> bool:
        """Lets Arrow read plain numbers and ISO dates, which is many times faster."""
        if quantity == "date":
            for zone in (None, "UTC"):
                with contextlib.suppress(pa.ArrowInvalid):
                    microseconds = cells.cast(pa.timestamp("us", zone)).cast(pa.int64())
                    self.values = microseconds.to_numpy(zero_copy_only=False) / 1e6
                    return True
        if quantity != "number":
            return False
        try:
            self.values = cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid:
            return False
        with_point = cells.filter(pc.match_substring(cells, "."))
        if len(with_point):
            if all(matches(some, _MAY_BE_THOUSANDS).all() for some in (with_point[:9], with_point)):
                return False
            self.notations.add(".")
        return True

    def _read_each_distinct_cell(self, cells: pa.Array, quantity: str) -> None:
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

    def read(self, batch: Batch, column: Column, cells: pa.Array) -> np.ndarray:
        """float64 `[n]`, NaN where missing. Refuses what is unreadable or stays ambiguous."""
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
        if column.quantity == "date":
            doubt = "may have the day or the month first; write dates like 2024-01-31"
        else:
            doubt = f"may be {one[row]:g} or {other[row]:g}; write numbers like 1234 or 1.2340"
        raise batch.error(row, column.name, f"{cells[row].as_py()!r} {doubt}")

    def _parse(self, column: Column, cells: pa.Array) -> Parsed:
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
        if column.quantity == "date":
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

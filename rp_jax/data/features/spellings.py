"""Reading one cell as a number, a date or a time, in the ways that people write them.

A notation is a decimal mark, "." or ",", or an order of date fields, "day" or "month" first. A cell
such as 1,234 or 01/02/2024 has a different value in each of two notations.
"""

import contextlib
import datetime
import re

import numpy as np

from rp_jax.data.features.calendar import MONTHS
from rp_jax.data.features.cells import fold
from rp_jax.data.features.schema import Quantity

Readings = dict[str, float]
"""A cell's value in each notation that can read it, or under "" if the notation does not matter."""

_LONGEST_CELL = 400  # characters; more than any float64 written out in full
_WORDS = {"true": 1.0, "false": 0.0, "inf": np.inf, "infinity": np.inf}
_SIGNED = re.compile(r"([-+]?)[$€£¥₹]? ?([-+]?)(.+?) ?[$€£¥₹]?(-?)")
_ACCOUNTING_ZERO = re.compile(r"[$€£¥₹] *-|- *[$€£¥₹]")
_UNSIGNED = {
    mark: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}([{other} ']\d{{3}})+|[1-9]\d?(,\d\d)+,\d{{3}})"
        rf"([{mark}]\d*)?(e[-+]?\d+)?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
_UNIT = re.compile(r"\d(?: ?(%|°[cf]?)| ([^\W\d][\w/]{0,9}))$")
_TIME = re.compile(r"(\d{1,2}):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))? ?([ap]m)?")
_DATE = re.compile(
    r"(\d{1,4}|[a-z]{3,9})([-/. ])(\d{1,2}|[a-z]{3,9})(?:\2|, )(\d{1,4})"
    r"(?:(?:t|,? )(\d[\d:.,]+(?: ?[ap]m)?) ?(?:z|utc|gmt|([-+])(\d\d):?(\d\d)?)?)?"
)
_MONTHS = {
    spelling: str(number)
    for number, name in enumerate(MONTHS.lower().split(), 1)
    for spelling in (name, name[:3])
}


def _read_number(text: str) -> Readings:
    if _ACCOUNTING_ZERO.fullmatch(text):
        return {"": 0.0}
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


_READERS = {"number": _read_number, "date": _read_date, "time": _read_time}


def readings_of(cell: str, quantity: Quantity) -> Readings:
    """All that a cell may mean. Empty if it is no such quantity."""
    if len(cell) > _LONGEST_CELL:
        return {}
    text = fold(cell)
    # A unit may be left out, but for "%": 0.5 without it could be 0.5% or 50%.
    if quantity.unit == "%" and not text.endswith("%"):
        return {}
    readings = _READERS[quantity.kind](text.removesuffix(quantity.unit).rstrip())
    if len(readings) == 2 and len(values := set(readings.values())) == 1:
        return {"": values.pop()}
    return readings


def quantity_of(cell: str) -> Quantity | None:
    """What a cell is, if it is a quantity at all."""
    candidates = [Quantity(kind) for kind in _READERS]
    if unit := _UNIT.search(fold(cell[:_LONGEST_CELL])):
        candidates.append(Quantity("number", unit[1] or unit[2]))
    return next((quantity for quantity in candidates if readings_of(cell, quantity)), None)

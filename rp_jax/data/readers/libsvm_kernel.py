"""The Numba kernel that scans LIBSVM text. It finds faults, and `libsvm_faults` explains them."""

from typing import Any

import numpy as np

from rp_jax.cpu.lanes import inline
from rp_jax.cpu.runtime import cpu_kernel
from rp_jax.data.blocks import NO_GROUP

OK, BAD_ENTRY, SUM_OVERFLOWS = range(3)

COLUMNS = 5
LABEL, ROW_END, FIELD_START, FIELD_END, GROUP = range(COLUMNS)
"""What `scan` records about each row."""

_LF, _CR, _SPACE, _TAB, _HASH, _COLON, _PLUS, _MINUS, _DOT, _ZERO, _E = b"\n\r \t#:+-.0e"
_QID, _BOM, _NO_BREAK_SPACE = tuple(b"qid:"), tuple(b"\xef\xbb\xbf"), tuple(b"\xc2\xa0")
_POWERS_OF_TEN = np.array([float(f"1e{e}") for e in range(309)])
_FLOAT32_LIMIT = 2.0**128 - 2.0**103  # from here a value rounds to infinity
_MAX_ID = np.uint64(2**63 - 1)

# No helper checks bounds. Each stops at a line feed, and the text ends with one.


@inline
def _at(text: np.ndarray, i: int) -> int:
    return text[np.uintp(i)]  # unsigned, or Numba tests for a negative index


@inline
def _digit(text: np.ndarray, i: int) -> np.uint64:
    """The digit's value, or ten or more."""
    return np.uint64(_at(text, i) - _ZERO)


@inline
def _starts_with(text: np.ndarray, i: int, prefix: tuple[int, ...]) -> bool:
    for j in range(len(prefix)):  # noqa: SIM110
        if _at(text, i + j) != prefix[j]:
            return False
    return True


@inline
def _ends_row(byte: int) -> bool:
    return (byte == _LF) | (byte == _CR) | (byte == _HASH)


@inline
def _skip_blanks(text: np.ndarray, i: int) -> int:
    while True:
        if _at(text, i) == _SPACE or _at(text, i) == _TAB:
            i += 1
        elif _starts_with(text, i, _NO_BREAK_SPACE):
            i += 2
        else:
            return i


@inline
def _ends_token(text: np.ndarray, i: int) -> bool:
    return _at(text, i) == _SPACE or _ends_row(_at(text, i)) or _skip_blanks(text, i) > i


@inline
def _integer(text: np.ndarray, i: int) -> tuple[Any, int]:
    """The digits at `i` and their end. -1 if there are none or they exceed 2⁶³ - 1."""
    start, value = i, np.uint64(0)
    while _digit(text, i) < 10:
        value = value * np.uint64(10) + _digit(text, i)
        i += 1
    if i - start > 18:
        while _at(text, start) == _ZERO and start < i - 1:
            start += 1
        if i - start > 19 or value > _MAX_ID:
            return -1, i
    if i == start:
        return -1, i
    return np.int64(value), i


@inline
def _number(text: np.ndarray, i: int) -> tuple[float, int]:
    """The decimal number that makes up the rest of the token at `i`, or NaN, and its end."""
    if _digit(text, i) < 10 and _at(text, i + 1) == _SPACE:  # most values of most files
        return float(np.int64(_digit(text, i))), i + 1
    sign = -1.0 if _at(text, i) == _MINUS else 1.0
    i += _at(text, i) == _MINUS or _at(text, i) == _PLUS
    mantissa, exponent, start = np.int64(0), 0, i
    while _digit(text, i) < 10:
        if mantissa < 10**17:
            mantissa = 10 * mantissa + np.int64(_digit(text, i))
        else:
            exponent += 1
        i += 1
    if _at(text, i) == _DOT:
        i, start = i + 1, start + 1
        while _digit(text, i) < 10:
            if mantissa < 10**17:
                mantissa, exponent = 10 * mantissa + np.int64(_digit(text, i)), exponent - 1
            i += 1
    if i == start:
        return np.nan, i
    if _at(text, i) | 0x20 == _E:
        negative = _at(text, i + 1) == _MINUS
        power, i = _integer(text, i + 1 + (negative or _at(text, i + 1) == _PLUS))
        if power < 0:
            return np.nan, i
        exponent += -min(power, 1 << 40) if negative else min(power, 1 << 40)
    if not _ends_token(text, i):
        return np.nan, i
    if exponent > 308 and mantissa:
        return np.inf, i
    scale = _POWERS_OF_TEN[min(abs(exponent), 308)]
    return sign * (mantissa / scale if exponent < 0 else mantissa * scale), i


@inline
def _sift_down(ids: np.ndarray, values: np.ndarray, first: int, root: int, size: int) -> None:
    while 2 * root + 1 < size:
        child = 2 * root + 1
        child += child + 1 < size and ids[first + child] < ids[first + child + 1]
        if ids[first + root] >= ids[first + child]:
            return
        _swap(ids, values, first + root, first + child)
        root = child


@inline
def _swap(ids: np.ndarray, values: np.ndarray, i: int, j: int) -> None:
    ids[i], ids[j], values[i], values[j] = ids[j], ids[i], values[j], values[i]


@inline
def _sort_and_add(ids: np.ndarray, values: np.ndarray, first: int, stop: int, ordered: bool) -> int:
    """Heap-sorts a row, adds up repeated ids and drops zeros. Returns its end; -1 is overflow."""
    if not ordered:
        for root in range((stop - first) // 2, -1, -1):
            _sift_down(ids, values, first, root, stop - first)
        for size in range(stop - first - 1, 0, -1):
            _swap(ids, values, first, first + size)
            _sift_down(ids, values, first, 0, size)
    end, total = first, 0.0
    for i in range(first, stop):
        total += values[i]
        if i + 1 == stop or ids[i + 1] != ids[i]:
            if abs(total) >= _FLOAT32_LIMIT:
                return -1
            ids[end], values[end], total = ids[i], total, 0.0
            end += values[end] != 0
    return end


@inline
def _first_field(text: np.ndarray, i: int) -> tuple[float, int]:
    """The field at `i` as a finite number or NaN, and its end, which is `i` if it is an entry."""
    label, end = _number(text, i)
    if abs(label) < np.inf:
        return label, end
    end = digits = i + (_at(text, i) == _PLUS)
    while _digit(text, end) < 10:
        end += 1
    if (end > digits and _at(text, end) == _COLON) or _starts_with(text, i, _QID):
        return np.nan, i
    while not _ends_token(text, end):
        end += 1
    return np.nan, end


@inline
def _group(text: np.ndarray, i: int) -> tuple[Any, int]:
    """The number after `qid:` as an int64, or `NO_GROUP` if it is no number, and its end."""
    whole, end = _integer(text, i)
    if whole >= 0 and _ends_token(text, end):
        return whole, end
    number, end = _number(text, i)
    if np.isnan(number):
        return NO_GROUP, end
    if abs(number) < 2.0**53 and number == np.floor(number):
        return np.int64(number), end
    return np.float64(number).view(np.int64), end


@cpu_kernel
def scan(
    text: np.ndarray, table: np.ndarray, as_floats: np.ndarray, ids: np.ndarray, values: np.ndarray
) -> tuple[int, int, int, int, int, int, int]:
    """Parses uint8 `text` that ends with a line feed.

    Args:
        text: The bytes.
        table: int64 `[len(text) // 2 + 1, COLUMNS]`, which receives a line for each row.
        as_floats: The same memory as float64, for the labels.
        ids: Receives the entries' ids, at most `len(text) // 4 + 1`.
        values: Receives their values.

    Returns:
        A status, the offsets of the row and the token at fault, the rows and the lines read whole,
        and the lines (or -1) and the rows before the first blank line.
    """
    i = rows = lines = nnz = rows_before_blank = 0
    blank_line = -1
    while i < len(text):
        row_start = i = _skip_blanks(text, i + 3 * _starts_with(text, i, _BOM))
        if not _ends_row(_at(text, i)):
            label, field_end = _first_field(text, i)
            first, group, previous, ordered, has_zero = nnz, NO_GROUP, -1, True, False
            i = _skip_blanks(text, field_end)
            while not _ends_row(_at(text, i)):
                feature, end = _integer(text, i + (_at(text, i) == _PLUS))
                if feature >= 0 and _at(text, end) == _COLON:
                    value, end = _number(text, end + 1)
                    if not abs(value) < _FLOAT32_LIMIT:
                        return BAD_ENTRY, row_start, i, rows, lines, blank_line, rows_before_blank
                    ids[np.uintp(nnz)], values[np.uintp(nnz)] = feature, value
                    ordered &= feature > previous
                    has_zero |= np.float32(value) == 0
                    previous, nnz = feature, nnz + 1
                else:
                    group = NO_GROUP
                    if _starts_with(text, i, _QID):
                        group, end = _group(text, i + len(_QID))
                    if group == NO_GROUP:
                        return BAD_ENTRY, row_start, i, rows, lines, blank_line, rows_before_blank
                i = _skip_blanks(text, end)
            if has_zero or not ordered:
                nnz = _sort_and_add(ids, values, first, nnz, ordered)
                if nnz < 0:
                    return SUM_OVERFLOWS, row_start, i, rows, lines, blank_line, rows_before_blank
            as_floats[rows, LABEL], table[rows, ROW_END], table[rows, GROUP] = label, nnz, group
            table[rows, FIELD_START], table[rows, FIELD_END] = row_start, field_end
            rows += 1
        elif blank_line < 0 and _at(text, i) != _HASH:
            blank_line, rows_before_blank = lines, rows
        while _at(text, i) != _LF and _at(text, i) != _CR:
            i += 1
        i += 2 if _at(text, i) == _CR and _at(text, i + 1) == _LF else 1
        lines += 1
    return OK, 0, 0, rows, lines, blank_line, rows_before_blank

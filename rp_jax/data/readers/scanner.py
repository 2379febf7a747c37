"""The Numba scanner for LIBSVM text. It finds where input is wrong; `libsvm` says why."""

from typing import Any

import numpy as np

from rp_jax.cpu.lanes import inline
from rp_jax.cpu.runtime import cpu_kernel

OK, BAD_LABEL, BAD_ENTRY, REPEATED_ID = range(4)

_LF, _CR, _SPACE, _TAB, _HASH, _COLON, _PLUS, _MINUS, _DOT, _ZERO, _E, _UNKNOWN = b"\n\r \t#:+-.0e?"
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
def _sift(ids: np.ndarray, values: np.ndarray, first: int, root: int, size: int) -> None:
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
def _tidy(ids: np.ndarray, values: np.ndarray, first: int, stop: int, in_order: bool) -> int:
    """Heap-sorts a row and drops its zeros. Returns its new end, or -1 if an id repeats."""
    if not in_order:
        for root in range((stop - first) // 2, -1, -1):
            _sift(ids, values, first, root, stop - first)
        for size in range(stop - first - 1, 0, -1):
            _swap(ids, values, first, first + size)
            _sift(ids, values, first, 0, size)
    end, previous = first, -1
    for i in range(first, stop):
        if ids[i] == previous:
            return -1
        previous, ids[end], values[end] = ids[i], ids[i], values[i]
        end += values[i] != 0
    return end


@cpu_kernel
def scan(
    text: np.ndarray,
    need_labels: bool,
    labels: np.ndarray,
    indptr: np.ndarray,
    ids: np.ndarray,
    values: np.ndarray,
) -> tuple[int, int, int, int]:
    """Parses uint8 `text` that ends with a line feed.

    The outputs need room for `len(text) // 2 + 1` rows and `len(text) // 4 + 1` entries. A row
    without a label gets NaN.

    Returns:
        A status, the offset of the token or row at fault, and the rows and lines read whole.
    """
    i = rows = lines = nnz = 0
    indptr[0] = 0
    while i < len(text):
        row_start = i = _skip_blanks(text, i + 3 * _starts_with(text, i, _BOM))
        if not _ends_row(_at(text, i)):
            label, end = _number(text, i)
            if abs(label) < np.inf:
                i = end
            elif not need_labels and _at(text, i) == _UNKNOWN and _ends_token(text, i + 1):
                i += 1
            elif need_labels or not (_at(text, end) == _COLON or _starts_with(text, i, _QID)):
                return BAD_LABEL, i, rows, lines
            previous, in_order, has_zero = -1, True, False
            i = _skip_blanks(text, i)
            while not _ends_row(_at(text, i)):
                feature, end = _integer(text, i + (_at(text, i) == _PLUS))
                if feature >= 0 and _at(text, end) == _COLON:
                    value, end = _number(text, end + 1)
                    if not abs(value) < _FLOAT32_LIMIT:
                        return BAD_ENTRY, i, rows, lines
                    ids[np.uintp(nnz)], values[np.uintp(nnz)] = feature, value
                    in_order &= feature > previous
                    has_zero |= np.float32(value) == 0
                    previous, nnz = feature, nnz + 1
                elif _starts_with(text, i, _QID):
                    query, end = _number(text, i + len(_QID))
                    if np.isnan(query):
                        return BAD_ENTRY, i, rows, lines
                else:
                    return BAD_ENTRY, i, rows, lines
                i = _skip_blanks(text, end)
            if has_zero or not in_order:
                nnz = _tidy(ids, values, indptr[rows], nnz, in_order)
                if nnz < 0:
                    return REPEATED_ID, row_start, rows, lines
            labels[rows], indptr[rows + 1] = label, nnz
            rows += 1
        while _at(text, i) != _LF and _at(text, i) != _CR:
            i += 1
        i += 2 if _at(text, i) == _CR and _at(text, i + 1) == _LF else 1
        lines += 1
    return OK, 0, rows, lines

"""Many dense rows times a matrix that is mostly zeros, with a row in each SIMD lane.

A nonzero then costs a vector multiply-add as an entry does in BLAS, and a zero costs nothing.
"""

from typing import Any, NamedTuple

import numpy as np

from rp_jax.cpu.lanes import LANES, fma, inline, load, splat, store
from rp_jax.cpu.runtime import cpu_kernel, scratch

ROWS = 8 * LANES
"""Taken at once."""

_RUN = 24  # nonzeros that a column should have in one band, to repay loading its sums
_TALLEST = 1024


class Banded(NamedTuple):
    """A `[d, k]` matrix cut into bands of `height` rows, each listed column by column.

    Column c of band b has the entries from `starts[b·k + c]` on; `places` are `ROWS` times their
    rows within the band.
    """

    height: int
    starts: np.ndarray
    places: np.ndarray
    values: np.ndarray


@cpu_kernel
def banded(R: np.ndarray) -> Banded:
    """The nonzeros of the dense `R`."""
    (d, k), nonzeros = R.shape, int(np.count_nonzero(R))
    height = min(_RUN * R.size // max(nonzeros, 1), _TALLEST)
    starts = np.zeros(-(-d // height) * k + 1, np.uint32)
    places, values = np.empty(nonzeros + 1, np.uint32), np.empty(nonzeros + 1, R.dtype)
    total, columns = np.uintp(0), np.empty((LANES, height), R.dtype)
    for band, first in enumerate(range(0, d, height)):
        rows = min(height, d - first)
        for column in range(k):
            if column % LANES == 0:
                _transpose(R[first : first + rows, column : column + LANES], columns)
            for row, value in enumerate(columns[column % LANES, :rows]):
                places[total], values[total] = row * ROWS, value  # kept only if nonzero
                total += np.uintp(value != 0)
            starts[band * k + column + 1] = total
    return Banded(height, starts, places, values)


@inline
def _transpose(source: np.ndarray, target: np.ndarray) -> None:
    for first in range(0, source.shape[1], LANES):
        for i in range(np.uintp(len(source))):
            for j in range(np.uintp(first), np.uintp(min(first + LANES, source.shape[1]))):
                target[j, i] = source[i, j]


@inline
def _add_four(weight: Any, x: np.ndarray, at: int, sums: Any) -> Any:
    return (
        fma(weight, load(x, at), sums[0]),
        fma(weight, load(x, at + LANES), sums[1]),
        fma(weight, load(x, at + 2 * LANES), sums[2]),
        fma(weight, load(x, at + 3 * LANES), sums[3]),
    )


@cpu_kernel
def multiply_banded(X: np.ndarray, R: Banded, out: np.ndarray) -> None:
    """Sets `out` to XR."""
    k, zero = out.shape[1], splat(out.dtype.type(0))
    x = scratch(R.height * ROWS, out.dtype).reshape(R.height, ROWS)
    sums = scratch(k * ROWS, out.dtype).reshape(k, ROWS)
    x[:] = 0
    for row in range(0, len(X), ROWS):
        sums[:] = 0
        for band, first in enumerate(range(0, X.shape[1], R.height)):
            _transpose(X[row : row + ROWS, first : first + R.height], x)
            for column in range(k):
                low = high = zero, zero, zero, zero
                for i in range(R.starts[band * k + column], R.starts[band * k + column + 1]):
                    weight, at = splat(R.values[i]), np.intp(R.places[i])
                    low = _add_four(weight, x, at, low)
                    high = _add_four(weight, x, at + 4 * LANES, high)
                for j, part in enumerate(low + high):
                    to = column * ROWS + j * LANES
                    store(sums, to, load(sums, to) + part)
        _transpose(sums[:, : min(ROWS, len(X) - row)], out[row:])

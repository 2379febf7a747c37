"""Columns' means and standard deviations, from rows that come a block at a time."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rp_jax.core.errors import InputError
from rp_jax.cpu.runtime import cpu_kernel


class Moments(NamedTuple):
    """Float32 `[k]` each."""

    mean: np.ndarray
    std: np.ndarray

    def standardise(self, y: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        out = np.subtract(y, self.mean, out=out)
        return np.divide(out, self.std, out=out)


@cpu_kernel
def _add(y: np.ndarray, origin: np.ndarray, sums: np.ndarray, squares: np.ndarray) -> None:
    for row in range(len(y)):
        for j in range(y.shape[1]):
            gap = y[row, j] - origin[j]
            sums[j] += gap
            squares[j] += gap * gap


def moments_of(blocks: Iterable[np.ndarray]) -> Moments:
    """Sums are taken about the first row, so that a large offset costs no precision."""
    n = 0
    for y in filter(len, blocks):
        if not n:
            origin, (sums, squares) = y[0].astype(float), np.zeros((2, y.shape[1]))
        _add(y, origin, sums, squares)
        n += len(y)
    if not n:
        raise InputError("cannot take moments of no rows")
    mean, std = origin + sums / n, np.sqrt(np.maximum(squares / n - (sums / n) ** 2, 0))
    # A constant column, or one that varies by rounding alone, has nothing to rescale.
    std[std <= 1e-6 * np.abs(mean)] = 1
    return Moments(mean.astype(np.float32), std.astype(np.float32))

"""Rescaling features and rows before a model sees them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse

from rp_jax.core.sparse import Csr
from rp_jax.cpu.runtime import cpu_kernel
from rp_jax.data.view import View

FOR_COUNTS = {"tf-idf": (1, 0), "idf-squared": (2, 0), "bayes": (0, 0.5), "idf-bayes": (1, 1)}
"""A feature's weight is its idf to the first power, times its log-count ratio to the second."""

WEIGHTINGS = ("plain", "standard", *FOR_COUNTS)

_OUTLIER = 30  # times the usual size of a value, above which a feature is in other units


class _Fields(NamedTuple):
    center: np.ndarray
    scale: np.ndarray
    counts: bool


class Weighting(_Fields):
    """Maps a stored value x of feature j to `scale[j]` (x - `center[j]`).

    For `counts`, x is first replaced by its signed square root, and rows end with unit length.
    Pickled estimators hold it as a tuple.
    """

    @functools.cached_property
    def _centred(self) -> np.ndarray:
        return np.flatnonzero(self.center)

    def __call__(self, X: Csr) -> Csr:
        X = _storing(X.trimmed(), self._centred, len(self.scale))
        return X._replace(values=_weigh(X, self.center, self.scale, self.counts))


def _storing(X: Csr, features: np.ndarray, d: int) -> Csr:
    """X with a stored zero wherever a row lacks one of `features`, which centring then moves."""
    if not len(features) or np.isin(X.ids, features).sum() == X.n * len(features):
        return X
    rows = np.r_[np.repeat(np.arange(X.n), np.diff(X.indptr)), np.arange(X.n).repeat(len(features))]
    ids = np.r_[X.ids, np.tile(features, X.n)]
    values = np.pad(X.values, (0, len(ids) - X.nnz))
    full = scipy.sparse.csr_array((values, (rows, ids)), (X.n, d))
    return Csr(full.indptr.astype(np.int64), full.indices.astype(X.ids.dtype), full.data)


@cpu_kernel
def _weigh(X: Csr, center: np.ndarray, scale: np.ndarray, counts: bool) -> np.ndarray:
    out = np.empty(len(X.values), np.float32)
    for row in range(len(X.indptr) - 1):
        square = 1e-300
        for j in range(X.indptr[row], X.indptr[row + 1]):
            x = np.float64(X.values[j])
            if counts:
                x = np.copysign(np.sqrt(abs(x)), x)
            elif len(center):
                x -= center[X.ids[j]]
            out[j] = min(max(x * scale[X.ids[j]], -1e15), 1e15)  # finite, whatever a new row holds
            square += np.float64(out[j]) ** 2
        if counts and square > 1e-300:
            factor = square**-0.5
            for j in range(X.indptr[row], X.indptr[row + 1]):
                out[j] *= factor
    return out


def looks_like_counts(X: View, d: int) -> bool:
    """Whether rows are sparse and non-negative, as bags of words are, and not measurements."""
    return X.nnz < 0.05 * len(X) * d and all(x.values.min(initial=0) >= 0 for _, x in X.blocks())


class Statistics:
    """What the weightings need to know about training rows `X` with class indices `y`."""

    def __init__(self, X: View, y: np.ndarray, d: int) -> None:
        self._X, self._y, self._d = X, y, d

    def weighting(self, name: str) -> Weighting:
        """One of `WEIGHTINGS`. Each gives rows a mean square length of 1, and unseen features 0."""
        n, seen, center = len(self._X), self._rows_with > 0, np.zeros(0, np.float32)
        if name in FOR_COUNTS:
            idf_power, ratio_power = FOR_COUNTS[name]
            scale = (np.log((1 + n) / (1 + self._rows_with)) + 1) ** idf_power
            if ratio_power:
                scale *= self._log_count_ratio**ratio_power
            usual = np.median(self._size[seen]) if seen.any() else 1
            scale /= np.sqrt(np.where(self._size > _OUTLIER * usual, self._size / usual, 1))
            return Weighting(center, (scale * seen).astype(np.float32), counts=True)
        size, scale = self._size, seen.astype(float)
        if name == "standard":
            # Only a feature that every row stores can be centred without filling in its zeros.
            mean = self._mean_of(lambda X: X.values.astype(float))
            center = np.where(self._rows_with == n, mean, 0).astype(np.float32)
            size = np.sqrt(self._mean_of(lambda X: (X.values - center[X.ids].astype(float)) ** 2))
            np.divide(1, size, out=scale, where=size > 0)
        length = np.sqrt(np.sum((size * scale) ** 2 * self._rows_with) / n) or 1
        return Weighting(center, np.minimum(scale / length, 1e38).astype(np.float32), counts=False)

    def _sum_of(self, term: Callable[[Csr], np.ndarray | float], X: View) -> np.ndarray:
        """For each feature, over its nonzeros in `X`."""
        sums = np.zeros(self._d)
        for _, block in X.blocks():
            np.add.at(sums, block.ids, term(block))
        return sums

    def _mean_of(self, term: Callable[[Csr], np.ndarray]) -> np.ndarray:
        return self._sum_of(term, self._X) / np.maximum(self._rows_with, 1)

    @functools.cached_property
    def _rows_with(self) -> np.ndarray:
        return self._sum_of(lambda _: 1.0, self._X)

    @functools.cached_property
    def _size(self) -> np.ndarray:
        """How large each feature's nonzeros are."""
        return np.sqrt(self._mean_of(lambda X: np.square(X.values, dtype=float)))

    @functools.cached_property
    def _log_count_ratio(self) -> np.ndarray:
        """|log p(j | +) - log p(j | -)| of Wang and Manning (2012); else the classes' spread."""
        classes, total, squares = np.unique(self._y), np.zeros(self._d), np.zeros(self._d)
        for label in classes:
            counts = self._sum_of(lambda _: 1.0, self._X.subset(np.flatnonzero(self._y == label)))
            # Smoothing in proportion to a class's size, or rare features all favour small classes.
            counts += (counts.sum() + 1) * len(classes) / (self._X.nnz + 1)
            log_p = np.log(counts / counts.sum(), out=counts)
            total += log_p
            squares += log_p**2
        return 2 * np.sqrt(np.maximum(squares / len(classes) - (total / len(classes)) ** 2, 0))

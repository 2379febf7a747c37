"""Rescaling features and rows before a model sees them."""

import functools
from typing import NamedTuple

import numpy as np
import scipy.sparse

from rp_jax.host.runtime import kernel
from rp_jax.sparse import Csr

FOR_COUNTS = {"tf-idf": (1, 0), "idf-squared": (2, 0), "bayes": (0, 0.5), "idf-bayes": (1, 1)}
"""A feature's weight is its idf to the first power, times its log-count ratio to the second."""

WEIGHTINGS = ("plain", "standard", *FOR_COUNTS)

_OUTLIER = 30  # times the usual size of a value, above which a feature is in other units


class Weighting(NamedTuple):
    """Maps a stored value x of feature j to `scale[j]` (x - `center[j]`).

    For `counts`, x is first replaced by its signed square root, and rows end with unit length.
    """

    center: np.ndarray
    scale: np.ndarray
    counts: bool

    def __call__(self, X: Csr) -> Csr:
        X = _storing(X.trimmed(), np.flatnonzero(self.center), len(self.scale))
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


@kernel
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
            out[X.indptr[row] : X.indptr[row + 1]] *= square**-0.5
    return out


def looks_like_counts(X: Csr, d: int) -> bool:
    """Whether rows are sparse and non-negative, as bags of words are, and not measurements."""
    return X.nnz < 0.05 * X.n * d and X.trimmed().values.min(initial=0) >= 0


class Statistics:
    """What the weightings need to know about training rows `X` with class indices `y`."""

    def __init__(self, X: Csr, y: np.ndarray, d: int) -> None:
        self._X, self._y, self._d = X.trimmed(), y, d
        self._rows_with = np.bincount(self._X.ids, minlength=d)

    def weighting(self, name: str) -> Weighting:
        """One of `WEIGHTINGS`. Each gives rows a mean square length of 1, and unseen features 0."""
        seen, center = self._rows_with > 0, np.zeros(0, np.float32)
        if name in FOR_COUNTS:
            idf = np.log((1 + self._X.n) / (1 + self._rows_with)) + 1
            scale = idf ** FOR_COUNTS[name][0] * self._log_count_ratio ** FOR_COUNTS[name][1]
            usual = np.median(self._size[seen]) if seen.any() else 1
            scale /= np.sqrt(np.where(self._size > _OUTLIER * usual, self._size / usual, 1))
            return Weighting(center, (scale * seen).astype(np.float32), counts=True)
        size, scale = self._size, seen.astype(float)
        if name == "standard":
            # Only a feature that every row stores can be centred without filling in its zeros.
            mean = self._mean_of(self._X.values)
            center = np.where(self._rows_with == self._X.n, mean, 0).astype(np.float32)
            size = self._root_mean_square(self._X.values - center[self._X.ids].astype(float))
            np.divide(1, size, out=scale, where=size > 0)
        length = np.sqrt(np.sum((size * scale) ** 2 * self._rows_with) / self._X.n) or 1
        return Weighting(center, np.minimum(scale / length, 1e38).astype(np.float32), counts=False)

    def _mean_of(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._X.ids, values, self._d) / np.maximum(self._rows_with, 1)

    def _root_mean_square(self, values: np.ndarray) -> np.ndarray:
        return np.sqrt(self._mean_of(np.square(values, dtype=float)))

    @functools.cached_property
    def _size(self) -> np.ndarray:
        """How large each feature's nonzeros are."""
        return self._root_mean_square(self._X.values)

    @functools.cached_property
    def _log_count_ratio(self) -> np.ndarray:
        """|log p(j | +) - log p(j | -)| of Wang and Manning (2012); else the classes' spread."""
        classes, total, squares = np.unique(self._y), np.zeros(self._d), np.zeros(self._d)
        for label in classes:
            ids = self._X.take(np.flatnonzero(self._y == label)).ids
            # Smoothing in proportion to a class's size, or rare features all favour small classes.
            smoothing = (len(ids) + 1) * len(classes) / (self._X.nnz + 1)
            counts = np.bincount(ids, minlength=self._d) + smoothing
            log_p = np.log(counts / counts.sum())
            total += log_p
            squares += log_p**2
        return 2 * np.sqrt(np.maximum(squares / len(classes) - (total / len(classes)) ** 2, 0))

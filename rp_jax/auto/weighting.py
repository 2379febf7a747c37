"""Rescaling features and rows before a model sees them."""

import dataclasses
import functools

import numpy as np
import scipy.sparse

from rp_jax.core.sparse import Csr
from rp_jax.cpu.runtime import cpu_kernel
from rp_jax.data.view import View

FOR_COUNTS = {"tf-idf": (1, 0), "idf-squared": (2, 0), "bayes": (0, 0.5), "idf-bayes": (1, 1)}
"""A feature's weight is its idf to the first power, times its log-count ratio to the second."""

BY_CLASS = ("bayes", "idf-bayes")
"""The weightings that compare how often each class has a feature."""

WEIGHTINGS = ("plain", "standard", *FOR_COUNTS)

NO_BAG = -1
"""In `Weighting.bags`, a table's feature that is no part of a text."""

_OTHER_UNITS = 30  # times the usual size of a value, above which a feature is scaled down
_SAMPLE_NONZEROS = 1 << 20  # on which the fences are set
_FEWEST_FOR_A_FENCE = 10  # values of a feature
_FENCE_DISTANCE = 4  # times the range of the middle values
_NEARLY_ALL = 0.9  # of the rows, which must have a feature for it to be centred

_NONE = np.zeros(0, np.float32)


@dataclasses.dataclass(frozen=True, eq=False)
class Weighting:
    """Maps a stored value x of feature j to `scale[j]` (x - `center[j]`).

    Attributes:
        center: Empty if nothing is centred.
        scale: Zero for a feature that training never saw.
        counts: Whether x is first replaced by its signed square root, and each bag of the row is
            then given unit length.
        fences: `[features, 2]`. If there are any, x is first clipped to them.
        bags: Each feature's bag, such as the words of one column. If empty, a row is one bag.
        bag_length: What a bag's length becomes, in place of 1.
    """

    center: np.ndarray
    scale: np.ndarray
    counts: bool
    fences: np.ndarray = dataclasses.field(default_factory=lambda: _NONE.reshape(0, 2))
    bags: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.int32))
    bag_length: float = 1.0

    @functools.cached_property
    def _centred(self) -> np.ndarray:
        return np.flatnonzero(self.center)

    @functools.cached_property
    def _bag_count(self) -> int:
        return int(self.bags.max(initial=0)) + 1

    def __call__(self, X: Csr) -> Csr:
        X = _with_stored_zeros(X.trimmed(), self._centred, len(self.scale))
        out = np.empty(X.nnz, np.float32)
        if self.counts:
            squares = np.zeros(self._bag_count + 1)
            _weigh_counts(X, self.scale, self.bags, self.bag_length, squares, out)
        else:
            _weigh_values(X, self.center, self.scale, self.fences, out)
        return X._replace(values=out)


def _with_stored_zeros(X: Csr, features: np.ndarray, d: int) -> Csr:
    """X with a stored zero wherever a row lacks one of `features`, which centring then moves."""
    if not len(features) or np.isin(X.ids, features).sum() == X.n * len(features):
        return X
    rows = np.r_[X.entry_rows(), np.arange(X.n).repeat(len(features))]
    ids = np.r_[X.ids, np.tile(features, X.n)]
    values = np.pad(X.values, (0, len(ids) - X.nnz))
    full = scipy.sparse.csr_array((values, (rows, ids)), (X.n, d))
    return Csr(full.indptr.astype(np.int64), full.indices.astype(X.ids.dtype), full.data)


@cpu_kernel
def _weigh_values(
    X: Csr, center: np.ndarray, scale: np.ndarray, fences: np.ndarray, out: np.ndarray
) -> None:
    for j, feature in enumerate(X.ids):
        x = np.float64(X.values[j])
        if len(fences):
            x = min(max(x, fences[feature, 0]), fences[feature, 1])
        if len(center):
            x -= center[feature]
        out[j] = min(max(x * scale[feature], -1e15), 1e15)  # finite, whatever a new row holds


@cpu_kernel
def _weigh_counts(
    X: Csr, scale: np.ndarray, bags: np.ndarray, length: float, squares: np.ndarray, out: np.ndarray
) -> None:
    """`squares` is zeros, with a place for each bag and a last one for `NO_BAG`."""
    for row in range(len(X.indptr) - 1):
        entries = range(X.indptr[row], X.indptr[row + 1])
        for j in entries:
            x, bag = np.float64(X.values[j]), bags[X.ids[j]] if len(bags) else 0
            x = x if bag == NO_BAG else np.copysign(np.sqrt(abs(x)), x)
            out[j] = min(max(x * scale[X.ids[j]], -1e15), 1e15)
            squares[bag] += np.float64(out[j]) ** 2
        last_bag, factor = NO_BAG, 1.0
        for j in entries:
            bag = bags[X.ids[j]] if len(bags) else 0
            if bag != last_bag:
                is_scaled = bag != NO_BAG and squares[bag] > 0
                last_bag, factor = bag, length / np.sqrt(squares[bag]) if is_scaled else 1.0
            out[j] *= factor
        squares[:] = 0


@cpu_kernel
def _add_by_feature(ids: np.ndarray, terms: np.ndarray, sums: np.ndarray) -> None:
    for j in range(len(ids)):
        sums[ids[j]] += terms[j]


def rows_with_each_feature(X: View, d: int) -> np.ndarray:
    """Float `[d]`, for rows whose ids are below `d`."""
    counts = np.zeros(d)
    for _, block in X.blocks():
        _add_by_feature(block.ids, np.ones(block.nnz), counts)
    return counts


def looks_like_counts(X: View, d: int) -> bool:
    """Whether the rows are non-negative and under 5% dense, as word counts are."""
    return X.nnz < 0.05 * len(X) * d and all(x.values.min(initial=0) >= 0 for _, x in X.blocks())


class Statistics:
    """What the weightings need to know about some training rows.

    Args:
        X: Rows with ids below `d`.
        classes: Each row's class index, for the weightings that compare classes.
        d: The number of features.
        bags: For a table, as in `Weighting`.
    """

    def __init__(
        self, X: View, classes: np.ndarray, d: int, bags: np.ndarray | None = None
    ) -> None:
        self._X, self._classes, self._d, self._bags = X, classes, d, bags

    def weighting(self, name: str) -> Weighting:
        """One of `WEIGHTINGS`. Each gives rows a mean square length of about 1."""
        return self._for_counts(*FOR_COUNTS[name]) if name in FOR_COUNTS else self._for_values(name)

    def _for_counts(self, idf_power: float, ratio_power: float) -> Weighting:
        n, is_seen = len(self._X), self._rows_with > 0
        scale = (np.log((1 + n) / (1 + self._rows_with)) + 1) ** idf_power * is_seen
        if ratio_power:
            scale *= self._log_count_ratio**ratio_power
        if self._bags is None:
            return Weighting(_NONE, (scale * self._unit_correction()).astype(np.float32), True)
        # Each of a table's texts counts as much as one of its other features.
        is_other = self._bags == NO_BAG
        length = (self._rows_with[is_other].sum() / n + self._bags.max() + 1) ** -0.5
        scale = np.where(is_other, length * is_seen, scale).astype(np.float32)
        return Weighting(_NONE, scale, True, bags=self._bags, bag_length=float(length))

    def _for_values(self, name: str) -> Weighting:
        n, rows_with, center = len(self._X), self._rows_with, _NONE
        clipped = Weighting(_NONE, np.ones(self._d, np.float32), False, self._fences)
        if name == "standard":
            # Centring a feature stores its zeros, so only those that are rarely zero are centred.
            is_centred = rows_with >= _NEARLY_ALL * n
            rows_with = np.where(is_centred, n, rows_with)
            zeros = (n - self._rows_with) * np.clip(0, *self._fences.T) if len(self._fences) else 0
            mean = (self._sums(clipped, 1) + zeros) / n
            center = np.where(is_centred, mean, 0).astype(np.float32)
            clipped = dataclasses.replace(clipped, center=center)
        size = np.sqrt(self._sums(clipped, 2) / np.maximum(rows_with, 1))
        scale = (rows_with > 0).astype(float)
        if name == "standard":
            np.divide(1, size, out=scale, where=size > 0)
        length = np.sqrt(np.sum((size * scale) ** 2 * rows_with) / n) or 1
        scale = np.minimum(scale / length, 1e38).astype(np.float32)
        return Weighting(center, scale, False, self._fences)

    def _sums(self, weighting: Weighting, power: int) -> np.ndarray:
        """For each feature, the sum of this power of its weighted values."""
        sums = np.zeros(self._d)
        for _, block in self._X.blocks():
            block = weighting(block)
            _add_by_feature(block.ids, block.values.astype(float) ** power, sums)
        return sums

    @functools.cached_property
    def _rows_with(self) -> np.ndarray:
        return rows_with_each_feature(self._X, self._d)

    @functools.cached_property
    def _sample(self) -> Csr:
        return self._X[:: max(1, self._X.nnz // _SAMPLE_NONZEROS)]

    @functools.cached_property
    def _is_binary(self) -> bool:
        return all((block.values == 1).all() for _, block in self._X.blocks())

    @functools.cached_property
    def _quantiles(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The features that the sample has often, and their nonzeros' 10% and 90% points."""
        X = self._sample
        values, counts = X.values[np.lexsort((X.values, X.ids))], np.bincount(X.ids)
        features = np.flatnonzero(counts >= _FEWEST_FOR_A_FENCE)
        ends, counts = np.cumsum(counts)[features], counts[features]
        return features, values[ends - counts + counts // 10], values[ends - 1 - counts // 10]

    @functools.cached_property
    def _fences(self) -> np.ndarray:
        """Bounds far outside each feature's usual values, which no single row can move."""
        if self._is_binary or not self._sample.nnz:
            return _NONE.reshape(0, 2)
        # A rare feature shows too little of itself, so it is bounded by all features' values.
        limit = _OTHER_UNITS * float(np.quantile(np.abs(self._sample.values), 0.9, method="lower"))
        fences = np.tile([-limit, limit], (self._d, 1))
        features, low, high = self._quantiles
        low, high = low.astype(float), high.astype(float)
        distance = _FENCE_DISTANCE * np.where(high > low, high - low, np.abs(high))
        fences[features] = np.c_[low - distance, high + distance]
        # Zero is a usual value of a feature that many rows lack.
        is_sparse = self._rows_with < _NEARLY_ALL * len(self._X)
        fences[is_sparse, 0] = np.minimum(fences[is_sparse, 0], 0)
        fences[is_sparse, 1] = np.maximum(fences[is_sparse, 1], 0)
        return np.clip(fences, -3e38, 3e38).astype(np.float32)

    def _unit_correction(self) -> np.ndarray:
        """Scales down a feature in other units among counts, such as a length in bytes."""
        correction = np.ones(self._d)
        if not self._is_binary and self._sample.nnz:
            features, low, high = self._quantiles
            sizes = np.maximum(np.abs(low), np.abs(high)) / np.median(np.abs(self._sample.values))
            correction[features] = np.where(sizes > _OTHER_UNITS, sizes, 1) ** -0.5
        return correction

    @functools.cached_property
    def _log_count_ratio(self) -> np.ndarray:
        """|log p(j | +) - log p(j | -)| of Wang and Manning (2012), or the classes' spread."""
        classes, total, squares = np.unique(self._classes), np.zeros(self._d), np.zeros(self._d)
        for label in classes:
            rows = self._X.subset(np.flatnonzero(self._classes == label))
            counts = rows_with_each_feature(rows, self._d)
            # Smoothing in proportion to a class's size, or rare features all favour small classes.
            counts += (counts.sum() + 1) * len(classes) / (self._X.nnz + 1)
            log_p = np.log(counts / counts.sum(), out=counts)
            total += log_p
            squares += log_p**2
        return 2 * np.sqrt(np.maximum(squares / len(classes) - (total / len(classes)) ** 2, 0))

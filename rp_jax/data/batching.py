"""Host rows to batches of a few fixed shapes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rp_jax.host.runtime import kernel
from rp_jax.sparse import Csr, GroupedRows, SparseRows, bucket, padded

_MOST_ROWS, _MOST_NONZEROS = 1024, 1 << 17  # of a batch for prediction


class Batch(NamedTuple):
    """Inputs, class indices, and each row's weight in the loss."""

    x: Any
    y: Any
    weight: Any


@kernel
def distinct_ids(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique(ids, return_inverse=True)` in order of first appearance, by hashing."""
    shift = 63
    while 1 << (64 - shift) < 2 * len(ids):
        shift -= 1
    table = np.full(1 << (64 - shift), -1, np.int32)
    distinct, inverse, count = np.empty_like(ids), np.empty(len(ids), np.int32), 0
    for i, feature in enumerate(ids):
        at = np.intp((np.uint64(feature) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(shift))
        while table[at] >= 0 and distinct[table[at]] != feature:
            at = (at + 1) & (len(table) - 1)
        if table[at] < 0:
            table[at], distinct[count] = count, feature
            count += 1
        inverse[i] = table[at]
    return distinct[:count], inverse


class Batches:
    """Shuffled training batches of equal size.

    The few rows left over sit the epoch out. Padding them to a batch would skew BatchNorm.

    Args:
        X: Dense `[n, d]` rows, or sparse ones.
        y: Class indices.
        weight: Each row's weight in the loss.
        d: The width of the rows.
        size: Rows in a batch, if there are that many.
        seed: With the epoch, it fixes the order.
    """

    def __init__(
        self,
        X: Csr | np.ndarray,
        y: np.ndarray,
        weight: np.ndarray,
        *,
        d: int,
        size: int,
        seed: int,
    ) -> None:
        self._X, self._y, self._weight = X, y.astype(np.int32), weight.astype(np.float32)
        self._shape, self._seed = (min(size, len(y)), d), seed
        if isinstance(X, Csr):
            # Room for nearly every batch. A larger one doubles it, and compiles once more.
            lengths, size = np.diff(X.indptr), self._shape[0]
            spread = 4.5 * lengths.std() * (size * (1 - size / len(y))) ** 0.5
            self._capacity = _rounded(size * lengths.mean() + spread)
            sample = [len(distinct_ids(X.take(rows).ids)[0]) for rows in self._order(0)[:16]]
            self._distinct = min(d, _rounded(1.03 * np.mean(sample) + 4.5 * np.std(sample)))

    def __len__(self) -> int:
        return len(self._y) // self._shape[0]

    def epoch(self, epoch: int) -> Iterator[Batch]:
        for rows in self._order(epoch):
            x = self._grouped(self._X.take(rows)) if isinstance(self._X, Csr) else self._X[rows]
            yield Batch(x, self._y[rows], self._weight[rows])

    def _order(self, epoch: int) -> np.ndarray:
        order = np.random.default_rng([self._seed, epoch]).permutation(len(self._y))
        return order[: len(self) * self._shape[0]].reshape(len(self), -1)

    def _grouped(self, X: Csr) -> GroupedRows:
        distinct, inverse = distinct_ids(X.ids)
        growth = max(bucket(X.nnz, self._capacity) // self._capacity,
                     bucket(len(distinct), self._distinct) // self._distinct)  # fmt: skip
        capacity, room = growth * self._capacity, growth * self._distinct
        x = SparseRows.pad(X, self._shape, capacity)
        groups: Any = (
            padded(distinct, room, self._shape[1], np.int32),
            padded(inverse, capacity, room),
        )
        return GroupedRows(x.rows, x.ids, x.values, x.shape, *groups)


def _rounded(size: float) -> int:
    """Up to a number with four significant bits, so that like data gives like shapes."""
    unit = 1 << max(int(size).bit_length() - 4, 4)
    return (int(size) // unit + 1) * unit


def in_order(X: Csr | np.ndarray, d: int) -> Iterator[tuple[Any, int]]:
    """Padded batches for prediction, each with its number of real rows."""
    if not isinstance(X, Csr):
        size = 1 if len(X) == 1 else min(bucket(len(X), 64), _MOST_ROWS)
        for start in range(0, len(X), size):
            yield padded(X[start : start + size], size, 0), min(size, len(X) - start)
        return
    # One shape for all of a large input: as many rows as nearly always fit the capacity.
    rows = 1 if X.n == 1 else min(bucket(X.n, 64), _MOST_ROWS)
    while rows > 64 and rows * X.nnz > 2 * _MOST_NONZEROS * X.n:
        rows //= 2
    capacity = min(bucket(X.nnz * min(rows, X.n) // max(X.n, 1), 1024), _MOST_NONZEROS)
    for span in X.spans(rows, capacity):
        part = X.between(span.start, span.stop)
        yield SparseRows.pad(part, (rows, d), bucket(part.nnz, capacity)), part.n

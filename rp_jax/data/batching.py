"""Host rows to batches of a few fixed shapes."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rp_jax.data.ids import distinct_ids
from rp_jax.sparse import Csr, GroupedRows, SparseRows, bucket, padded

_MOST_ROWS, _MOST_NONZEROS = 1024, 1 << 17  # of a batch for prediction


class Batch(NamedTuple):
    """Inputs, class indices, and each row's weight in the loss."""

    x: Any
    y: Any
    weight: Any


class Batches:
    """Shuffled training batches of equal size.

    The few rows left over sit the epoch out. Padding them to a batch would skew BatchNorm.

    Args:
        X: Dense `[n, d]` rows, or sparse ones.
        y: Class indices.
        weight: Each row's weight in the loss.
        d: The width of the rows.
        size: Rows in a batch, if there are that many.
        dropout: The share of sparse rows' nonzeros to leave out. Done here, it saves their work.
        seed: With the epoch, it fixes the order and the dropout.
    """

    def __init__(
        self,
        X: Csr | np.ndarray,
        y: np.ndarray,
        weight: np.ndarray,
        *,
        d: int,
        size: int,
        dropout: float = 0.0,
        seed: int,
    ) -> None:
        self._X, self._y, self._weight = X, y.astype(np.int32), weight.astype(np.float32)
        self._shape, self._dropout, self._seed = (min(size, len(y)), d), dropout, seed
        if isinstance(X, Csr):
            # Room for nearly every batch. A larger one doubles it, and compiles once more.
            lengths, size = (1 - dropout) * np.diff(X.indptr), self._shape[0]
            variance = lengths.var() * (1 - size / len(y)) + dropout * lengths.mean()
            self._capacity = rounded(size * lengths.mean() + 4.5 * (size * variance) ** 0.5)
            sample = [part.ids for _, part in itertools.islice(self._parts(0), 16)]
            share = sum(len(distinct_ids(ids)[0]) for ids in sample) / max(sum(map(len, sample)), 1)
            self._distinct = min(d, self._capacity, rounded(1.05 * share * self._capacity + 64))

    def __len__(self) -> int:
        return len(self._y) // self._shape[0]

    def epoch(self, epoch: int) -> Iterator[Batch]:
        for rows, x in self._parts(epoch):
            yield Batch(
                self._grouped(x) if isinstance(x, Csr) else x, self._y[rows], self._weight[rows]
            )

    def _parts(self, epoch: int) -> Iterator[tuple[np.ndarray, Any]]:
        rng = np.random.default_rng([self._seed, epoch])
        for rows in rng.permutation(len(self._y))[: len(self) * self._shape[0]].reshape(
            len(self), -1
        ):
            x = self._X.take(rows) if isinstance(self._X, Csr) else self._X[rows]
            if self._dropout and isinstance(x, Csr):
                x = x.keep(rng.random(x.nnz, np.float32) >= self._dropout)
                x.values[:] /= 1 - self._dropout
            yield rows, x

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


def rounded(size: float) -> int:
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

"""Host rows to batches of a few fixed shapes."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from rp_jax.core import hashing
from rp_jax.core.sparse import Csr, GroupedRows, SparseRows, bucket, padded
from rp_jax.cpu.runtime import THREADS, prefetch_map
from rp_jax.cpu.selection import keep_entries
from rp_jax.data.ids import distinct_ids
from rp_jax.data.view import View
from rp_jax.system import devices

_MOST_ROWS, _MOST_NONZEROS = 1024, 1 << 17  # of a batch for prediction
_THREADS = min(-(-THREADS // 2), 4)  # More only queue for the GIL.


class Source(Protocol):
    """Rows by number: a `View` gives sparse ones, and anything else an array."""

    def __len__(self) -> int: ...
    def __getitem__(self, rows: Any, /) -> Any: ...


class Batch(NamedTuple):
    """Inputs, class indices, and each row's weight in the loss."""

    x: Any
    y: Any
    weight: Any


class Batches:
    """Shuffled training batches of equal size, the same on any number of devices and hosts.

    The few rows left over sit the epoch out. Padding them to a batch would skew BatchNorm.

    Args:
        X: The rows.
        y: Class indices.
        weight: Each row's weight in the loss.
        d: The width of sparse rows.
        size: Rows in a batch, if there are that many.
        dropout: The share of sparse rows' nonzeros to leave out. Done here, it saves their work.
        seed: With the epoch, it fixes the order and the dropout.
    """

    def __init__(
        self,
        X: Source,
        y: np.ndarray,
        weight: np.ndarray,
        *,
        d: int,
        size: int,
        dropout: float = 0.0,
        seed: int,
    ) -> None:
        self._X, self._y, self._weight = X, np.asarray(y, np.int32), np.asarray(weight, np.float32)
        self._shape, self._dropout, self._seed = (min(size, len(y)), d), dropout, seed
        if isinstance(X, View) and devices.are_several():
            self._capacity = _usual_nonzeros(X, devices.host_shares(self._shape[0])[0].stop, 0)
        elif isinstance(X, View):
            self._capacity = _usual_nonzeros(X, self._shape[0], dropout)
            sample = [self._read(rows, 0).ids for rows in self._order(0)[:16]]
            share = sum(len(distinct_ids(ids)[0]) for ids in sample) / max(sum(map(len, sample)), 1)
            self._distinct = min(
                d, self._capacity, round_up_size(1.05 * share * self._capacity + 64)
            )

    def __len__(self) -> int:
        return len(self._y) // self._shape[0]

    def epoch(self, epoch: int, start: int = 0) -> Iterator[Batch]:
        """The epoch's batches from number `start` on, prepared while the device computes.

        The step passes each through `join_host_shares`.
        """
        return prefetch_map(
            lambda rows: self._batch(rows, epoch), self._order(epoch)[start:], _THREADS
        )

    def _batch(self, rows: np.ndarray, epoch: int) -> Batch:
        labels = self._y[rows], self._weight[rows]
        if devices.are_several():
            return Batch(devices.divided(self._share(rows, epoch)), *devices.replicated(labels))
        x = self._read(rows, epoch)
        batch = Batch(self._grouped(x) if isinstance(x, Csr) else x, *labels)
        return batch if jax.default_backend() == "cpu" else jax.device_put(batch)

    def _order(self, epoch: int) -> np.ndarray:
        order = np.random.default_rng([self._seed, epoch]).permutation(len(self._y))
        return order[: len(self) * self._shape[0]].reshape(len(self), -1)

    def _read(self, rows: np.ndarray, epoch: int) -> Any:
        x = self._X[rows]
        if not (self._dropout and isinstance(x, Csr)):
            return x
        # By hash, so that it depends neither on the batches before nor on who reads the row.
        words: Any = [np.array(a, np.uint32) for a in ([self._seed, epoch], rows, [0])]
        key: Any = [np.repeat(word, np.diff(x.indptr)) for word in hashing.row_key(*words)]
        ids: Any = x.ids.astype(np.uint32)
        x = keep_entries(x, np.asarray(hashing.bits(key, ids)) >= int(self._dropout * 2**32))
        x.values[:] /= 1 - self._dropout
        return x

    def _grouped(self, X: Csr) -> GroupedRows:
        """Room for nearly every batch. A larger one doubles it, and compiles once more."""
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

    def _share(self, rows: np.ndarray, epoch: int) -> Any:
        """This host's rows of a batch, padded to a size on which all hosts agree unasked."""
        shares = devices.host_shares(len(rows))
        mine = shares[jax.process_index()]
        x = self._read(rows[mine], epoch)
        if not isinstance(self._X, View):
            return padded(x, mine.stop - mine.start, 0)
        most = max(int(self._X.lengths(rows[share]).sum()) for share in shares)
        capacity = bucket(most, self._capacity + -self._capacity % jax.local_device_count())
        share = SparseRows.pad(x, self._shape, capacity)
        return share.replace(rows=np.minimum(share.rows + mine.start, len(rows)))  # type: ignore[attr-defined]


def join_host_shares(batch: Batch) -> Batch:
    """Under `jit`, makes one batch of the hosts' shares. Only its nonzeros cross the network.

    Each share keeps its padding, so sparse rows ascend only within a share.
    """
    if not devices.are_several():
        return batch
    if isinstance(batch.x, SparseRows):
        x = devices.keep_whole(batch.x)
        room, d = min(len(x.ids), x.shape[1] + 1), x.shape[1]
        distinct, inverse = jnp.unique(x.ids, return_inverse=True, size=room, fill_value=d)
        x = GroupedRows(x.rows, x.ids, x.values, x.shape, *devices.keep_whole((distinct, inverse)))
    else:
        x = devices.keep_divided(batch.x[: len(batch.y)])
    return Batch(x, *devices.keep_divided((batch.y, batch.weight)))


def _usual_nonzeros(X: View, size: int, dropout: float) -> int:
    """What all but a few in a million batches of `size` rows stay within."""
    lengths = (1 - dropout) * X.lengths()
    variance = lengths.var() * max(1 - size / len(X), 0) + dropout * lengths.mean()
    return round_up_size(size * lengths.mean() + 4.5 * (size * variance) ** 0.5)


def round_up_size(size: float) -> int:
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

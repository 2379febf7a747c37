"""Host rows to batches of a few fixed shapes."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from rp_jax.core import hashing
from rp_jax.core.errors import InputError
from rp_jax.core.sparse import Csr, GroupedRows, SparseRows, bucket, padded
from rp_jax.cpu.runtime import THREADS, prefetch_map
from rp_jax.cpu.selection import keep_entries
from rp_jax.data.ids import distinct_ids
from rp_jax.data.view import View
from rp_jax.system import devices

_MOST_ROWS, _MOST_NONZEROS = 1024, 1 << 17  # of a batch for prediction
_GROWTH = 4  # from one capacity to the next, each of which compiles the step once more
_THREADS = min(-(-THREADS // 2), 4)  # More only queue for the GIL.


class Source(Protocol):
    """Rows by number: a `View` gives sparse ones, and anything else an array."""

    def __len__(self) -> int: ...
    def __getitem__(self, rows: Any, /) -> Any: ...


class Batch(NamedTuple):
    """Inputs, targets, and each row's weight in the loss."""

    x: Any
    y: Any
    weight: Any


class Capacity(NamedTuple):
    """How many nonzeros, and how many distinct ids, a batch of sparse rows is padded to."""

    nonzeros: int
    distinct: int


class Batches:
    """Shuffled training batches of equal size, the same on any number of devices and hosts.

    The few rows left over sit the epoch out. Padding them to a batch would skew BatchNorm.

    Args:
        X: A source of rows, or a dict or tuple of them. A batch's `x` has the same structure, with
            `GroupedRows` for each `View` and an array for any other source.
        y: The targets, of any shape, or a dict or tuple of them. They become 32-bit, as in JAX.
        weight: Each row's weight in the loss.
        d: The width of sparse rows: one number, or one for each source in the structure of `X`.
        size: Rows in a batch, if there are that many.
        dropout: The share of sparse rows' nonzeros to leave out, given as `d` is. Done here, it
            saves their work. Each source draws its own.
        seed: With the epoch, it fixes the order and the dropout.
        padded_like: Batches of like rows, such as another fold's. These take their shapes, so that
            an equal network does not compile again.
    """

    def __init__(
        self,
        X: Any,
        y: Any,
        weight: np.ndarray,
        *,
        d: Any = 0,
        size: int,
        dropout: Any = 0.0,
        seed: int,
        padded_like: "Batches | None" = None,
    ) -> None:
        self._y, self._weight = jax.tree.map(as_device_type, y), np.asarray(weight, np.float32)
        self._size, self._seed = min(size, len(weight)), seed
        sources, self._structure = jax.tree.flatten(X)
        widths, dropouts = (jax.tree.leaves(jax.tree.broadcast(each, X)) for each in (d, dropout))
        order = self._order(0)
        self._inputs: list[_DenseInput | _SparseInput] = []
        for number, source in enumerate(sources):
            if not isinstance(source, View):
                self._inputs.append(_DenseInput(source))
                continue
            shape = self._size, widths[number]
            sparse = _SparseInput(source, shape, dropouts[number], seed, number)
            other = padded_like._inputs[number] if padded_like else None
            sparse.capacity = other.capacity if other else sparse.usual_capacity(order)
            self._inputs.append(sparse)

    def __len__(self) -> int:
        return len(self._weight) // self._size

    def epoch(self, epoch: int, start: int = 0) -> Iterator[Batch]:
        """The epoch's batches from number `start` on, prepared while the device computes.

        The step passes each through `join_host_shares`.
        """
        return prefetch_map(
            lambda rows: self._batch(rows, epoch), self._order(epoch)[start:], _THREADS
        )

    def _batch(self, rows: np.ndarray, epoch: int) -> Batch:
        labels = jax.tree.map(lambda y: y[rows], self._y), self._weight[rows]
        if devices.are_several():
            x = self._structure.unflatten([each.host_share(rows, epoch) for each in self._inputs])
            return Batch(devices.divided(x), *devices.replicated(labels))
        x = self._structure.unflatten([each.batch(rows, epoch) for each in self._inputs])
        batch = Batch(x, *labels)
        return batch if jax.default_backend() == "cpu" else jax.device_put(batch)

    def _order(self, epoch: int) -> np.ndarray:
        order = np.random.default_rng([self._seed, epoch]).permutation(len(self._weight))
        return order[: len(self) * self._size].reshape(len(self), -1)


def as_device_type(values: Any) -> np.ndarray:
    """`values` in the type that JAX would give them. Integers that would wrap are refused."""
    values = np.asarray(values)
    converted = values.astype(jax.dtypes.canonicalize_dtype(values.dtype), copy=False)
    if values.dtype.kind in "iu" and converted is not values and (converted != values).any():
        raise InputError(f"{values[converted != values][0]} does not fit JAX's 32-bit integers")
    return converted


class _DenseInput:
    """Batches of a source that gives arrays."""

    capacity = Capacity(0, 0)

    def __init__(self, source: Source) -> None:
        self._source = source

    def batch(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        return as_device_type(self._source[rows])

    def host_share(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        """This host's rows of a batch, padded to the size of every host's."""
        mine = devices.host_shares(len(rows))[jax.process_index()]
        return padded(self.batch(rows[mine], epoch), mine.stop - mine.start, 0)


@dataclasses.dataclass
class _SparseInput:
    """Batches of a `View`, of `shape`. `number` tells it from the model's other inputs."""

    source: View
    shape: tuple[int, int]
    dropout: float
    seed: int
    number: int
    capacity: Capacity = dataclasses.field(init=False)

    def usual_capacity(self, order: np.ndarray) -> Capacity:
        """What nearly all batches fit. `order` is `[batches, size]`, the rows of some epoch."""
        if devices.are_several():  # Hosts agree on a share's size before any dropout.
            share = devices.host_shares(self.shape[0])[0]
            return Capacity(_usual_nonzeros(self.source, order[:, share], 0), 0)
        nonzeros = _usual_nonzeros(self.source, order, self.dropout)
        sample = (self._read(rows, 0).ids for rows in order[:9])
        share = np.median([len(distinct_ids(ids)[0]) / max(len(ids), 1) for ids in sample])
        return Capacity(nonzeros, min(nonzeros, round_up_size(1.05 * share * nonzeros + 64)))

    def batch(self, rows: np.ndarray, epoch: int) -> GroupedRows:
        X, d = self._read(rows, epoch), self.shape[1]
        distinct, inverse = distinct_ids(X.ids)
        capacity = self._capacity_for(X.nnz, len(distinct))
        x = SparseRows.pad(X, self.shape, capacity.nonzeros)
        groups: Any = (
            padded(distinct, capacity.distinct, d, np.int32),
            padded(inverse, capacity.nonzeros, capacity.distinct),
        )
        return GroupedRows(x.rows, x.ids, x.values, x.shape, *groups)

    def host_share(self, rows: np.ndarray, epoch: int) -> SparseRows:
        """This host's rows of a batch, padded to a size that every host works out alike."""
        shares = devices.host_shares(len(rows))
        mine = shares[jax.process_index()]
        most = max(int(self.source.lengths(rows[share]).sum()) for share in shares)
        capacity = self._capacity_for(most, 0).nonzeros
        capacity += -capacity % jax.local_device_count()
        x = SparseRows.pad(self._read(rows[mine], epoch), self.shape, capacity)
        in_batch: Any = np.minimum(x.rows + mine.start, len(rows))
        return SparseRows(in_batch, x.ids, x.values, x.shape)

    def _capacity_for(self, nonzeros: int, distinct: int) -> Capacity:
        """The usual capacity, or for a rare larger batch one of a few larger ones."""
        capacity = self.capacity
        while nonzeros > capacity.nonzeros or distinct > capacity.distinct:
            larger = _GROWTH * capacity.nonzeros
            if nonzeros <= self._most_nonzeros:
                larger = min(larger, self._most_nonzeros)
            capacity = Capacity(larger, larger)
        return Capacity(capacity.nonzeros, min(capacity.distinct, self.shape[1]))

    @functools.cached_property
    def _most_nonzeros(self) -> int:
        """A bound for any batch: the longest rows together."""
        size = self.shape[0]
        return round_up_size(np.partition(self.source.lengths(), -size)[-size:].sum())

    def _read(self, rows: np.ndarray, epoch: int) -> Csr:
        X = self.source[rows]
        if not self.dropout:
            return X
        # By hash, so that it depends neither on the batches before nor on who reads the row.
        words: Any = [np.array(a, np.uint32) for a in ([self.seed, epoch], rows, [self.number])]
        key: Any = [np.repeat(word, np.diff(X.indptr)) for word in hashing.row_key(*words)]
        ids: Any = X.ids.astype(np.uint32)
        X = keep_entries(X, np.asarray(hashing.bits(key, ids)) >= int(self.dropout * 2**32))
        return X._replace(values=X.values / np.float32(1 - self.dropout))


def join_host_shares(batch: Batch) -> Batch:
    """Under `jit`, makes one batch of the hosts' shares. Only its nonzeros cross the network."""
    if not devices.are_several():
        return batch

    def join(x: Any) -> Any:
        if not isinstance(x, SparseRows):
            return devices.keep_divided(x[: len(batch.weight)])
        # Each share keeps its padding, so sparse rows ascend only within a share.
        x = devices.keep_whole(x)
        most, d = min(len(x.ids), x.shape[1] + 1), x.shape[1]
        distinct, inverse = jnp.unique(x.ids, return_inverse=True, size=most, fill_value=d)
        return GroupedRows(
            x.rows, x.ids, x.values, x.shape, *devices.keep_whole((distinct, inverse))
        )

    x = jax.tree.map(join, batch.x, is_leaf=lambda node: isinstance(node, SparseRows))
    return Batch(x, *devices.keep_divided((batch.y, batch.weight)))


def _usual_nonzeros(X: View, order: np.ndarray, dropout: float) -> int:
    """What nearly all batches like the `[batches, size]` rows of `order` stay within."""
    size, lengths = order.shape[1], (1 - dropout) * X.lengths()
    variance = lengths.var() * max(1 - size / len(X), 0) + dropout * lengths.mean()
    nearly_all = size * lengths.mean() + 4.5 * (size * variance) ** 0.5
    # A few very long rows would make every batch pay for them. Their batches get another shape.
    median = float(np.median(lengths[order].sum(axis=1)))
    return round_up_size(nearly_all if nearly_all <= 2 * median + 256 else 1.5 * median)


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

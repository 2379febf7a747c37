"""One input of a model, dense or sparse: reading its rows, and padding them to a few shapes."""

import dataclasses
import functools
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from rp_jax.core import hashing
from rp_jax.core.errors import InputError
from rp_jax.core.sparse import Csr, GroupedRows, SparseRows, padded
from rp_jax.cpu.selection import keep_entries
from rp_jax.data.ids import distinct_ids
from rp_jax.data.view import View
from rp_jax.system import devices

_GROWTH = 4  # from one capacity to the next, each of which compiles the step once more


class Source(Protocol):
    """Rows by number: a `View` gives sparse ones, and anything else an array."""

    def __len__(self) -> int: ...
    def __getitem__(self, rows: Any, /) -> Any: ...


class Capacity(NamedTuple):
    """How many nonzeros, and how many distinct ids, a batch of sparse rows is padded to."""

    nonzeros: int
    distinct: int


def as_device_type(values: Any) -> np.ndarray:
    """`values` in the type that JAX would give them. Integers that would wrap are refused."""
    values = np.asarray(values)
    converted = values.astype(jax.dtypes.canonicalize_dtype(values.dtype), copy=False)
    if values.dtype.kind in "iu" and converted is not values and (converted != values).any():
        raise InputError(f"{values[converted != values][0]} does not fit JAX's 32-bit integers")
    return converted


class DenseInput:
    """Batches of `size` rows from a source that gives arrays. `like` lends its shapes."""

    def __init__(self, source: Source, size: int, like: Any = None) -> None:
        self._source = source
        row_bytes = as_device_type(source[np.arange(1)]).nbytes
        self.padded_length = round_up_size(len(source))
        if like is not None and len(source) <= like.padded_length:
            self.padded_length = like.padded_length
        self.stays_on_device = isinstance(source, np.ndarray) and devices.can_keep(
            row_bytes * self.padded_length
        )
        self.batch_bytes = size * (4 if self.stays_on_device else row_bytes)

    def on_device(self) -> jax.Array:
        return jax.device_put(padded(as_device_type(self._source), self.padded_length, 0))

    def batches(self, order: np.ndarray, epoch: int) -> list[np.ndarray]:
        """A batch for each line of the `[batches, size]` rows in `order`."""
        return np.split(as_device_type(self._source[order.ravel()]), len(order))

    def is_usual(self, x: np.ndarray) -> bool:
        return True

    def host_share(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        """This host's rows of a batch, padded to the size of every host's."""
        mine = devices.host_shares(len(rows))[jax.process_index()]
        return padded(as_device_type(self._source[rows[mine]]), mine.stop - mine.start, 0)


@dataclasses.dataclass
class SparseInput:
    """Batches of a `View`, of `shape`. `number` tells it from the model's other inputs."""

    source: View
    shape: tuple[int, int]
    dropout: float
    seed: int
    number: int
    capacity: Capacity = dataclasses.field(init=False)

    stays_on_device = False  # A CPU finds a batch's distinct ids by hashing, where XLA must sort.

    @property
    def batch_bytes(self) -> int:
        return 16 * self.capacity.nonzeros + 4 * self.capacity.distinct

    def usual_capacity(self, order: np.ndarray) -> Capacity:
        """What nearly all batches fit. `order` is `[batches, size]`, the rows of some epoch."""
        if devices.are_several():  # Hosts agree on a share's size before any dropout.
            share = devices.host_shares(self.shape[0])[0]
            return Capacity(_usual_nonzeros(self.source, order[:, share], 0), 0)
        nonzeros = _usual_nonzeros(self.source, order, self.dropout)
        sample = (self._read(rows, 0).ids for rows in order[:9])
        share = np.median([len(distinct_ids(ids)[0]) / max(len(ids), 1) for ids in sample])
        return Capacity(nonzeros, min(nonzeros, round_up_size(1.05 * share * nonzeros + 64)))

    def batches(self, order: np.ndarray, epoch: int) -> list[GroupedRows]:
        """A batch for each line of the `[batches, size]` rows in `order`."""
        X, size = self._read(order.ravel(), epoch), order.shape[1]
        return [self._grouped(X.between(i, i + size).trimmed()) for i in range(0, X.n, size)]

    def is_usual(self, x: GroupedRows) -> bool:
        """Whether a batch has the shapes that nearly all have."""
        return (len(x.ids), len(x.distinct)) == self._capacity_for(0, 0)

    def _grouped(self, X: Csr) -> GroupedRows:
        d = self.shape[1]
        distinct, inverse = distinct_ids(X.ids)
        capacity = self._capacity_for(X.nnz, len(distinct))
        x = SparseRows.pad(X, (X.n, d), capacity.nonzeros)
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

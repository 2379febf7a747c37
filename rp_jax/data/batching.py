"""Rows in memory or on disk, as batches of a few fixed shapes."""

import functools
import itertools
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from rp_jax.core.sparse import Csr, GroupedRows, SparseRows, bucket, padded
from rp_jax.cpu.runtime import THREADS, prefetch_map
from rp_jax.data.batch_inputs import DenseInput, Source, SparseInput, as_device_type, round_up_size
from rp_jax.data.view import View
from rp_jax.system import devices

__all__ = ["Batch", "Batches", "Chunk", "Source", "in_order", "join_host_shares", "round_up_size"]

_MOST_ROWS, _MOST_NONZEROS = 1024, 1 << 17  # of a batch for prediction
_MOST_BATCHES, _MOST_BYTES = 32, 1 << 22  # of a chunk
_THREADS = min(-(-THREADS // 2), 4)  # More only queue for the GIL.

_Part = tuple[np.ndarray, int]  # `[batches, size]` row numbers, and their epoch


class Batch(NamedTuple):
    """Inputs, targets, and each row's weight in the loss."""

    x: Any
    y: Any
    weight: Any


class RowsOnDevice(NamedTuple):
    """Stands for `source[rows]` in a chunk, when the whole source is on the device."""

    source: Any
    rows: Any


@struct.dataclass
class Chunk:
    """Batches that go to the device together: several along a new first axis, or else one."""

    batches: Batch
    is_stacked: bool = struct.field(pytree_node=False)

    def batch(self, number: Any) -> Batch:
        """Under `jit`, one of the batches."""

        def pick(node: Any) -> Any:
            if isinstance(node, RowsOnDevice):
                return node.source.at[pick(node.rows)].get(mode="clip")
            return node[number] if self.is_stacked else node

        return jax.tree.map(pick, self.batches, is_leaf=lambda node: isinstance(node, RowsOnDevice))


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
        self._inputs: list[DenseInput | SparseInput] = []
        for number, source in enumerate(sources):
            like: Any = padded_like._inputs[number] if padded_like else None
            if isinstance(source, View):
                shape = self._size, widths[number]
                sparse = SparseInput(source, shape, dropouts[number], seed, number)
                sparse.capacity = like.capacity if like else sparse.usual_capacity(self._order(0))
                self._inputs.append(sparse)
            else:
                self._inputs.append(DenseInput(source, self._size, like))
        label_bytes = sum(y[: self._size].nbytes for y in jax.tree.leaves((self._y, self._weight)))
        batch_bytes = label_bytes + sum(each.batch_bytes for each in self._inputs)
        # Hosts exchange each batch, so several devices take them one at a time.
        fitting = 1 if devices.are_several() else min(_MOST_BYTES // batch_bytes, _MOST_BATCHES)
        self._chunk_length = 1 << (max(fitting, 1).bit_length() - 1)

    def __len__(self) -> int:
        return len(self._weight) // self._size

    def epochs(self, epochs: range) -> Iterator[Batch]:
        """The batches of these epochs, prepared while the caller computes."""
        parts = self._parts(epochs, 0)
        return itertools.chain.from_iterable(prefetch_map(self._batches, parts, _THREADS))

    def unshuffled(self) -> Iterator[Batch]:
        """Every row in order, so the last batch may be smaller."""
        rows = np.arange(len(self._weight))
        for start in range(0, len(rows), self._size):
            yield from self._batches((rows[None, start : start + self._size], 0))

    def chunks(self, epochs: range, start: int = 0) -> Generator[tuple[Chunk, int]]:
        """The same batches as `epochs` gives, on the device, from the first epoch's batch `start`.

        Each chunk comes with its number of batches, and lies within one epoch. The step passes
        each batch through `join_host_shares`.
        """
        kept = [each.on_device() if each.stays_on_device else None for each in self._inputs]  # type: ignore[union-attr]
        prepare = self._divided if devices.are_several() else functools.partial(self._chunks, kept)
        for chunks in prefetch_map(prepare, self._parts(epochs, start), _THREADS):
            yield from chunks

    def _order(self, epoch: int) -> np.ndarray:
        """`[batches, size]` row numbers."""
        order = np.random.default_rng([self._seed, epoch]).permutation(len(self._weight))
        return order[: len(self) * self._size].reshape(len(self), -1)

    def _parts(self, epochs: range, start: int) -> Iterator[_Part]:
        for epoch in epochs:
            order = self._order(epoch)
            for first in range(start if epoch == epochs[0] else 0, len(order), self._chunk_length):
                yield order[first : first + self._chunk_length], epoch

    def _batch(self, inputs: Any, rows: np.ndarray) -> Batch:
        y = jax.tree.map(lambda y: y[rows], self._y)
        return Batch(jax.tree.unflatten(self._structure, inputs), y, self._weight[rows])

    def _batches(self, part: _Part) -> list[Batch]:
        by_batch = zip(*(each.batches(*part) for each in self._inputs), strict=True)
        return list(map(self._batch, by_batch, part[0]))

    def _divided(self, part: _Part) -> list[tuple[Chunk, int]]:
        """One batch, of which this host reads its share."""
        (rows,), epoch = part
        x, *labels = self._batch([each.host_share(rows, epoch) for each in self._inputs], rows)
        return [(Chunk(Batch(devices.divided(x), *devices.replicated(labels)), False), 1)]

    def _chunks(self, kept: list[Any], part: _Part) -> list[tuple[Chunk, int]]:
        """Stacks the batches that have the usual shapes. Any other is a chunk by itself."""
        order, epoch = part
        # An input that is kept on the device needs only its rows' numbers.
        by_input: list[Any] = [
            each.batches(order, epoch) if source is None else order.astype(np.int32)
            for each, source in zip(self._inputs, kept, strict=True)
        ]

        def is_stackable(number: int) -> bool:
            pairs = zip(self._inputs, by_input, strict=True)
            return self._chunk_length > 1 and all(each.is_usual(x[number]) for each, x in pairs)

        def chunk_of(numbers: list[int], is_stacked: bool) -> tuple[Chunk, int]:
            # The last batch fills a stack up to its fixed length. No step is taken on the copies.
            filled = numbers + numbers[-1:] * (self._chunk_length - len(numbers))
            inputs = []
            for x, source in zip(by_input, kept, strict=True):
                one = jax.tree.map(_stack, *(x[i] for i in filled)) if is_stacked else x[numbers[0]]
                inputs.append(one if source is None else RowsOnDevice(source, one))
            batches = self._batch(inputs, order[filled if is_stacked else numbers[0]])
            return Chunk(jax.device_put(batches), is_stacked), len(numbers)

        chunks = []
        for is_stacked, run in itertools.groupby(range(len(order)), is_stackable):
            numbers = list(run)
            groups = [numbers] if is_stacked else [[number] for number in numbers]
            chunks += [chunk_of(group, is_stacked) for group in groups]
        return chunks


def _stack(*arrays: np.ndarray) -> np.ndarray:
    return np.stack(arrays)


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

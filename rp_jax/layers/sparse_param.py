"""Tables of weights of which a batch reads few rows, and the one way to read those rows.

A layer reads its rows with `used_rows`, which is normally a plain gather. A lazy training step
(`rp_jax.training.lazy`) intercepts these reads, and then differentiates and updates only the rows
that were read, so that its cost does not grow with the table.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import jax.numpy as jnp
from flax import nnx
from jax import Array

from rp_jax.core.sparse import SparseRows

# A batch with at most this many cells (rows × table rows) for each nonzero is multiplied densely.
_NEARLY_DENSE = 8

Reader = Callable[[Array, Array, bool], Array]
"""`(table, rows, whether they are distinct)` to those rows of the table."""


class SparseParam(nnx.Param):
    """Weights of which a batch touches few rows. To Optax it is a `Param` like any other."""

    def lookup(self, ids: Array) -> Array:
        """`[*ids.shape, ...]`: the rows at `ids`, which may repeat. Out of range gives zeros."""
        rows = used_rows(self, jnp.ravel(ids), distinct=False)
        return rows.reshape(*ids.shape, *rows.shape[1:])


def gather_rows(table: Array, rows: Array) -> Array:
    """`table[rows]`, with zeros for rows that are negative or past the end."""
    return jnp.asarray(table).at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def dense_if_quicker(x: SparseRows, values: Array, places: Array, table: Array) -> Array | None:
    """`[n, len(table)]` with the batch's `values` at their `places`, unless it is too sparse."""
    n = x.shape[0]
    if n * len(table) > _NEARLY_DENSE * len(values):
        return None
    return jnp.zeros((n, len(table)), table.dtype).at[x.rows, places].add(values, mode="drop")


_reader: contextvars.ContextVar[Reader | None] = contextvars.ContextVar("reader", default=None)


def used_rows(param: nnx.Param, rows: Array, *, distinct: bool = True) -> Array:
    """The rows of a table that this batch uses.

    A model may read a table any number of times. If it also reads it in another way, or under a
    transform of its own such as `vmap`, training is still right but updates the whole table.

    Args:
        param: The `[d, ...]` table.
        rows: int32 `[m]`. Rows out of range give zeros, and so serve as padding.
        distinct: A promise that no row in range appears twice. It saves a lazy step a sort.

    Returns:
        `[m, ...]`.
    """
    table, reader = param.get_value(), _reader.get()
    return gather_rows(table, rows) if reader is None else reader(table, rows, distinct)


@contextlib.contextmanager
def reading_with(reader: Reader) -> Iterator[None]:
    """Sends every `used_rows` in the block to `reader`."""
    token = _reader.set(reader)
    try:
        yield
    finally:
        _reader.reset(token)

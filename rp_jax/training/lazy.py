"""Lazy updates: the gradient and the optimizer see only the table rows that a batch reads.

The loss is traced twice. The first trace notes which rows each `used_rows` asks for; XLA discards
the rest of it. The second is given copies of those rows in place of the tables, and is
differentiated with respect to the copies.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.extend.core
import jax.numpy as jnp
from flax import nnx
from jax import Array

from rp_jax.layers.sparse_param import Reader, SparseParam, gather_rows, reading_with

Rows = dict[tuple[Any, ...], Array | None]
"""For the key path of each array of weights, its distinct rows in use, or `None` for all."""


class _Reads(NamedTuple):
    """A table's distinct rows in use, and where among them each read finds its own."""

    rows: Array
    places: list[Array | None]  # `None` stands for all of `rows`, in order.


def value_and_grad(
    loss_of: Callable[[nnx.State], tuple[Array, Any]], weights: nnx.State, *, lazy: bool = True
) -> tuple[tuple[Array, Any], nnx.State, Rows]:
    """As `jax.value_and_grad(loss_of, has_aux=True)(weights)`, but with few rows for each table.

    Returns:
        The result of `loss_of`, the gradient, and the rows that the gradient is for.
    """
    paths = [path for path, _ in jax.tree.leaves_with_path(weights)]
    arrays, structure = jax.tree.flatten(weights)
    tables = {i: arrays[i] for i in _table_numbers(weights)} if lazy else {}

    def loss_with(replaced: dict[int, Array]) -> tuple[Array, Any]:
        return loss_of(
            jax.tree.unflatten(structure, [replaced.get(i, x) for i, x in enumerate(arrays)])
        )

    reads = _find_reads(loss_with, tables) if tables else {}

    def loss_of_copies(copies: list[Array]) -> tuple[Array, Any]:
        places = {i: iter(read.places) for i, read in reads.items()}

        def from_copy(i: int, *_: Any) -> Array:
            place = next(places[i])
            return copies[i] if place is None else gather_rows(copies[i], place)

        with reading_with(_intercepting({i: tables[i] for i in reads}, from_copy)):
            return loss_with({i: copy for i, copy in enumerate(copies) if i not in reads})

    copies = [gather_rows(x, reads[i].rows) if i in reads else x for i, x in enumerate(arrays)]
    result, gradient = jax.value_and_grad(loss_of_copies, has_aux=True)(copies)
    rows = {path: reads[i].rows if i in reads else None for i, path in enumerate(paths)}
    return result, jax.tree.unflatten(structure, gradient), rows


def _table_numbers(weights: nnx.State) -> list[int]:
    """The places of the `SparseParam`s among the leaves of `weights`."""
    variables = jax.tree.leaves(weights, is_leaf=lambda node: isinstance(node, nnx.Variable))
    is_table = [isinstance(v, SparseParam) for v in variables for _ in jax.tree.leaves(v)]
    return [i for i, yes in enumerate(is_table) if yes]


def _intercepting(tables: dict[int, Array], read: Callable[[int, Array, bool], Array]) -> Reader:
    """A reader that sends reads of `tables` to `read`, with the table's number."""
    numbers = {id(table): i for i, table in tables.items()}
    trace = jax.extend.core.get_opaque_trace_state()

    def reader(table: Array, rows: Array, distinct: bool) -> Array:
        # Rows that were computed under a transform of the model's own cannot leave it.
        if id(table) in numbers and jax.extend.core.get_opaque_trace_state() == trace:
            return read(numbers[id(table)], rows, distinct)
        return gather_rows(table, rows)

    return reader


def _find_reads(
    loss_with: Callable[[dict[int, Array]], Any], tables: dict[int, Array]
) -> dict[int, _Reads]:
    """The reads of each table that the loss touches through `used_rows` alone."""
    promised = dict.fromkeys(tables, True)

    def rows_asked_for(stand_ins: dict[int, Array]) -> dict[int, list[Array]]:
        asked: dict[int, list[Array]] = {i: [] for i in tables}

        def note(i: int, rows: Array, distinct: bool) -> Array:
            asked[i].append(jnp.asarray(rows))
            promised[i] &= distinct
            return gather_rows(tables[i], rows)

        with reading_with(_intercepting(stand_ins, note)):
            loss_with(stand_ins)
        return asked

    traced, shapes = jax.make_jaxpr(rows_asked_for, return_shape=True)(tables)
    outputs = jax.extend.core.jaxpr_as_fun(traced)(*jax.tree.leaves(tables))
    asked = jax.tree.unflatten(jax.tree.structure(shapes), outputs)
    # `note` never touches a stand-in, so any operation on one is some other use of the table.
    operands = {id(operand) for equation in traced.eqns for operand in equation.invars}
    return {
        i: _merged(asked[i], promised[i], len(tables[i]))
        for i, stand_in in zip(sorted(tables), traced.jaxpr.invars, strict=True)
        if id(stand_in) not in operands
    }


def _merged(asked: list[Array], are_distinct: bool, size: int) -> _Reads:
    """One list of distinct rows for all reads of a table that has `size` rows."""
    if not asked:
        return _Reads(jnp.zeros(0, jnp.int32), [])
    if len(asked) == 1 and are_distinct:
        return _Reads(asked[0], [None])
    joined = jnp.concatenate([rows.astype(jnp.int32) for rows in asked])
    joined = jnp.where((joined >= 0) & (joined < size), joined, size)
    most = min(len(joined), size + 1)
    rows, inverse = jnp.unique(joined, return_inverse=True, size=most, fill_value=size)
    places: list[Array | None] = []
    for read in asked:
        places.append(inverse[: len(read)])
        inverse = inverse[len(read) :]
    return _Reads(rows, places)


def rows_at(path: tuple[Any, ...], rows: Rows) -> Array | None:
    """The rows in use of the weights, or of their optimizer's state, at `path` in some pytree.

    Optax keeps its state in copies of the weights' tree, so such a path ends in the weights' own.
    """
    endings = (path[start:] for start in range(len(path)))
    return next((rows[ending] for ending in endings if ending in rows), None)


def take_rows(tree: Any, rows: Rows) -> Any:
    """Weights and their optimizer's state, with each table cut down to its rows in use."""

    def take(path: tuple[Any, ...], whole: Array) -> Array:
        used = rows_at(path, rows)
        return whole if used is None else gather_rows(whole, used)

    return jax.tree.map_with_path(take, tree)


def put_rows(tree: Any, rows: Rows, new: Any) -> Any:
    """The inverse of `take_rows`. Rows out of range are dropped."""

    def put(path: tuple[Any, ...], whole: Array, part: Array) -> Array:
        used = rows_at(path, rows)
        if used is None:
            return part
        return whole.at[used].set(part, mode="drop", wrap_negative_indices=False)

    return jax.tree.map_with_path(put, tree, new)

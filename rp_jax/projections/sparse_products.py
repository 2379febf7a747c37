"""Sparse rows times a dense R in JAX, where R is made a part at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rp_jax.core.blocks import BLOCK
from rp_jax.core.sparse import SparseRows
from rp_jax.projections.loops import fold_blocks

STRIP_COLUMNS = 128
"""About how many columns of R are made at once for sparse rows to look up."""

_LARGEST_GROUP = 16


def multiply_by_rows(
    rows_of: Callable[[Array], Array], x: SparseRows, out: Array, *, space_per_entry: int = 1
) -> Array:
    """`out + xR`, making the row of R that each nonzero needs by `rows_of(ids)`."""
    groups = _in_groups(x, out.dtype)

    def step(out: Array, start: Array, size: int) -> Array:
        part = groups.part(start, size)
        return part.add_to(out, rows_of(part.ids.ravel()))

    space_per_group = space_per_entry * out.shape[1] * groups.size
    return fold_blocks(step, out, len(groups.rows), _block_numbers() // space_per_group)


def multiply_by_strips(
    strip_of: Callable[[Array, int], Array], columns: int, x: SparseRows, out: Array
) -> Array:
    """xR in the shape of `out`, making each entry of R once for all nonzeros to look up.

    `strip_of(start, columns)` is `R[:, start:start + columns]`, and may reach past column k.
    """
    groups, (n, k) = _in_groups(x, out.dtype), out.shape

    def step(wide: Array, start: Array, size: int) -> Array:
        strip = strip_of(start, size)

        def look_up(sums: Array, start: Array, count: int) -> Array:
            part = groups.part(start, count)
            return part.add_to(sums, strip.at[part.ids.ravel()].get(mode="clip"))

        zeros = jnp.zeros((n, size), out.dtype)
        block = _block_numbers() // (size * groups.size)
        sums = fold_blocks(look_up, zeros, len(groups.rows), block)
        return lax.dynamic_update_slice_in_dim(wide, sums, start, axis=1)

    wide = jnp.pad(out, ((0, 0), (0, -k % columns)))
    return fold_blocks(step, wide, wide.shape[1], columns)[:, :k]


def strip_fits(height: int) -> bool:
    """Whether a strip of R with this many rows is small enough to hold."""
    return height * STRIP_COLUMNS <= max(_block_numbers(), 32 * BLOCK)


def _block_numbers() -> int:
    """Numbers in a block of a sparse product. An accelerator needs large ones to be kept busy."""
    return BLOCK if jax.default_backend() == "cpu" else 128 * BLOCK


class _Groups(NamedTuple):
    """Nonzeros in `[m, size]` groups, each within one of the `[m]` rows and padded with zeros.

    A group is summed in registers, so there are `size` times fewer scattered additions.
    """

    rows: Array
    ids: Array
    values: Array

    @property
    def size(self) -> int:
        return self.ids.shape[1]

    def part(self, start: Array, count: int) -> "_Groups":
        return _Groups(*(lax.dynamic_slice_in_dim(a, start, count) for a in self))

    def add_to(self, out: Array, entries: Array) -> Array:
        """Adds the values times their `[m · size, columns]` rows of R."""
        terms = self.values[:, :, None] * entries.reshape(*self.ids.shape, -1).astype(out.dtype)
        return out.at[self.rows].add(terms.sum(axis=1), mode="drop")


def _in_groups(x: SparseRows, dtype: Any) -> _Groups:
    n, capacity = x.shape[0], len(x.ids)
    size = min(_LARGEST_GROUP, capacity // (4 * max(n, 1)))
    if size < 2 or not n:
        return _Groups(x.rows, x.ids[:, None], x.values[:, None].astype(dtype))
    count = capacity // size + n

    def places_if_sorted(rows: Array) -> Array:
        """Row r's entries move up by the padding of the rows before it."""
        lengths = jnp.diff(jnp.searchsorted(rows, jnp.arange(n + 1), method="scan_unrolled"))
        padding = -lengths % size
        shifts = (jnp.cumsum(padding) - padding).at[rows].get(mode="clip")
        return jnp.where(rows < n, jnp.arange(capacity) + shifts, count * size)

    def places_by_sorting(rows: Array) -> Array:
        order = jnp.argsort(rows)
        places = places_if_sorted(rows[order])
        return jnp.zeros_like(places).at[order].set(places)

    is_sorted = (x.rows[:-1] <= x.rows[1:]).all()
    places = lax.cond(is_sorted, places_if_sorted, places_by_sorting, x.rows)

    def spread(a: Array) -> Array:
        # No two entries share a place. JAX can transpose an addition, but not an assignment.
        return jnp.zeros(count * size, a.dtype).at[places].add(a, mode="drop").reshape(-1, size)

    rows = jnp.full(count * size, n, x.rows.dtype).at[places].set(x.rows, mode="drop")
    return _Groups(rows[::size], spread(x.ids), spread(x.values.astype(dtype)))

"""Three ways to hold a random matrix without storing it, and how XLA applies each."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from rp_jax.core import hashing
from rp_jax.core.blocks import BLOCK
from rp_jax.core.hashing import Words
from rp_jax.core.sparse import SparseRows
from rp_jax.projections.base import Projection
from rp_jax.projections.hadamard import fwht, fwht_by_xla
from rp_jax.projections.inputs import as_ids
from rp_jax.projections.loops import fold, matmul, planning_size
from rp_jax.projections.sparse import SparseProjection
from rp_jax.projections.sparse_products import (
    STRIP_COLUMNS,
    multiply_by_rows,
    multiply_by_strips,
    strip_fits,
)

RUN = 16
"""Neighbouring columns of a `Generated` matrix that have neighbouring counters: one SIMD vector."""

_WORD = jax.ShapeDtypeStruct((), np.uint32)


@functools.cache
def _count_parts(draw: Callable[..., Any]) -> int:
    return len(jax.eval_shape(draw, (_WORD, _WORD), _WORD))


class Generated(Projection):
    """A dense matrix whose rows are drawn again whenever they are needed.

    Attributes:
        draw: `(row key, counter)` to a tuple of independent entries, before scaling.
        density: The expected share of nonzero entries.
        scale: What every entry is multiplied by.
    """

    draw: Callable[[Words, Array], tuple[Array, ...]] = struct.field(pytree_node=False)
    density: float = struct.field(pytree_node=False)
    scale: float = struct.field(pytree_node=False)

    @property
    def parts(self) -> int:
        """Entries in a draw. Entry i of counter RUN·g + j is in column RUN·(parts·g + i) + j."""
        return _count_parts(self.draw)

    def _block(self, ids: Array, start: Array | int, size: int) -> Array:
        """`R[ids, start:start + size]`, where `start` is a multiple of `RUN`·`parts`."""
        groups = -(-size // (RUN * self.parts))
        counters = (start // self.parts + jnp.arange(groups * RUN)).astype(jnp.uint32)
        key = hashing.keys_of(self.seed, ids[:, None, None])
        parts = self.draw(key, counters.reshape(1, groups, RUN))
        entries = jnp.stack(parts, axis=2).reshape(len(ids), groups * self.parts * RUN)
        return entries[:, :size] * self.scale

    def rows(self, ids: Array) -> Array:
        return self._block(as_ids(ids, self.d), 0, self.k)

    def _strip(self, start: Array, size: int) -> Array:
        return lax.optimization_barrier(self._block(jnp.arange(self.d), start, size))

    def _sparse(self, x: SparseRows, out: Array) -> Array:
        if len(x.ids) <= 2 * self.d or not strip_fits(self.d):
            return super()._sparse(x, out)
        group = RUN * self.parts
        return multiply_by_strips(self._strip, max(STRIP_COLUMNS // group, 1) * group, x, out)


def next_entry(
    entry: Any, key: Words, slot: Any, start: Array, layout: Any
) -> tuple[Array, Array, Array]:
    """One step along a `Scattered` row: the slot's column, its sign, and the next `start`."""
    column, sign = entry(key, slot, start, layout)
    return column, sign, jnp.where(column < layout[0], column + 1, layout[0])


@functools.cache
def _reads_start(entry: Callable[..., Any]) -> bool:
    """Whether a slot's column depends on where the slot before it landed."""
    layout = _WORD, _WORD, jax.ShapeDtypeStruct((), np.float32)
    program = jax.make_jaxpr(entry)((_WORD, _WORD), _WORD, _WORD, layout).jaxpr
    start = program.invars[3]
    used = [*program.outvars, *(variable for step in program.eqns for variable in step.invars)]
    return any(variable is start for variable in used)


class Scattered(SparseProjection):
    """A sparse matrix whose entries are ±`scale`, at most `width` in a row, found by hashing.

    Attributes:
        entry: `(row key, slot, start, row_layout)` to the column of the row's `slot`-th nonzero and
            a word that is odd if it is negative. Columns ascend from `start`; k means no more.
        width: Slots in a row.
        density: The expected share of nonzero entries.
        scale: The magnitude of every nonzero.
    """

    entry: Callable[..., tuple[Array, Array]] = struct.field(pytree_node=False)
    width: int = struct.field(pytree_node=False)
    density: float = struct.field(pytree_node=False)
    scale: float = struct.field(pytree_node=False)

    @functools.cached_property
    def row_layout(self) -> tuple[np.uint32, np.uint32, np.float32]:
        """What `entry` may depend on: k, `width`, and the scale of the gaps between nonzeros."""
        gap_scale = -1 / np.log1p(-self.density) if self.density < 1 else 0
        return np.uint32(self.k), np.uint32(self.width), np.float32(gap_scale)

    @property
    def is_full(self) -> bool:
        """Whether every row has exactly `width` nonzeros."""
        return math.isclose(self.density * self.k, self.width)

    def entries(self, ids: Array) -> tuple[Array, Array]:
        slots, layout = jnp.arange(self.width, dtype=jnp.uint32), self.row_layout
        if _reads_start(self.entry):
            key = hashing.keys_of(self.seed, ids)

            def step(start: Array, slot: Array) -> tuple[Array, tuple[Array, Array]]:
                column, sign, start = next_entry(self.entry, key, slot, start, layout)
                return start, (column, sign)

            # These zeros vary between the devices of a `shard_map` as the keys do.
            _, by_slot = lax.scan(step, key[0] & 0, slots)
            columns, signs = by_slot[0].T, by_slot[1].T
        else:
            key = hashing.keys_of(self.seed, ids[:, None])
            columns, signs = self.entry(key, slots[None], slots[None], layout)
        values = hashing.flip(jnp.full(signs.shape, self.scale, jnp.float32), signs)
        return columns, values if self.is_full else jnp.where(columns < layout[0], values, 0)

    def _sparse(self, x: SparseRows, out: Array) -> Array:
        """Adds one slot of every nonzero at a time, so that no list of all entries is made."""
        key, values = hashing.keys_of(self.seed, x.ids), x.values.astype(out.dtype) * self.scale

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def step(carry: tuple[Array, Array], slot: Array) -> tuple[Array, Array]:
            out, start = carry
            column, sign, start = next_entry(self.entry, key, slot, start, self.row_layout)
            terms = jnp.where(sign & 1, -values, values)
            return out.at[x.rows, column].add(terms, mode="drop"), start

        start, slots = jnp.zeros(len(x.ids), jnp.uint32), jnp.arange(self.width, dtype=jnp.uint32)
        return fold(step, (out, start), slots, unroll=self.width <= 4)[0]


def hadamard_term(value: Array, position: Array, feature: Array | int) -> Array:
    """H[feature, position] · value: entry (i, j) of Hadamard's matrix is (-1)^popcount(i & j)."""
    return hashing.flip(value, lax.population_count(position & feature))


def is_negated(seed: Any, ids: Any) -> Any:
    """Where the diagonal of a `Hadamard` matrix's D is -1. NumPy arrays stay NumPy's."""
    return (hashing.bits(hashing.keys_of(seed, ids), 0) & 1) == 1


class Hadamard(Projection):
    """R = DHP: hashed signs, Hadamard's matrix of order `padded`, and a stored sparse matrix.

    Attributes:
        positions: uint32 `[width, k]`, the rows of the nonzeros in each column of P.
        values: float32 `[width, k]`, those nonzeros with all scaling folded in; 0 in empty slots.
    """

    positions: Array
    values: Array

    @property
    def padded(self) -> int:
        return 1 << (self.d - 1).bit_length()

    def _signed(self, x: Array, ids: Array) -> Array:
        """`x` times the diagonal of D at `ids`, which broadcast against it."""
        return x * jnp.where(is_negated(self.seed, ids), -1, 1).astype(x.dtype)

    def rows(self, ids: Array) -> Array:
        ids = as_ids(ids, self.d).astype(jnp.uint32)
        values = jnp.broadcast_to(self.values, (len(ids), *self.values.shape))
        terms = hadamard_term(values, self.positions[None], ids[:, None, None])
        return self._signed(terms.sum(axis=1), ids[:, None])

    def _strip(self, start: Array | int, size: int, transform: Any = fwht) -> Array:
        columns = start + jnp.arange(size)
        positions, values = (
            a.at[:, columns].get(mode="clip") for a in (self.positions, self.values)
        )
        zeros = jnp.zeros((size, self.padded), jnp.float32)
        mixed = transform(zeros.at[jnp.arange(size)[None], positions].add(values, mode="drop"))
        strip = self._signed(mixed[:, : self.d].T, jnp.arange(self.d)[:, None])
        return lax.optimization_barrier(strip)

    def _all_rows(self) -> Array:
        return self._strip(0, self.k, fwht_by_xla)

    def _block_size(self, n: int) -> int:
        return self.d

    def _is_worth_building(self, n: Any) -> bool:
        return planning_size(n) > self.k and self.padded * self.k <= BLOCK

    def _dense(self, x: Array, ids: Array) -> Array:
        if self._is_worth_building(x.shape[0]):
            return matmul(x, self._all_rows())
        signed = jnp.pad(self._signed(x, ids[None]), ((0, 0), (0, self.padded - self.d)))
        mixed = fwht_by_xla(signed).T

        def step(out: Array, slot: tuple[Array, Array]) -> Array:
            positions, values = slot
            return out + mixed.at[positions].get(mode="clip") * values[:, None].astype(x.dtype)

        zeros = jnp.zeros((self.k, x.shape[0]), x.dtype)
        return fold(step, zeros, (self.positions, self.values)).T

    def _dense_transposed(self, y: Array, ids: Array) -> Array:
        if self._is_worth_building(y.shape[0]):
            return matmul(y, self._all_rows().T)
        columns = y.T  # XLA would not move this out of the loop.

        def step(out: Array, slot: tuple[Array, Array]) -> Array:
            positions, values = slot
            return out.at[positions].add(columns * values[:, None].astype(y.dtype), mode="drop")

        zeros = jnp.zeros((self.padded, y.shape[0]), y.dtype)
        scattered = fold(step, zeros, (self.positions, self.values))
        return self._signed(fwht_by_xla(scattered.T)[:, : self.d], ids[None])

    def _sparse(self, x: SparseRows, out: Array) -> Array:
        """Transforms P's columns, or sums each needed entry from P if that is less work."""
        slots = len(self.values)
        if len(x.ids) * slots > 8 * self.padded and strip_fits(self.padded):
            return multiply_by_strips(self._strip, STRIP_COLUMNS, x, out)
        return multiply_by_rows(self.rows, x, out, space_per_entry=slots // 4 + 1)

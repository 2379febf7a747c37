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
from rp_jax.core.hashing import Words
from rp_jax.core.sparse import SparseRows
from rp_jax.projections.base import BLOCK, Projection, matmul, strip_fits
from rp_jax.projections.hadamard import fwht

RUN = 16
"""Neighbouring columns of a `Generated` matrix that have neighbouring counters: one SIMD vector."""

_SCATTER_COST = 64  # multiply-adds of a matrix product that take as long as one scattered add


class Generated(Projection):
    """A dense matrix whose rows are drawn again whenever they are needed.

    Attributes:
        draw: `(row key, counter)` to a tuple of `parts` independent entries, before scaling.
        parts: With counter `RUN`·g + j, part i lands in column `RUN`·(`parts`·g + i) + j.
        density: The expected share of nonzero entries.
        scale: What every entry is multiplied by.
    """

    draw: Callable[[Words, Array], tuple[Array, ...]] = struct.field(pytree_node=False)
    parts: int = struct.field(pytree_node=False)
    density: float = struct.field(pytree_node=False)
    scale: float = struct.field(pytree_node=False)

    def _block(self, ids: Array, start: Array | int, size: int) -> Array:
        """`R[ids, start:start + size]`, where `start` is a multiple of `RUN`·`parts`."""
        groups = -(-size // (RUN * self.parts))
        counters = (start // self.parts + jnp.arange(groups * RUN)).astype(jnp.uint32)
        key = hashing.keys_of(self.seed, ids[:, None, None])
        parts = self.draw(key, counters.reshape(1, groups, RUN))
        entries = jnp.stack(parts, axis=2).reshape(len(ids), groups * self.parts * RUN)
        return entries[:, :size] * self.scale

    def rows(self, ids: Array) -> Array:
        return self._block(ids, 0, self.k)

    def _strip(self, start: Array | int, size: int) -> Array:
        return lax.optimization_barrier(self._block(jnp.arange(self.d), start, size))

    def _sparse(self, x: SparseRows, out: Array) -> Array:
        if len(x.ids) > 2 * self.d and strip_fits(self.d):
            return self._sparse_by_strips(x, out)
        return self._sparse_by_rows(x, out)


def walk(entry: Any, key: Words, slot: Any, start: Array, shape: Any) -> tuple[Array, Array, Array]:
    """One step along a `Scattered` row: the slot's column, its sign, and the next `start`."""
    column, sign = entry(key, slot, start, shape)
    return column, sign, jnp.where(column < shape[0], column + 1, shape[0])


class SparseProjection(Projection):
    """A matrix with a few nonzeros in each row, which `FineTunedProjection` can train."""

    def entries(self, ids: Array) -> tuple[Array, Array]:
        """The columns and values of R[ids], each `[m, width]`. An empty slot has k and zero."""
        raise NotImplementedError

    def rows(self, ids: Array) -> Array:
        return self.spread(*self.entries(ids))

    def spread(self, columns: Array, values: Array) -> Array:
        """The dense `[m, k]` rows that have these entries."""
        zeros = jnp.zeros((len(values), self.k), values.dtype)
        return zeros.at[jnp.arange(len(values))[:, None], columns].add(values, mode="drop")

    def multiply(self, x: Array, columns: Array, values: Array) -> Array:
        """Dense `[n, m]` rows times the matrix that has these entries."""
        if not self._is_worth_scattering(len(x)):
            return matmul(x, self.spread(columns, values))
        terms = x.T[:, None, :] * values[:, :, None].astype(x.dtype)
        terms = terms.reshape(columns.size, len(x))
        return jax.ops.segment_sum(terms, columns.ravel(), self.k, mode="drop").T

    def _is_worth_scattering(self, n: int) -> bool:
        # Writing out the rows for a product costs about as much as eight more rows of input.
        return _SCATTER_COST * self.width * n < self.k * (n + 8)

    def _block_size(self, n: int) -> int:
        if self._is_worth_scattering(n):
            return max(BLOCK // (4 * self.width * max(n, 4)), 256)
        return super()._block_size(n)

    def _dense(self, x: Array, ids: Array) -> Array:
        return self.multiply(x, *self.entries(ids))


class Scattered(SparseProjection):
    """A sparse matrix whose entries are ±`scale`, at most `width` in a row, found by hashing.

    Attributes:
        entry: `(row key, slot, start, shape)` to the column of the row's `slot`-th nonzero and a
            word that is odd if it is negative. Columns ascend from `start`; k means no more.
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
        spread = -1 / np.log1p(-self.density) if self.density < 1 else 0
        return np.uint32(self.k), np.uint32(self.width), np.float32(spread)

    @property
    def is_full(self) -> bool:
        """Whether every row has exactly `width` nonzeros."""
        return math.isclose(self.density * self.k, self.width)

    def entries(self, ids: Array) -> tuple[Array, Array]:
        """The columns and values of R[ids], each `[m, width]`. An empty slot has k and zero."""
        slots = jnp.arange(self.width, dtype=jnp.uint32)
        if self.is_full:  # No slot then depends on where the one before it landed.
            key = hashing.keys_of(self.seed, ids[:, None])
            columns, signs = self.entry(key, slots[None], slots[None], self.row_layout)
        else:
            key = hashing.keys_of(self.seed, ids)

            def step(start: Array, slot: Array) -> tuple[Array, tuple[Array, Array]]:
                column, sign, start = walk(self.entry, key, slot, start, self.row_layout)
                return start, (column, sign)

            _, by_slot = lax.scan(step, jnp.zeros(ids.shape, jnp.uint32), slots)
            columns, signs = by_slot[0].T, by_slot[1].T
        values = hashing.flip(jnp.full(signs.shape, self.scale, jnp.float32), signs)
        return columns, values if self.is_full else jnp.where(
            columns < self.row_layout[0], values, 0
        )

    def _sparse(self, x: SparseRows, out: Array) -> Array:
        """Adds one slot of every nonzero at a time, so that no list of all entries is made."""
        key, values = hashing.keys_of(self.seed, x.ids), x.values.astype(out.dtype) * self.scale

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def step(carry: tuple[Array, Array], slot: Array) -> tuple[tuple[Array, Array], None]:
            out, start = carry
            column, sign, start = walk(self.entry, key, slot, start, self.row_layout)
            terms = jnp.where(sign & 1, -values, values)
            return (out.at[x.rows, column].add(terms, mode="drop"), start), None

        start, slots = jnp.zeros(len(x.ids), jnp.uint32), jnp.arange(self.width, dtype=jnp.uint32)
        return lax.scan(step, (out, start), slots, unroll=self.width <= 4)[0][0]


def hadamard_term(value: Array, position: Array, feature: Array | int) -> Array:
    """H[feature, position] · value: entry (i, j) of Hadamard's matrix is (-1)^popcount(i & j)."""
    return hashing.flip(value, lax.population_count(position & feature))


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
        odd = hashing.bits(hashing.keys_of(self.seed, ids), 0) & 1
        return jnp.where(odd, -x, x)

    @jax.jit
    def signs(self) -> Array:
        """The diagonal of D as float32 `[d]`."""
        return self._signed(jnp.ones(self.d, jnp.float32), jnp.arange(self.d))

    def rows(self, ids: Array) -> Array:
        features = ids.astype(jnp.uint32)[:, None, None]
        values = jnp.broadcast_to(self.values, (len(ids), *self.values.shape))
        terms = hadamard_term(values, self.positions[None], features)
        return self._signed(terms.sum(axis=1), ids[:, None])

    def _strip(self, start: Array | int, size: int) -> Array:
        columns = start + jnp.arange(size)
        positions, values = (
            a.at[:, columns].get(mode="clip") for a in (self.positions, self.values)
        )
        zeros = jnp.zeros((size, self.padded), jnp.float32)
        mixed = fwht(zeros.at[jnp.arange(size)[None], positions].add(values, mode="drop"))
        return lax.optimization_barrier(
            self._signed(mixed[:, : self.d].T, jnp.arange(self.d)[:, None])
        )

    def _all_rows(self) -> Array:
        return self._strip(0, self.k)

    def _block_size(self, n: int) -> int:
        return self.d

    def _dense(self, x: Array, ids: Array) -> Array:
        if len(x) > self.k and self.padded * self.k <= BLOCK:
            return matmul(x, self._all_rows())
        mixed = fwht(self._signed(x, ids[None])).T

        def step(out: Array, slot: tuple[Array, Array]) -> tuple[Array, None]:
            return out + mixed.at[slot[0]].get(mode="clip") * slot[1][:, None].astype(x.dtype), None

        zeros = jnp.zeros((self.k, len(x)), x.dtype)
        return lax.scan(step, zeros, (self.positions, self.values))[0].T

    def _sparse(self, x: SparseRows, out: Array) -> Array:
        """Transforms P's columns, or sums each needed entry from P if that is less work."""
        if len(x.ids) * len(self.values) > 8 * self.padded and strip_fits(self.padded):
            return self._sparse_by_strips(x, out)
        return self._sparse_by_rows(x, out, cost=len(self.values) // 4 + 1)

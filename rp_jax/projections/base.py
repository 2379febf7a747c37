"""What every projection can do, written once in terms of the rows of its matrix."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import scipy.sparse
from flax import struct
from jax import Array, lax

from rp_jax.core.blocks import BLOCK
from rp_jax.core.dtypes import result_dtype, to_jax, working_dtype
from rp_jax.core.errors import InputError
from rp_jax.core.sparse import MAX_DEVICE_FEATURES, SparseRows

T = TypeVar("T")

STRIP = 128
"""Columns of R that sparse rows look up at once."""


def fold_blocks(step: Callable[[T, Any, int], T], init: T, n: int, block: int) -> T:
    """Folds `step(carry, start, size)` over `range(n)` in blocks.

    The backward pass recomputes each block. Stored, they would add up to the dense matrix.
    """
    whole, rest = divmod(n, block := max(block, 1))
    step = jax.checkpoint(step, static_argnums=2, prevent_cse=False)
    if whole:
        starts = block * jnp.arange(whole, dtype=jnp.int32)
        init, _ = lax.scan(lambda carry, start: (step(carry, start, block), None), init, starts)
    return step(init, whole * block, rest) if rest else init


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` at full precision, which is not the default on GPUs and TPUs."""
    return jnp.matmul(a, b.astype(a.dtype), precision=lax.Precision.HIGHEST)


def dtypes(dtype: Any) -> tuple[Any, Any]:
    """For input of `dtype`, what to add up in (at least float32) and what to return."""
    return working_dtype(dtype), result_dtype(dtype)


class Projection(struct.PyTreeNode):
    """A random `[d, k]` matrix R that is never stored: a pytree of a seed and little else.

    Each scheme is scaled so that E‖xR‖² = ‖x‖².
    """

    seed: Array
    d: int = struct.field(pytree_node=False)
    k: int = struct.field(pytree_node=False)

    def __call__(self, x: Any) -> Array:
        """xR: dense `[..., d]` to `[..., k]`, or `SparseRows` of n rows to `[n, k]`."""
        return _apply(self, as_input(x, self.d))

    def transpose(self, y: Any) -> Array:
        """yRᵀ: `[..., k]` to `[..., d]`, without building R."""
        return _transpose(self, to_jax(y))

    def matrix(self) -> Array:
        """R as float32 `[d, k]`, for sizes that fit."""
        return _matrix(self)

    def rows(self, ids: Array) -> Array:
        """R[ids] as float32 `[m, k]`, for `[m]` ids below d."""
        raise NotImplementedError

    # A form supplies `_sparse`, and overrides whatever it can do for less than its rows cost.

    def _all_rows(self) -> Array:
        return self.rows(jnp.arange(self.d))

    def _block_size(self, n: int) -> int:
        """How many features of `n` dense rows to take at once."""
        return BLOCK // self.k

    def _dense(self, x: Array, ids: Array) -> Array:
        """`x @ R[ids]` for `[n, m]` dense rows."""
        return matmul(x, self.rows(ids))

    def _strip(self, start: Array | int, size: int) -> Array:
        """`R[:, start:start + size]`, for multiples of `STRIP`. It may reach past column k."""
        raise NotImplementedError

    def _sparse(self, x: SparseRows, out: Array) -> Array:
        """xR, into the zeros `out`."""
        raise NotImplementedError

    def _sparse_by_rows(self, x: SparseRows, out: Array, cost: int = 1) -> Array:
        """Makes a row of R for each nonzero. An entry takes `cost` numbers of temporary space."""
        groups = _in_groups(x, out.dtype)

        def step(out: Array, start: Array, size: int) -> Array:
            part = groups.part(start, size)
            return part.add_to(out, self.rows(part.ids.ravel()))

        return fold_blocks(step, out, len(groups.rows), _room() // (cost * self.k * groups.size))

    def _sparse_by_strips(self, x: SparseRows, out: Array) -> Array:
        """Makes each entry of R once, a strip of columns at a time, for nonzeros to look up."""
        groups = _in_groups(x, out.dtype)

        def step(wide: Array, start: Array, size: int) -> Array:
            table = self._strip(start, size)

            def look_up(sums: Array, start: Array, size: int) -> Array:
                part = groups.part(start, size)
                return part.add_to(sums, table.at[part.ids.ravel()].get(mode="clip"))

            zeros = jnp.zeros((len(out), size), out.dtype)
            sums = fold_blocks(look_up, zeros, len(groups.rows), _room() // (size * groups.size))
            return lax.dynamic_update_slice_in_dim(wide, sums, start, axis=1)

        wide = jnp.pad(out, ((0, 0), (0, -self.k % STRIP)))
        return fold_blocks(step, wide, wide.shape[1], STRIP)[:, : self.k]


def _room() -> int:
    """Numbers in a block of a sparse product. An accelerator needs large ones to be kept busy."""
    return BLOCK if jax.default_backend() == "cpu" else 128 * BLOCK


def strip_fits(height: int) -> bool:
    """Whether a strip of R with this many rows is small enough to hold."""
    return height * STRIP <= max(_room(), 32 * BLOCK)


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
    size = min(16, capacity // (4 * max(n, 1)))
    if size < 2 or not n:
        return _Groups(x.rows, x.ids[:, None], x.values[:, None].astype(dtype))
    # Row r's entries move up by the padding of the rows before it.
    lengths = jnp.diff(jnp.searchsorted(x.rows, jnp.arange(n + 1), method="scan_unrolled"))
    padding = -lengths % size
    shifts = (jnp.cumsum(padding) - padding).at[x.rows].get(mode="clip")
    count = capacity // size + n
    to = jnp.where(x.rows < n, jnp.arange(capacity) + shifts, count * size)

    def spread(a: Array, fill: int) -> Array:
        return jnp.full(count * size, fill, a.dtype).at[to].set(a, mode="drop").reshape(-1, size)

    return _Groups(spread(x.rows, n)[:, 0], spread(x.ids, 0), spread(x.values.astype(dtype), 0))


def as_input(x: Any, d: int) -> Array | SparseRows:
    """Rows as JAX code takes them."""
    if isinstance(x, SparseRows):
        return x
    if scipy.sparse.issparse(x):
        return SparseRows.from_scipy(x, d=d)
    if hasattr(x, "nse"):  # `jnp.asarray` would go through a BCOO one number at a time.
        raise InputError(f"expected an array or rp_jax.SparseRows, got a {type(x).__name__}")
    return to_jax(x)


def check_width(p: Projection, shape: tuple[int, ...], width: int) -> None:
    """Refuses input whose last axis is not `width`, and projections too wide for JAX."""
    if p.d > MAX_DEVICE_FEATURES:
        raise InputError(f"{p.d:,} features do not fit JAX's int32 ids; use rp_jax.project")
    if shape[-1:] != (width,):
        raise InputError(f"expected shape [..., {width}], got {list(shape)}")


def accumulate(p: Projection, x: Array, out: Array) -> Array:
    """`out + xR` for dense `[n, d]` rows, a block of features at a time, in the dtype of `out`."""
    check_width(p, x.shape, p.d)

    def step(out: Array, start: Array, size: int) -> Array:
        # Without the barrier, XLA widens all of a bfloat16 `x` once, ahead of the loop.
        rows, start = lax.optimization_barrier((x, start))
        block = lax.dynamic_slice_in_dim(rows, start, size, axis=1).astype(out.dtype)
        return out + p._dense(block, start + jnp.arange(size, dtype=jnp.int32))

    return fold_blocks(step, out, p.d, p._block_size(len(x)))


@jax.jit
def _apply(p: Projection, x: Array | SparseRows) -> Array:
    check_width(p, x.shape, p.d)
    working, result = dtypes(x.dtype)
    out = jnp.zeros((math.prod(x.shape[:-1]), p.k), working)
    out = p._sparse(x, out) if isinstance(x, SparseRows) else accumulate(p, x.reshape(-1, p.d), out)
    return out.reshape(*x.shape[:-1], p.k).astype(result)


@jax.jit
def _transpose(p: Projection, y: Array) -> Array:
    check_width(p, y.shape, p.k)
    working, result = dtypes(y.dtype)
    flat = y.reshape(-1, p.k).astype(working)

    def step(out: Array, start: Array, size: int) -> Array:
        ids = start + jnp.arange(size, dtype=jnp.int32)
        _, adjoint = jax.vjp(lambda x: p._dense(x, ids), jnp.zeros((len(flat), size), working))
        return lax.dynamic_update_slice_in_dim(out, adjoint(flat)[0].astype(result), start, axis=1)

    out = fold_blocks(step, jnp.zeros((len(flat), p.d), result), p.d, p._block_size(len(flat)))
    return out.reshape(*y.shape[:-1], p.d)


@jax.jit
def _matrix(p: Projection) -> Array:
    check_width(p, (p.d,), p.d)
    return p._all_rows()

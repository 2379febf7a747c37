"""What every projection can do, written once in terms of the rows of its matrix."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import scipy.sparse
from flax import struct
from jax import Array, lax

from rp_jax.errors import InputError
from rp_jax.sparse import MAX_DEVICE_FEATURES, SparseRows

T = TypeVar("T")

BLOCK = 1 << 22
"""Numbers in the largest temporary array that a projection aims to make."""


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
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise InputError(f"expected real numbers, got {dtype}")
    result = dtype if jnp.issubdtype(dtype, jnp.floating) else jnp.float32
    return jnp.float64 if result == jnp.float64 else jnp.float32, result


class Projection(struct.PyTreeNode):
    """A random `[d, k]` matrix R that is never stored: a pytree of a seed and little else.

    Each scheme is scaled so that E‖xR‖² = ‖x‖².
    """

    seed: Array
    d: int = struct.field(pytree_node=False)
    k: int = struct.field(pytree_node=False)

    def __call__(self, x: Any) -> Array:
        """xR: dense `[..., d]` to `[..., k]`, or `SparseRows` of n rows to `[n, k]`."""
        if scipy.sparse.issparse(x):
            x = SparseRows.from_scipy(x, d=self.d)
        return _apply(self, x if isinstance(x, SparseRows) else jnp.asarray(x))

    def transpose(self, y: Any) -> Array:
        """yRᵀ: `[..., k]` to `[..., d]`, without building R."""
        return _transpose(self, jnp.asarray(y))

    def matrix(self) -> Array:
        """R as float32 `[d, k]`, for sizes that fit."""
        return _matrix(self)

    def rows(self, ids: Array) -> Array:
        """R[ids] as float32 `[m, k]`, for `[m]` ids below d."""
        raise NotImplementedError

    # A form overrides those of the following that it can do for less than its rows cost.

    def _all_rows(self) -> Array:
        return self.rows(jnp.arange(self.d))

    def _block_size(self, n: int) -> int:
        """How many features of `n` dense rows to take at once."""
        return BLOCK // self.k

    def _dense(self, x: Array, ids: Array) -> Array:
        """`x @ R[ids]` for `[n, m]` dense rows."""
        return matmul(x, self.rows(ids))

    def _sparse(self, x: SparseRows, out: Array, block: int = BLOCK) -> Array:
        """xR, into the zeros `out`, making about `block` entries of R at a time."""

        def step(out: Array, start: Array, size: int) -> Array:
            rows, ids, values = entries_between(x, start, size)
            terms = values.astype(out.dtype)[:, None] * self.rows(ids).astype(out.dtype)
            return out.at[rows].add(terms, mode="drop")

        return fold_blocks(step, out, len(x.ids), block // self.k)


def entries_between(x: SparseRows, start: Array, size: int) -> list[Array]:
    """`size` of the rows, ids and values of `x`."""
    return [lax.dynamic_slice_in_dim(a, start, size) for a in (x.rows, x.ids, x.values)]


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

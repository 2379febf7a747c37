"""What every projection can do, written once in terms of the rows of its matrix."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from rp_jax.core.blocks import BLOCK
from rp_jax.core.dtypes import result_dtype, working_dtype
from rp_jax.core.errors import InputError, check_count
from rp_jax.core.forks import check_not_forked
from rp_jax.core.sparse import SparseRows
from rp_jax.projections import operators
from rp_jax.projections.inputs import as_input, check_fits_int32, is_jax_sparse
from rp_jax.projections.loops import fold_blocks, matmul, on_any_mesh, planning_size, split_of
from rp_jax.projections.sparse_products import multiply_by_rows

MAX_FEATURES = 2**63
"""The largest d."""

_LARGEST_K = 2**31  # An SRHT draws its P from a projection with this many columns at most.


class Projection(struct.PyTreeNode):
    """A random `[d, k]` matrix R that is never stored: a pytree of a seed and little else.

    Each built-in scheme is scaled so that E‖xR‖² = ‖x‖². For a scheme of your own, subclass this
    and define `rows`. The class is then a scheme itself: `Mine(key, d, k)`.

    Attributes:
        seed: What the entries are drawn from. A PRNG key is kept as its raw uint32 data, which
            `jax.random` takes in its place and which can be saved like any array.
        d: Input dimension.
        k: Output dimension.
    """

    seed: Array
    d: int = struct.field(pytree_node=False)
    k: int = struct.field(pytree_node=False)

    __array_ufunc__ = None  # Makes NumPy leave `x @ p` to `__rmatmul__`.

    def __post_init__(self) -> None:
        # JAX also calls this to rebuild the pytree, often and with any objects as its leaves.
        d, k = self.d, self.k
        if not (type(d) is type(k) is int and 0 < d <= MAX_FEATURES and 0 < k <= _LARGEST_K):
            object.__setattr__(self, "d", check_count("d", d, most=MAX_FEATURES))
            object.__setattr__(self, "k", check_count("k", k, most=_LARGEST_K))
        if _is_default_key(self.seed):
            object.__setattr__(self, "seed", jax.random.key_data(self.seed))
            # Only a user's scheme gets here: the built-in ones pass raw seeds.
            if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(self)):
                with jax.ensure_compile_time_eval():
                    self._check_definition()

    def rows(self, ids: Array) -> Array:
        """R[ids] as float32 `[m, k]`, for `[m]` ids below d. A row depends on its id alone."""
        raise NotImplementedError(f"{type(self).__name__} must define rows(self, ids)")

    @property
    def shape(self) -> tuple[int, int]:
        """`(d, k)`."""
        return self.d, self.k

    @property
    def T(self) -> operators.Transposed:
        """Rᵀ, as a `[k, d]` operator for `@`. It is not built either."""
        return operators.Transposed(self)

    def __call__(self, x: Any) -> Array:
        """xR: `[..., d]` to `[..., k]`, for dense, BCOO or BCSR arrays and for `SparseRows`."""
        y = _apply(self, as_input(x, self.d))
        return y.reshape(*x.shape[:-1], self.k) if is_jax_sparse(x) else y

    def transpose(self, y: Any) -> Array:
        """yRᵀ: `[..., k]` to `[..., d]`, without building R."""
        y = y.todense() if is_jax_sparse(y) else as_input(y, self.k)
        return _transpose(self, y.todense() if isinstance(y, SparseRows) else y)

    def __rmatmul__(self, x: Any) -> Any:
        """xR. NumPy and SciPy operands give a NumPy array, and JAX operands a JAX array."""
        return operators.product(self, x, transposed=False, operand_first=True)

    def __matmul__(self, y: Any) -> Any:
        """Ry, for `y` of shape `[k]` or `[..., k, m]`."""
        return operators.product(self, y, transposed=False, operand_first=False)

    def matrix(self) -> Array:
        """R as float32 `[d, k]`, for sizes that fit."""
        check_not_forked()
        return _matrix(self)

    def _check_definition(self) -> None:
        """Tries the scheme on a few ids, for mistakes that would give wrong results in silence."""
        if self.d < 2 or self.k > BLOCK:
            return
        is_finite, follows_ids = _try_rows(self)
        name = type(self).__name__
        if not is_finite:
            raise InputError(f"{name} gives rows that hold NaN or infinity")
        if not follows_ids:
            raise InputError(
                f"{name} gives an id another row when it comes alone or in another order; "
                "make each row from jax.random.fold_in(self.seed, id) and nothing else"
            )

    # The general path. A form of matrix overrides what it can do for less than its rows cost.

    def _checked_rows(self, ids: Array) -> Array:
        rows = jnp.asarray(self.rows(ids))
        if rows.shape != (len(ids), self.k) or rows.dtype.kind == "c":
            raise InputError(
                f"{type(self).__name__}.rows must give real numbers of shape [len(ids), k] = "
                f"{[len(ids), self.k]}, got {rows.dtype} {list(rows.shape)}"
            )
        return rows

    def _all_rows(self) -> Array:
        return self._checked_rows(jnp.arange(self.d, dtype=jnp.int32)).astype(jnp.float32)

    def _block_size(self, n: int) -> int:
        """How many features of `n` dense rows to take at once."""
        return BLOCK // self.k

    def _dense(self, x: Array, ids: Array) -> Array:
        """`x @ R[ids]` for `[n, m]` dense rows."""
        return matmul(x, self._checked_rows(ids))

    def _dense_transposed(self, y: Array, ids: Array) -> Array:
        """`y @ R[ids].T` for `[n, k]` dense rows."""
        return matmul(y, self._checked_rows(ids).T)

    def _sparse(self, x: SparseRows, out: Array) -> Array:
        """xR, into the zeros `out`."""
        return multiply_by_rows(self._checked_rows, x, out)


@jax.jit
def _try_rows(p: Projection) -> tuple[Array, Array]:
    """Whether the first two rows are finite, and whether each is the same by itself."""
    ids = jnp.arange(2, dtype=jnp.int32)
    together = p._checked_rows(ids)
    alone = lax.map(lambda one: p._checked_rows(one)[0], ids[:, None])
    return jnp.isfinite(together).all(), jnp.allclose(together, alone, rtol=1e-3, atol=1e-6)


def _is_default_key(x: Any) -> bool:
    """Whether `x` is a typed key of the generator for which JAX takes raw key data."""
    if not isinstance(x, jax.Array) or not jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return False
    return jax.random.key_impl(x) == jax.config.jax_default_prng_impl  # type: ignore[attr-defined]


def dtypes(dtype: Any) -> tuple[Any, Any]:
    """For input of `dtype`, what to add up in (at least float32) and what to return."""
    return working_dtype(dtype), result_dtype(dtype)


def check_width(p: Projection, shape: tuple[int, ...], width: int) -> None:
    """Refuses input whose last axis is not `width`, and projections too wide for JAX."""
    check_fits_int32(p.d)
    if shape[-1:] != (width,):
        raise InputError(f"expected shape [..., {width}], got {list(shape)}")


def accumulate(p: Projection, x: Array, out: Array) -> Array:
    """`out + xR` for dense `[n, d]` rows, a block of features at a time, in the dtype of `out`."""
    check_width(p, x.shape, p.d)

    def step(out: Array, start: Array, size: int) -> Array:
        rows = x
        if x.dtype != out.dtype:  # Else XLA widens all of a bfloat16 `x`, ahead of the loop.
            rows, _ = lax.optimization_barrier((x, out))
        block = lax.dynamic_slice_in_dim(rows, start, size, axis=1).astype(out.dtype)
        return out + p._dense(block, start + jnp.arange(size, dtype=jnp.int32))

    return fold_blocks(step, out, p.d, p._block_size(planning_size(x.shape[0])))


@jax.jit
def _apply(p: Projection, x: Array | SparseRows) -> Array:
    check_width(p, x.shape, p.d)
    working, result = dtypes(x.dtype)
    n = math.prod(x.shape[:-1])

    def product(p: Projection, x: Array | SparseRows) -> Array:
        out = jnp.zeros((n, p.k), working)
        if isinstance(x, SparseRows):
            return p._sparse(x.with_clean_padding(), out).astype(result)
        return accumulate(p, x.reshape(n, p.d), out).reshape(*x.shape[:-1], p.k).astype(result)

    return on_any_mesh(product, p, x, split=() if isinstance(x, SparseRows) else split_of(x)[:-1])


@jax.jit
def _transpose(p: Projection, y: Array) -> Array:
    check_width(p, y.shape, p.k)
    working, result = dtypes(y.dtype)
    n = math.prod(y.shape[:-1])

    def product(p: Projection, y: Array) -> Array:
        flat = y.reshape(n, p.k).astype(working)

        def step(out: Array, start: Array, size: int) -> Array:
            block = p._dense_transposed(flat, start + jnp.arange(size, dtype=jnp.int32))
            return lax.dynamic_update_slice_in_dim(out, block.astype(result), start, axis=1)

        out = fold_blocks(step, jnp.zeros((n, p.d), result), p.d, p._block_size(planning_size(n)))
        return out.reshape(*y.shape[:-1], p.d)

    return on_any_mesh(product, p, y, split=split_of(y)[:-1])


@jax.jit
def _matrix(p: Projection) -> Array:
    check_fits_int32(p.d)
    return p._all_rows()

"""The fine-tuned random projection layer (§3.2).

The layer starts as a sparse projection matrix. Training changes only the weights that start as
nonzeros, so the matrix stays sparse. Batch normalisation follows, because the projected data now
changes as training goes on, and then an optional ReLU.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from rp_jax.core.errors import InputError
from rp_jax.core.sparse import GroupedRows, SparseRows
from rp_jax.layers.batch_norm import BatchNorm
from rp_jax.layers.fixed import Fixed, StoredProjection
from rp_jax.layers.linen import check_projection_was_passed, is_built_by_linen
from rp_jax.layers.sparse_param import SparseParam, dense_if_quicker, gather_rows, used_rows
from rp_jax.projections.base import BLOCK, as_input, check_width, dtypes, fold_blocks
from rp_jax.projections.schemes import Scheme, count_sketch, resolve_scheme
from rp_jax.projections.sparse import SparseProjection

# A rare feature gets few updates, which must be able to outweigh its random start. BatchNorm then
# restores the output's scale.
_SMALL_START = 0.003


class FineTunedProjection(nnx.Module):
    """A sparse projection whose nonzeros are trained, then BatchNorm and an optional ReLU.

    Plain Optax trains the weights at a cost that grows with d. `rp_jax.fit` updates only those
    that a batch touches.

    Args:
        d: Input features.
        k: Output features.
        scheme: `count_sketch`, `sparse_jl` or `li`; bind options with `functools.partial`.
        relu: Whether to end with a ReLU. The paper finds that it hurts unless k is large.
        batch_norm: Whether to normalise the output.
        init_scale: Multiplies the initial weights. The paper has 1, which is the default without
            `batch_norm`. With it the default is 0.003.
        rngs: The projection's key comes from the `params` stream.

    Attributes:
        weights: The matrix's nonzeros. They are `[d, width]` if every feature has `width` of them.
            Otherwise they are `[nonzeros, 1]`, and feature i has `offsets[i]:offsets[i + 1]`.
    """

    def __init__(
        self,
        d: int,
        k: int,
        *,
        scheme: Scheme | str = count_sketch,
        relu: bool = False,
        batch_norm: bool = True,
        init_scale: float | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_projection_was_passed()
        p = resolve_scheme(scheme)(rngs.params(), d, k)
        check_width(p, (d,), d)
        if not isinstance(p, SparseProjection):
            raise InputError(
                "only the sparse schemes can be fine-tuned: count_sketch, sparse_jl, li, "
                "or a subclass of rp_jax.SparseProjection"
            )
        self.projection = StoredProjection(p)
        if init_scale is None:
            init_scale = _SMALL_START if batch_norm else 1.0
        weights, offsets = _initial_weights(p, init_scale)
        # Linen gives each type its own collection, and an optimizer there sees only `params`.
        self.weights = nnx.Param(weights) if is_built_by_linen() else SparseParam(weights)
        self.offsets = nnx.data(None if offsets is None else Fixed(offsets))
        self.norm = nnx.data(BatchNorm(k) if batch_norm else None)
        self.relu = relu
        self.use_running_average = False  # set by `train()` and `eval()`

    def __call__(
        self,
        x: Array | SparseRows,
        *,
        use_running_average: bool | None = None,
        mask: Array | None = None,
        update: bool = True,
    ) -> Array:
        """Dense `[..., d]` or `SparseRows` to `[..., k]`.

        Args:
            x: The rows.
            use_running_average: As in Flax's BatchNorm; by default what `train()` or `eval()` set.
            mask: Which rows are real, if some are padding.
            update: A Python bool. If false the weights get no gradient, and its work is skipped.
        """
        p: SparseProjection = self.projection.get_value()
        x = as_input(x, p.d)
        check_width(p, x.shape, p.d)
        working, result = dtypes(x.dtype)
        weights = self._weights_for(x).astype(working)
        if not update:
            weights = jax.lax.stop_gradient(weights)
        if isinstance(x, SparseRows):
            y = _sparse_product(p, x, weights)
        else:
            columns, _ = p.entries(jnp.arange(p.d))
            y = p.multiply(x.reshape(-1, p.d).astype(working), columns, weights)
        if self.norm is not None:
            if use_running_average is None:
                use_running_average = self.use_running_average
            y = self.norm(y, use_running_average=use_running_average, mask=mask)
        if self.relu:
            y = nnx.relu(y)
        return y.reshape(*x.shape[:-1], p.k).astype(result)

    def matrix(self) -> Array:
        """The current weights as a dense `[d, k]` matrix, for sizes that fit."""
        p = self.projection.get_value()
        columns, _ = p.entries(jnp.arange(p.d))
        return p.spread(columns, self._weights_of(jnp.arange(p.d), distinct=True))

    def _weights_for(self, x: Array | SparseRows) -> Array:
        """The weights of each feature that `x` lists: once each where it can, and all if dense."""
        if isinstance(x, GroupedRows):
            return self._weights_of(x.distinct, distinct=True)
        if isinstance(x, SparseRows):
            return self._weights_of(x.ids, distinct=False)
        return self._weights_of(jnp.arange(x.shape[-1]), distinct=True)

    def _weights_of(self, ids: Array, *, distinct: bool) -> Array:
        """`[m, width]` for `[m]` features, with zeros in the slots that a feature does not fill."""
        width, rows = self.projection.get_value().width, ids
        if self.offsets is not None:
            offsets = jnp.asarray(self.offsets[...])
            first, stop = (offsets.at[ids + i].get(mode="clip")[:, None] for i in (0, 1))
            rows = first + jnp.arange(width, dtype=jnp.int32)[None]
            rows = jnp.where(rows < stop, rows, np.iinfo(np.int32).max).ravel()
        return used_rows(self.weights, rows, distinct=distinct).reshape(-1, width)


def _sparse_product(p: SparseProjection, x: SparseRows, weights: Array) -> Array:
    """`x` times the matrix that has `p`'s pattern and the `weights` of `_weights_for(x)`."""
    n, values = x.shape[0], x.values.astype(weights.dtype)
    if isinstance(x, GroupedRows):
        if (dense := dense_if_quicker(x, values, x.inverse, weights)) is not None:
            return p.multiply(dense, p.entries(x.distinct)[0], weights)
        weights = gather_rows(weights, x.inverse)
    if (n + 1) * p.k >= 2**31:
        raise InputError(f"{n:,} rows of {p.k:,} outputs are too many for one batch")
    columns = p.entries(x.ids)[0].astype(jnp.int32)
    is_column = (columns >= 0) & (columns < p.k)
    cells = jnp.where(is_column, x.rows[:, None] * p.k + columns, n * p.k)
    terms = values[:, None] * weights
    return jax.ops.segment_sum(terms.ravel(), cells.ravel(), n * p.k).reshape(n, p.k)


@jax.jit
def _initial_weights(p: SparseProjection, scale: float) -> tuple[Array, Array | None]:
    """R's nonzeros: `[d, width]` if rows are full, else `[nonzeros, 1]` and each row's offset."""
    if p.is_full:
        return p.entries(jnp.arange(p.d))[1] * scale, None
    # Shapes must not depend on the key, so allow for ten standard deviations.
    mean = p.density * p.d * p.k
    capacity = min(p.d * p.width, math.ceil(mean + 10 * math.sqrt(mean) + 10))
    if capacity >= 2**31:
        raise InputError(f"{capacity:,} weights are too many to fine-tune; lower the density")

    def step(carry: Any, start: Array, size: int) -> Any:
        weights, offsets = carry
        values = p.entries(start + jnp.arange(size, dtype=jnp.int32))[1]
        counts = (values != 0).sum(axis=1, dtype=jnp.int32)
        ends = offsets[start] + jnp.cumsum(counts)
        rows = (ends - counts)[:, None] + jnp.arange(p.width, dtype=jnp.int32)[None]
        weights = weights.at[jnp.where(values != 0, rows, capacity)].set(values, mode="drop")
        return weights, jax.lax.dynamic_update_slice_in_dim(offsets, ends, start + 1, axis=0)

    empty = jnp.zeros(capacity, jnp.float32), jnp.zeros(p.d + 1, jnp.int32)
    weights, offsets = fold_blocks(step, empty, p.d, BLOCK // p.width)
    return weights[:, None] * scale, offsets

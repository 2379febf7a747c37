"""The random projection layers of section 3 of Wójcik and Kurdziel (2018), in Flax NNX.

From Linen, wrap either with `flax.nnx.bridge.to_linen`.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.nnx.bridge.wrappers import current_linen_module
from jax import Array

from rp_jax.core.errors import InputError
from rp_jax.core.sparse import GroupedRows, SparseRows
from rp_jax.cpu.moments import Moments, moments_of
from rp_jax.projections.base import BLOCK, as_input, check_width, dtypes, fold_blocks
from rp_jax.projections.forms import Scattered
from rp_jax.projections.project import project
from rp_jax.projections.schemes import Scheme, count_sketch, srht

_NEARLY_DENSE = 8  # cells for each nonzero, up to which a batch is quicker written out


class Fixed(nnx.Variable):
    """State that is saved with a model and never trained."""


class SparseParam(nnx.Param):
    """Weights of which a batch touches few rows. To Optax it is a `Param` like any other."""


def _check_linen() -> bool:
    """Whether the bridge is building this layer. It would redraw a lost matrix in silence."""
    wrapper = current_linen_module()
    if not isinstance(wrapper, nnx.bridge.ToLinen):
        return False
    if not wrapper.is_initializing() and "Fixed" not in wrapper.variables:
        raise InputError('pass the "Fixed" collection to apply; it holds the projection')
    return True


class FixedProjection(nnx.Module):
    """A projection that never changes, then standardisation with the training set's moments (§3.1).

    Call `fit` once with the training rows. Until then the layer only projects.

    Args:
        d: Input features.
        k: Output features.
        scheme: A function `(key, d, k)`; bind its options with `functools.partial`.
        rngs: The projection's key comes from the `params` stream.
    """

    def __init__(self, d: int, k: int, *, scheme: Scheme = srht, rngs: nnx.Rngs) -> None:
        _check_linen()
        self.projection = Fixed(scheme(rngs.params(), d, k))
        self.mean = Fixed(jnp.zeros(k, jnp.float32))
        self.std = Fixed(jnp.ones(k, jnp.float32))

    def __call__(self, x: Array | SparseRows) -> Array:
        """Dense `[..., d]` or `SparseRows` to `[..., k]`."""
        y = self.projection.get_value()(x)
        mean, std = (jnp.broadcast_to(v[...], y.shape) for v in (self.mean, self.std))
        return ((y - mean) / std).astype(y.dtype)

    def fit(self, X: Any) -> np.ndarray:
        """Takes the moments from host rows `[n, d]` and returns `transform(X)`, projecting once."""
        y = self._project(X)
        self.adopt(moments := moments_of([y]))
        return moments.standardise(y, out=y)

    def moments(self) -> Moments:
        """A copy on the host."""
        return Moments(np.array(self.mean.get_value()), np.array(self.std.get_value()))

    def adopt(self, moments: Moments) -> None:
        self.mean.set_value(jnp.asarray(moments.mean))
        self.std.set_value(jnp.asarray(moments.std))

    def transform(self, X: Any) -> np.ndarray:
        """The layer's output for host rows, by the fast path. Do this once, before training."""
        return self.moments().standardise(y := self._project(X), out=y)

    def _project(self, X: Any) -> np.ndarray:
        return project(self.projection.get_value(), X).astype(np.float32, copy=False)


class BatchNorm(nnx.Module):
    """Batch normalisation whose running moments are right from the first step.

    `nnx.BatchNorm` starts them at 0 and 1 and needs hundreds of steps to forget that, and a single
    empty or non-finite batch ruins them for good. Here the first batches are averaged evenly, and
    such batches are left out.
    """

    def __init__(self, k: int, *, momentum: float = 0.99, epsilon: float = 1e-5) -> None:
        self.scale = nnx.Param(jnp.ones(k, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(k, jnp.float32))
        self.mean = nnx.BatchStat(jnp.zeros(k, jnp.float32))
        self.var = nnx.BatchStat(jnp.ones(k, jnp.float32))
        self.batches = nnx.BatchStat(jnp.zeros((), jnp.float32))
        self.momentum, self.epsilon = momentum, epsilon

    def __call__(self, y: Array, *, use_running_average: bool, mask: Array | None = None) -> Array:
        """Normalises `[n, k]`. Rows where the `[n]` `mask` is false stay out of the moments."""
        mean, var = self.mean[...], self.var[...]
        if not use_running_average:
            real = jnp.ones((len(y), 1), bool) if mask is None else mask.reshape(len(y), 1)
            n = real.sum(dtype=jnp.float32)
            mean = jnp.where(real, y, 0).sum(axis=0) / jnp.maximum(n, 1)
            var = jnp.square(jnp.where(real, y - mean[None], 0)).sum(axis=0) / jnp.maximum(n, 1)
            self._remember(mean, var * n / jnp.maximum(n - 1, 1), n)
        factor = self.scale[...] * jax.lax.rsqrt(var + self.epsilon)
        return (y - mean[None]) * factor[None] + self.bias[...][None]

    def _remember(self, mean: Array, var: Array, n: Array) -> None:
        usable = (n > 1) & jnp.isfinite(var).all()
        rate = jnp.maximum(1 / (self.batches[...] + 1), 1 - self.momentum)
        for running, batch in ((self.mean, mean), (self.var, var)):
            moved = running[...] + rate * (jax.lax.stop_gradient(batch) - running[...])
            running.set_value(jnp.where(usable, moved, running[...]).astype(jnp.float32))
        self.batches.set_value(self.batches[...] + usable)


class FineTunedProjection(nnx.Module):
    """A sparse projection whose nonzeros are trained, then BatchNorm and an optional ReLU (§3.2).

    Only the initially nonzero weights exist. Plain Optax trains them at a cost that grows with d;
    `rp_jax.training.loop.fit` updates only those that a batch touches.

    Args:
        d: Input features.
        k: Output features.
        scheme: `count_sketch`, `sparse_jl` or `li`; bind options with `functools.partial`.
        relu: Whether to end with a ReLU. The paper finds that it hurts unless k is large.
        batch_norm: Whether to normalise the output.
        init_scale: Multiplies the initial weights.
        rngs: The projection's key comes from the `params` stream.
    """

    def __init__(
        self,
        d: int,
        k: int,
        *,
        scheme: Scheme = count_sketch,
        relu: bool = False,
        batch_norm: bool = True,
        init_scale: float = 1.0,
        rngs: nnx.Rngs,
    ) -> None:
        p = scheme(rngs.params(), d, k)
        check_width(p, (d,), d)
        if not isinstance(p, Scattered):
            raise InputError(
                "only the sparse schemes can be fine-tuned: count_sketch, sparse_jl, li"
            )
        self.projection = Fixed(p)
        weights, offsets = _initial_weights(p, init_scale)
        # The bridge files each type apart, and a Linen user's optimizer sees only `params`.
        self.weights = (nnx.Param if _check_linen() else SparseParam)(weights)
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
        p: Scattered = self.projection.get_value()
        x = as_input(x, p.d)
        check_width(p, x.shape, p.d)
        working, result = dtypes(x.dtype)
        weights = jnp.asarray(self.weights[...])  # Restored ones may be NumPy's.
        weights = weights if update else jax.lax.stop_gradient(weights)
        if isinstance(x, SparseRows):
            y = self._sparse(p, weights.astype(working), x)
        else:
            y = p.multiply(x.reshape(-1, p.d).astype(working), *self._entries(p, weights))
        if self.norm is not None:
            running = (
                self.use_running_average if use_running_average is None else use_running_average
            )
            y = self.norm(y, use_running_average=running, mask=mask)
        return (nnx.relu(y) if self.relu else y).reshape(*x.shape[:-1], p.k).astype(result)

    def touched(self, ids: Array) -> Array:
        """The rows of `weights` that belong to `ids`, flat. Out of range where there is none."""
        if self.offsets is None:
            return ids
        offsets, width = jnp.asarray(self.offsets[...]), self.projection.get_value().width
        first, stop = (offsets.at[ids + i].get(mode="clip")[:, None] for i in (0, 1))
        rows = first + jnp.arange(width, dtype=jnp.int32)[None]
        return jnp.where(rows < stop, rows, np.iinfo(np.int32).max).ravel()

    def matrix(self) -> Array:
        """The current weights as a dense `[d, k]` matrix, for sizes that fit."""
        p = self.projection.get_value()
        return p.spread(*self._entries(p, jnp.asarray(self.weights[...])))

    def _lookup(self, p: Scattered, weights: Array, ids: Array) -> Array:
        return weights.at[self.touched(ids)].get(mode="fill", fill_value=0).reshape(-1, p.width)

    def _sparse(self, p: Scattered, weights: Array, x: SparseRows) -> Array:
        if isinstance(x, GroupedRows):  # The lazy step has cut `weights` down to `x.distinct`'s.
            weights = weights.reshape(-1, p.width)
            if x.shape[0] * len(x.distinct) <= _NEARLY_DENSE * len(x.ids):
                dense = jnp.zeros((x.shape[0], len(x.distinct)), weights.dtype)
                dense = dense.at[x.rows, x.inverse].add(x.values.astype(dense.dtype), mode="drop")
                return p.multiply(dense, p.entries(x.distinct)[0], weights)
            weights = weights.at[x.inverse].get(mode="fill", fill_value=0)
        else:
            weights = self._lookup(p, weights, x.ids)
        n, columns = x.shape[0], p.entries(x.ids)[0].astype(jnp.int32)
        if (n + 1) * p.k >= 2**31:
            raise InputError(f"{n:,} rows of {p.k:,} outputs are too many for one batch")
        cells = jnp.where(columns < p.k, x.rows[:, None] * p.k + columns, n * p.k)
        terms = x.values.astype(weights.dtype)[:, None] * weights
        return jax.ops.segment_sum(terms.ravel(), cells.ravel(), n * p.k).reshape(n, p.k)

    def _entries(self, p: Scattered, weights: Array) -> tuple[Array, Array]:
        ids = jnp.arange(p.d)
        return p.entries(ids)[0], self._lookup(p, weights, ids)


@jax.jit
def _initial_weights(p: Scattered, scale: float) -> tuple[Array, Array | None]:
    """R's nonzeros: `[d, width]` if rows are full, else `[nonzeros, 1]` and each row's offset."""
    if p.is_full:
        return p.entries(jnp.arange(p.d))[1] * scale, None
    # Shapes must not depend on the key, so leave room for ten standard deviations.
    mean = p.density * p.d * p.k
    room = min(p.d * p.width, math.ceil(mean + 10 * math.sqrt(mean) + 10))
    if room >= 2**31:
        raise InputError(f"{room:,} weights are too many to fine-tune; lower the density")

    def step(carry: Any, start: Array, size: int) -> Any:
        weights, offsets = carry
        values = p.entries(start + jnp.arange(size, dtype=jnp.int32))[1]
        counts = (values != 0).sum(axis=1, dtype=jnp.int32)
        ends = offsets[start] + jnp.cumsum(counts)
        rows = (ends - counts)[:, None] + jnp.arange(p.width, dtype=jnp.int32)[None]
        weights = weights.at[jnp.where(values != 0, rows, room)].set(values, mode="drop")
        return weights, jax.lax.dynamic_update_slice_in_dim(offsets, ends, start + 1, axis=0)

    empty = jnp.zeros(room, jnp.float32), jnp.zeros(p.d + 1, jnp.int32)
    weights, offsets = fold_blocks(step, empty, p.d, BLOCK // p.width)
    return weights[:, None] * scale, offsets

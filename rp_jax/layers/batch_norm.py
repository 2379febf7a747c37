"""The batch normalisation that follows a fine-tuned projection (§3.2)."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array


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

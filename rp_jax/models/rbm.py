"""Restricted Boltzmann machines with noisy rectified hidden units (Nair and Hinton, 2010)."""

from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from rp_jax.core import hashing
from rp_jax.core.errors import InputError

Visible = Literal["binary", "gaussian", "rectified"]

SPREAD = 0.01
"""The deviation of the initial weights, as in Hinton's practical guide."""

_MEANS = {"binary": nnx.sigmoid, "gaussian": lambda x: x, "rectified": nnx.relu}


class BoltzmannMachine(nnx.Module):
    """Learns a layer of features without labels.

    Args:
        kernel: The initial `[visible, hidden]` weights. Biases start at zero.
        visible: "binary" for input in [0, 1], "gaussian" for standardised input, and "rectified"
            for the output of another RBM.
    """

    def __init__(self, kernel: Array, *, visible: Visible) -> None:
        if visible not in _MEANS:
            raise InputError(f"visible must be one of {', '.join(_MEANS)}; got {visible!r}")
        self.kernel = nnx.Param(kernel)
        self.visible_bias = nnx.Param(jnp.zeros(kernel.shape[0], kernel.dtype))
        self.hidden_bias = nnx.Param(jnp.zeros(kernel.shape[1], kernel.dtype))
        self.visible = visible

    def __call__(self, v: Array) -> Array:
        """The hidden units without noise, for `[n, visible]`."""
        return nnx.relu(self._hidden_input(v))

    def free_energy(self, v: Array) -> Array:
        """`[n]`. Its gradient in the weights is -vhᵀ, which contrastive divergence needs."""
        bias = self.visible_bias[...][None]
        of_visible = -v * bias if self.visible == "binary" else jnp.square(v - bias) / 2
        return of_visible.sum(axis=1) - jnp.square(self(v)).sum(axis=1) / 2

    def reconstruct(self, v: Array, seed: Array) -> Array:
        """Samples the hidden units, and gives the visible units' means. `seed` is `hashing`'s."""
        x = self._hidden_input(v)
        h = nnx.relu(x + jnp.sqrt(nnx.sigmoid(x)) * hashing.normal(seed, (len(x), x.shape[1])))
        return _MEANS[self.visible](h @ self.kernel[...].T + self.visible_bias[...][None])

    def contrastive_divergence(self, v: Array, seed: Array) -> Array:
        """A loss whose gradient is CD-1's, and whose value is the squared reconstruction error."""
        reconstructed = jax.lax.stop_gradient(self.reconstruct(v, seed))
        gap = jnp.mean(self.free_energy(v) - self.free_energy(reconstructed))
        return gap - jax.lax.stop_gradient(gap) + jnp.square(v - reconstructed).mean()

    def _hidden_input(self, v: Array) -> Array:
        return v @ self.kernel[...] + self.hidden_bias[...][None]

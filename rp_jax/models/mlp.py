"""The paper's classifier: a random projection layer, then rectified linear layers."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from rp_jax import hashing
from rp_jax.layers import FineTunedProjection, FixedProjection
from rp_jax.projections.schemes import gaussian
from rp_jax.sparse import Csr


def dropout(x: Array, rate: float, seed: Array | None, stream: int) -> Array:
    """Inverted dropout of `[n, m]`, if there is a seed."""
    if seed is None or not rate:
        return x
    kept = hashing.bernoulli(hashing.fold_in(seed, stream), 1 - rate, (x.shape[0], x.shape[1]))
    return jnp.where(kept, x / (1 - rate), 0)


def _normal(variance_times_fan_in: float) -> nnx.Initializer:
    """Normal weights from our own hash, so that a seed means the same on every JAX version."""

    def init(key: Array, shape: Any, dtype: Any = jnp.float32, **_: Any) -> Array:
        scale = (variance_times_fan_in * shape[1] / shape[0]) ** 0.5
        return (gaussian(key, *shape).matrix() * scale).astype(dtype)

    return init


class Network(nnx.Module):
    """Logits from sparse rows.

    Args:
        projection: The first layer. A fixed one is applied by `prepare`, outside the training step.
        sizes: The projection's k, the hidden layers' sizes, and the number of logits.
        input_dropout: Share of the projection's outputs dropped.
        hidden_dropout: Share of each hidden layer's outputs dropped.
        rngs: For the initial weights.
    """

    def __init__(
        self,
        projection: FixedProjection | FineTunedProjection,
        sizes: Sequence[int],
        *,
        input_dropout: float = 0.0,
        hidden_dropout: float = 0.0,
        rngs: nnx.Rngs,
    ) -> None:
        self.projection = projection
        shapes = list(itertools.pairwise(sizes))
        gains = [2.0] * (len(shapes) - 1) + [0.1]  # He's, then logits that start near zero
        self.layers = nnx.List(
            nnx.Linear(*shape, kernel_init=_normal(gain), rngs=rngs)
            for shape, gain in zip(shapes, gains, strict=True)
        )
        self.input_dropout, self.hidden_dropout = input_dropout, hidden_dropout

    def prepare(self, X: Csr) -> Any:
        """Host rows as this network takes them: projected already, if the projection is fixed."""
        return self.projection.transform(X) if isinstance(self.projection, FixedProjection) else X

    def __call__(self, x: Any, seed: Array | None = None) -> Array:
        """Logits for a batch of prepared rows. Training passes a `hashing` seed for the dropout."""
        if isinstance(self.projection, FineTunedProjection):
            x = self.projection(x, use_running_average=seed is None)
        x = dropout(x, self.input_dropout, seed, 0)
        for i, layer in enumerate(self.layers[:-1]):
            x = dropout(nnx.relu(layer(x)), self.hidden_dropout, seed, 1 + i)
        return self.layers[-1](x)

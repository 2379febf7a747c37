"""The paper's classifier: a random projection layer, then rectified linear layers."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from rp_jax.core import hashing
from rp_jax.core.sparse import Csr
from rp_jax.layers import FineTunedProjection, FixedProjection
from rp_jax.models.pixels import Pixels
from rp_jax.projections.schemes import gaussian


def dropout(x: Array, rate: float, seed: Array | None, stream: int) -> Array:
    """Inverted dropout of `[n, m]`, if there is a seed."""
    if seed is None or not rate:
        return x
    kept = hashing.bernoulli(hashing.fold_in(seed, stream), 1 - rate, (x.shape[0], x.shape[1]))
    return jnp.where(kept, x / (1 - rate), 0)


@dataclasses.dataclass(frozen=True)
class Normal:
    """He's initialization, untruncated: normal weights whose variance is `scale` over the fan-in.

    `std` sets their deviation instead. They come from our own hash, so that a seed means the same
    on every JAX version.
    """

    scale: float = 2.0
    std: float | None = None

    def __call__(self, key: Array, shape: Any, dtype: Any = jnp.float32, **_: Any) -> Array:
        fan_in, units = math.prod(shape[:-1]), shape[-1]
        std = self.std or (self.scale / fan_in) ** 0.5
        weights = gaussian(key, fan_in, units).matrix() * std * units**0.5
        return weights.reshape(shape).astype(dtype)


def first_layer(layer: nnx.Module, x: Any, *, training: bool) -> Array:
    """`[n, k]` from a batch of prepared rows."""
    if isinstance(layer, FineTunedProjection):
        return layer(x, use_running_average=not training)
    return layer(x).reshape(len(x), -1) if isinstance(layer, Pixels) else x


class Network(nnx.Module):
    """Logits from sparse rows, or with `Pixels` in place of a projection, from images.

    Args:
        projection: The first layer. A fixed one is applied by `prepare`, outside the training step.
        sizes: The projection's k, the hidden layers' sizes, and the number of logits.
        input_dropout: Share of the projection's outputs dropped.
        hidden_dropout: Share of each hidden layer's outputs dropped.
        kernel_init: For the hidden layers. He's by default.
        rngs: For the initial weights.
    """

    def __init__(
        self,
        projection: Any,
        sizes: Sequence[int],
        *,
        input_dropout: float = 0.0,
        hidden_dropout: float = 0.0,
        kernel_init: Any = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.projection = projection
        shapes = list(itertools.pairwise(sizes))
        inits = [kernel_init or Normal()] * (len(shapes) - 1) + [Normal(0.1)]  # logits near zero
        self.layers = nnx.List(
            nnx.Linear(*shape, kernel_init=init, rngs=rngs)
            for shape, init in zip(shapes, inits, strict=True)
        )
        self.input_dropout, self.hidden_dropout = input_dropout, hidden_dropout

    def prepare(self, X: Csr) -> Any:
        """Host rows as this network takes them: projected already, if the projection is fixed."""
        return self.projection.transform(X) if isinstance(self.projection, FixedProjection) else X

    def __call__(self, x: Any, seed: Array | None = None) -> Array:
        """Logits for a batch of prepared rows. Training passes a `hashing` seed for the dropout."""
        x = first_layer(self.projection, x, training=seed is not None)
        return self.dense_layers(x, seed)

    def dense_layers(self, x: Array, seed: Array | None) -> Array:
        """Logits from the first layer's `[n, k]` output."""
        x = dropout(x, self.input_dropout, seed, 0)
        for i, layer in enumerate(self.layers[:-1]):
            x = dropout(nnx.relu(layer(x)), self.hidden_dropout, seed, 1 + i)
        return self.layers[-1](x)

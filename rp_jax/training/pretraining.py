"""Pretraining a network's hidden layers as a deep belief network, one RBM after another."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from rp_jax.data.batching import Batch, Batches
from rp_jax.layers import Fixed
from rp_jax.models.mlp import Network, first_layer
from rp_jax.models.rbm import BoltzmannMachine, Visible
from rp_jax.training.checkpoints import Stage
from rp_jax.training.loop import fit
from rp_jax.training.optimizers import Optimizer

_LONGEST_ROW = 4.0  # times the usual length of a standardised row


class _Stack(nnx.Module):
    """An RBM on top of the projection and of the `(kernel, bias)` of the layers trained so far."""

    def __init__(
        self, projection: nnx.Module, below: list[tuple[Array, Array]], rbm: BoltzmannMachine
    ) -> None:
        self.projection, self.below, self.rbm = projection, Fixed(below), rbm


def _objective(stack: _Stack, batch: Batch, seed: Array) -> Array:
    x = first_layer(stack.projection, batch.x, training=True)
    # Standardising a column that is nearly always zero makes a few rows long enough to blow up CD.
    x = x / jnp.maximum(jnp.sqrt(jnp.square(x).mean(axis=1, keepdims=True)) / _LONGEST_ROW, 1)
    for kernel, bias in stack.below.get_value():
        x = nnx.relu(x @ kernel + bias[None])
    return stack.rbm.contrastive_divergence(jax.lax.stop_gradient(x), seed)


def pretrain(
    network: Network,
    batches: Batches,
    *,
    optimizer: Optimizer,
    epochs: int,
    visible: Visible = "gaussian",
    seed: int = 0,
    verbose: bool = False,
    stage: Stage | None = None,
) -> None:
    """Trains each hidden layer in place for `epochs`, from its present, small weights.

    `visible` is the first RBM's kind of unit. Gaussian suits a projection's standardised output.
    """
    trained: list[tuple[Array, Array]] = []
    for number, layer in enumerate(network.layers[:-1], 1):
        rbm = BoltzmannMachine(layer.kernel[...], visible="rectified" if trained else visible)
        stack = _Stack(network.projection, trained, rbm)
        fit(
            stack,
            _objective,
            batches,
            optimizer=optimizer,
            sparse_optimizer=optimizer,
            update_share=0.0,
            epochs=epochs,
            seed=seed + number,
            label=f"Pretraining layer {number}" if verbose else None,
            stage=stage and stage / f"rbm{number}",
            diverged=f"pretraining diverged in layer {number}, epoch {{}}; "
            "lower pretrain.learning_rate",
        )
        trained = [*stack.below.get_value(), (rbm.kernel[...], rbm.hidden_bias[...])]
    for layer, (kernel, bias) in zip(network.layers, trained, strict=False):
        nnx.update(layer, {"kernel": kernel, "bias": bias})

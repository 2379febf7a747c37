"""The networks as ordinary NNX modules, which draw their own noise until `eval()` is called.

The classes that they extend take each step's seed as an argument instead, and so have no random
state to store in a model file.
"""

from collections.abc import Sequence
from typing import Any

from flax import nnx
from jax import Array

from rp_jax.core import hashing
from rp_jax.core.errors import InputError
from rp_jax.models.mlp import Network, Normal
from rp_jax.models.rbm import SPREAD, BoltzmannMachine, Visible
from rp_jax.models.resnet import ResidualNetwork


class Seeds(nnx.Module):
    """A stream of `hashing` seeds, which `train()` turns on and `eval()` turns off."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.rngs = nnx.Rngs(dropout=rngs.dropout() if "dropout" in rngs else rngs.params())
        self.deterministic = False

    def draw(self) -> Array:
        return hashing.seed_from(self.rngs.dropout())

    def draw_if_training(self) -> Array | None:
        return None if self.deterministic else self.draw()


class MLP(Network):
    """Rectified linear layers with dropout, after a projection layer if one is given.

    Args:
        sizes: The first dense layer's inputs, the hidden layers' sizes, and the number of outputs.
        projection: A `FixedProjection`, a `FineTunedProjection`, or any module with `sizes[0]`
            outputs.
        input_dropout: Share of the first dense layer's inputs dropped.
        hidden_dropout: Share of each hidden layer's outputs dropped.
        kernel_init: For the hidden layers. He's by default.
        rngs: For the initial weights and the dropout.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        *,
        projection: nnx.Module | None = None,
        input_dropout: float = 0.0,
        hidden_dropout: float = 0.0,
        kernel_init: Any = None,
        rngs: nnx.Rngs,
    ) -> None:
        if len(sizes) < 2:
            raise InputError(f"sizes must list at least the inputs and the outputs, got {sizes}")
        super().__init__(
            projection,
            sizes,
            input_dropout=input_dropout,
            hidden_dropout=hidden_dropout,
            kernel_init=kernel_init,
            rngs=rngs,
        )
        self.seeds = Seeds(rngs)

    def __call__(self, x: Any) -> Array:  # type: ignore[override]
        """`[n, sizes[-1]]` for `n` rows."""
        if self.projection is not None:
            x = self.projection(x)
        return self.dense_layers(x, self.seeds.draw_if_training())


class RBM(BoltzmannMachine):
    """A restricted Boltzmann machine. `rbm(v)` gives the features that it learns without labels.

    Args:
        inputs: Visible units.
        features: Hidden units.
        visible: "binary" for input in [0, 1], "gaussian" for standardised input, and "rectified"
            for the output of another RBM.
        kernel_init: By default normal, with a deviation of 0.01.
        rngs: For the initial weights and the sampling.
    """

    def __init__(
        self,
        inputs: int,
        features: int,
        *,
        visible: Visible = "gaussian",
        kernel_init: Any = None,
        rngs: nnx.Rngs,
    ) -> None:
        kernel_init = kernel_init or Normal(std=SPREAD)
        super().__init__(kernel_init(rngs.params(), (inputs, features)), visible=visible)
        self.seeds = Seeds(rngs)

    def loss(self, v: Array) -> Array:
        """`contrastive_divergence` with a fresh seed: pass `objective=RBM.loss` to `fit`."""
        return self.contrastive_divergence(v, self.seeds.draw())


class ResNet(ResidualNetwork):
    """The ResNet with stochastic depth. Its arguments are those of `ResidualNetwork`."""

    def __init__(
        self, shape: tuple[int, ...], classes: int, *, rngs: nnx.Rngs, **options: Any
    ) -> None:
        super().__init__(shape, classes, rngs=rngs, **options)
        self.seeds = Seeds(rngs)

    def __call__(self, images: Array) -> Array:  # type: ignore[override]
        """`[n, classes]` logits for `[n, height, width, channels]` images."""
        return super().__call__(images, self.seeds.draw_if_training())

"""The paper's schedule around any Optax optimizer, and lazy updates for sparse weights."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

LAZY = ("sgd", "adagrad", "adam", "rmsprop")
"""Optimizers that treat each weight alone, and so can update some rows without the others."""


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """An Optax optimizer whose rate decays exponentially and, for SGD, whose momentum rises.

    Attributes:
        name: A function in `optax` that takes a learning rate.
        learning_rate: At the first step.
        decay: What the rate is multiplied by over one epoch.
        l2: Adds `l2`/2 times the squared weights to the cost. Biases and BatchNorm are exempt.
        momentum: SGD's at the first step, and from `momentum_epochs` on; linear between.
        momentum_epochs: See `momentum`.
        nesterov: Whether SGD's momentum is Nesterov's.
        drops: Epochs at which the rate is divided by ten.
        l2_on_all: Whether `l2` takes in biases and BatchNorm too.
    """

    name: str = "sgd"
    learning_rate: float = 0.01
    decay: float = 1.0
    l2: float = 0.0
    momentum: tuple[float, float] = (0.5, 0.9)
    momentum_epochs: float = 10.0
    nesterov: bool = False
    drops: tuple[float, ...] = ()
    l2_on_all: bool = False

    def at(self, epoch: Array | float) -> optax.GradientTransformation:
        """The update rule at a fractional, possibly traced `epoch`."""
        rate = self.learning_rate * self.decay**epoch
        rate *= 0.1 ** sum(1.0 * (epoch >= drop) for drop in self.drops)
        options: dict[str, Any] = {}
        if self.name == "sgd":
            first, last = self.momentum
            options["nesterov"] = self.nesterov
            options["momentum"] = first + (last - first) * jnp.minimum(
                epoch / self.momentum_epochs, 1
            )
        elif self.name == "adagrad":  # Like SGD for rare features. Optax's 0.1 drowns them all.
            options = {"initial_accumulator_value": 0.0, "eps": 1e-6}
        rule = getattr(optax, self.name)(rate, **options)
        if not self.l2:
            return rule
        cost = optax.add_decayed_weights(
            self.l2, lambda p: jax.tree.map(lambda w: self.l2_on_all or w.ndim > 1, p)
        )
        return optax.chain(cost, rule)


def take_rows(tree: Any, rows: Array) -> Any:
    """The given rows of a table and of its optimizer's state. Step counts pass through."""
    return jax.tree.map(lambda x: x.at[rows].get(mode="clip") if x.ndim else x, tree)


def put_rows(tree: Any, rows: Array, new: Any) -> Any:
    """The inverse of `take_rows`, for distinct `rows`. Those out of range are dropped."""
    return jax.tree.map(lambda x, y: x.at[rows].set(y, mode="drop") if x.ndim else y, tree, new)

"""The paper's schedule around any Optax optimizer, and Adagrad by the row."""

import dataclasses
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import optax
from jax import Array

LAZY = ("sgd", "adagrad", "row_adagrad", "adam", "rmsprop")
"""Optimizers that treat each row alone, and so can update some rows without the others."""

_ADAGRAD_EPSILON = 1e-6


class Schedule(Protocol):
    """An update rule that may change as training goes on. Equal ones share a compiled step."""

    def at(self, epoch: Array | float) -> optax.GradientTransformation: ...


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """An Optax optimizer whose rate decays exponentially and, for SGD, whose momentum rises.

    Attributes:
        name: A function in `optax` that takes a learning rate, or "row_adagrad".
        learning_rate: At the first step.
        decay: What the rate is multiplied by over one epoch.
        l2: Adds `l2`/2 times the squared weights to the cost. Biases and BatchNorm are exempt.
        momentum: SGD's at the first step, and from `momentum_epochs` on; linear between.
        momentum_epochs: See `momentum`.
        nesterov: Whether SGD's momentum is Nesterov's.
        drops: Epochs at which the rate is divided by ten.
        l2_on_all: Whether `l2` takes in biases and BatchNorm too.
        weight_decay: Each step also shrinks the weights by this times the rate, as AdamW does.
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
    weight_decay: float = 0.0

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
        elif self.name == "adagrad":
            # Optax starts the sums at 0.1, which would keep a rare feature's steps tiny.
            options = {"initial_accumulator_value": 0.0, "eps": _ADAGRAD_EPSILON}
        make = row_adagrad if self.name == "row_adagrad" else getattr(optax, self.name)
        rule = make(rate, **options)
        if self.l2:
            rule = optax.chain(optax.add_decayed_weights(self.l2, self._is_penalised), rule)
        if self.weight_decay:
            shrink = optax.add_decayed_weights(-rate * self.weight_decay, self._is_penalised)
            rule = optax.chain(rule, shrink)
        return rule

    def _is_penalised(self, parameters: Any) -> Any:
        return jax.tree.map(lambda w: self.l2_on_all or w.ndim > 1, parameters)


def row_adagrad(learning_rate: Array | float) -> optax.GradientTransformation:
    """Adagrad with one sum for each row, of the mean square of that row's gradient.

    A wide table then needs almost no optimizer state. With one column it is plain Adagrad.
    """

    def mean_square(rows: Array) -> Array:
        return jnp.square(rows).mean(axis=tuple(range(1, rows.ndim)), keepdims=True)

    def init(weights: Any) -> Any:
        return optax.ScaleByRssState(
            jax.tree.map(lambda w: jnp.zeros_like(mean_square(w)), weights)
        )

    def update(gradient: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        sums = jax.tree.map(lambda s, g: s + mean_square(g), state.sum_of_squares, gradient)
        steps = jax.tree.map(
            lambda s, g: -learning_rate * g * jax.lax.rsqrt(s + _ADAGRAD_EPSILON), sums, gradient
        )
        return steps, optax.ScaleByRssState(sums)

    return optax.GradientTransformation(init, update)

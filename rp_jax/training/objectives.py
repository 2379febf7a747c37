"""What a training step minimises: a function of a model, a batch and a seed."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax import Array

from rp_jax.core.errors import InputError
from rp_jax.data.batching import Batch

Objective = Callable[[Any, Batch, Array], Array]


@dataclasses.dataclass(frozen=True)
class MeanLoss:
    """The weighted mean of the rows' losses. Equal ones share a compiled step.

    A batch's `y` is its targets, or a pair of those and any `[n, outputs]` to add to the network's.

    Attributes:
        row_losses: From `[n, outputs]` and the targets to `[n]`, such as a `Task`'s.
    """

    row_losses: Callable[[Array, Array], Array]

    def __call__(self, network: Any, batch: Batch, seed: Array) -> Array:
        targets, skip = batch.y if isinstance(batch.y, tuple) else (batch.y, None)
        outputs = network(batch.x, seed)
        losses = self.row_losses(outputs if skip is None else outputs + skip, targets)
        if losses.shape != batch.weight.shape:
            raise InputError(f"train.loss must give one number a row, got shape {losses.shape}")
        return (losses * batch.weight).mean()

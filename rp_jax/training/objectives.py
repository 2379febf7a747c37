"""Losses, as functions of a model, a batch and a seed."""

from collections.abc import Callable
from typing import Any

import optax
from jax import Array

from rp_jax.data.batching import Batch

Objective = Callable[[Any, Batch, Array], Array]


def cross_entropy(model: Any, batch: Batch, seed: Array) -> Array:
    """For class indices: logistic with one logit, as in the paper, else softmax."""
    logits = model(batch.x, seed)
    if logits.shape[1] == 1:
        losses = optax.sigmoid_binary_cross_entropy(logits[:, 0], batch.y)
    else:
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.y)
    return (losses * batch.weight).mean()

"""Making some classes count for more in the loss."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rp_jax.core.errors import InputError
from rp_jax.training.tasks import Classes, Task, spelling

ClassWeights = str | Mapping[Any, float]
"""Empty, "balanced", "LABEL:WEIGHT,..." or a mapping from labels to weights."""


def row_weights(
    task: Task, targets: np.ndarray, asked: ClassWeights, counts: np.ndarray | None = None
) -> np.ndarray:
    """Each row's weight in the loss, as float32 with a mean of 1.

    `counts` says how many rows each row stands for.
    """
    weight = np.ones(len(targets)) if counts is None else counts.astype(float)
    if asked and not isinstance(task, Classes):
        raise InputError("class weights need one class a row; remove train.class_weights")
    if asked == "balanced":
        weight = weight / np.bincount(targets, weight)[targets]
    elif asked and isinstance(task, Classes):
        weight = weight * _weight_of_each_class(task.classes, asked)[targets]
    return (weight / weight.mean()).astype(np.float32)


def _weight_of_each_class(classes: np.ndarray, asked: ClassWeights) -> np.ndarray:
    weights, places = np.ones(len(classes)), {spelling(c): i for i, c in enumerate(classes)}
    pairs: list[Any]
    if isinstance(asked, str):
        pairs = [pair.rpartition(":")[::2] for pair in asked.split(",")]
    else:
        pairs = list(asked.items())
        # As in scikit-learn, a mapping that has every class may have others too.
        if set(places) <= set(map(spelling, asked)):
            pairs = [pair for pair in pairs if spelling(pair[0]) in places]
    for label, weight in pairs:
        try:
            weights[places[spelling(label)]] = float(weight)
        except (KeyError, ValueError):
            raise InputError(
                f'class weights must be "balanced" or LABEL:WEIGHT,... with labels among '
                f"{', '.join(places)}; got {asked!r}"
            ) from None
    if not (np.isfinite(weights) & (weights > 0)).all():
        raise InputError(f"class weights must be positive, got {asked!r}")
    return weights

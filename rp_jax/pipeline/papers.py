"""A paper's run: one network, on the rows or images as they are, on one split."""

import numpy as np

from rp_jax.core.errors import InputError
from rp_jax.data.copies import content_keys
from rp_jax.data.dataset import Dataset, Examples
from rp_jax.training.checkpoints import Stage
from rp_jax.training.class_weights import ClassWeights, row_weights
from rp_jax.training.loop import Metrics
from rp_jax.training.metrics import Measured, measure
from rp_jax.training.splits import check_folds, joint_groups, validation_folds, with_known_classes
from rp_jax.training.supervised import NetworkTrainer, Side, TrainedNetwork, check_raw_width
from rp_jax.training.tasks import Task


def check_has_channels(images: Examples) -> None:
    """Refuses rows that a ResNet cannot convolve."""
    if images.X.ndim != 4:
        raise InputError(
            f"{images.name}: a ResNet needs [n, height, width, channels], got {images.X.shape}"
        )


def input_shape(data: Dataset) -> tuple[int, ...]:
    """Of one row, as the network takes it."""
    X, name = data.train.X, data.train.name
    if data.train.is_images:
        return X.shape[1:]
    if data.schema:
        raise InputError(f"{name}: a table's hashed ids are too large for features.weighting=raw")
    if not X.nnz:
        raise InputError(f"{name}: no row has a nonzero feature")
    d = data.d or 1 + max(int(block.ids.max(initial=0)) for _, block in X.blocks())
    return (check_raw_width(d, name),)


def rows_to_hold_out(examples: Examples, task: Task, share: float, seed: int) -> np.ndarray:
    """About `share` of each class, keeping groups and copies whole."""
    strata = task.strata(task.encode(examples.y, examples.name))
    groups = joint_groups(content_keys(examples, strata=len(np.unique(strata))), examples.groups)
    return check_folds(validation_folds(strata, groups, share, 1, seed), examples)[0]


def train(
    data: Dataset,
    held_rows: np.ndarray,
    trainer: NetworkTrainer,
    class_weights: ClassWeights,
    counts: np.ndarray | None,
    stage: Stage,
) -> tuple[TrainedNetwork, Measured]:
    """Trains without `held_rows`, and measures on those or else on `data.validation`.

    On images the curve shows the test error too, as the initialization paper's figures do. No
    choice depends on it.
    """
    task, examples = trainer.task, data.train
    targets = task.encode(examples.y, examples.name)
    weight = row_weights(task, targets, class_weights, counts)

    def side(rows: np.ndarray | slice) -> Side:
        return Side(examples.subset(rows).X, targets[rows], weight[rows])

    def other_side(other: Examples) -> Side:
        return Side(other.X, task.encode(other.y, other.name), np.ones(len(other.y), np.float32))

    training, held = side(slice(None)), {}
    if data.validation:
        held["validation"] = other_side(with_known_classes(data.validation, task))
    else:
        training = side(np.delete(np.arange(len(targets)), held_rows))
        held["validation"] = side(held_rows)
    if data.test and examples.is_images:
        held["test"] = other_side(data.test)

    def metrics(outputs: list[np.ndarray]) -> Metrics:
        found: dict[str, float | None] = {}
        for (part, rows), each in zip(held.items(), outputs, strict=True):
            measured = measure(task, each, rows.targets, rows.weight)
            found |= {f"{part}_loss": measured.loss(), f"{part}_error": measured.error()}
        return {name: value for name, value in found.items() if value is not None}

    trainer.check_resources(stage)
    stage = stage if examples.is_images else stage / "fold1"
    sides = list(held.values())
    trained = trainer.train(training, sides, measure=metrics, stage=stage, label="Training")
    return trained, measure(task, trained.held_outputs[0], held["validation"].targets)

"""The network's settings for some rows, wherever the config leaves them to the data.

docs/accuracy.md shows what each choice is worth.
"""

from typing import Any

import numpy as np

from rp_jax.auto.rows import Rows
from rp_jax.auto.weighting import NO_BAG, rows_with_each_feature
from rp_jax.data.batching import round_up_size
from rp_jax.training.tasks import Classes, Task

_SHORT = 24  # nonzeros in a row, up to which they are columns and not a bag of words
_LONG = 64  # nonzeros in a row, from which some can be dropped and the rest still say as much
_LARGE = 500_000  # nonzeros
_PATIENCE_NONZEROS = 2_000_000  # that may be trained on without progress
_SMALL_WEIGHTS = 7 << 15  # that even narrow data may have: under half a megabyte
_MOST_WEIGHTS = 1 << 22

_COMMON = {
    "projection.optimizer": "row_adagrad",
    "projection.learning_rate": 0.1,
    "projection.weight_decay": 0.01,
    "train.learning_rate": 3e-3,
    "train.l2": 0.0,
    "train.weight_decay": 0.0,
    "train.average": 0.5,
    "train.epochs": 60,
    "model.skip": 0.9,
}
_BAGS = {
    "projection.relu": True,
    "projection.pairs": 0,
    "projection.init_scale": 0.01,
    "features.dropout": 0.0,
    "model.hidden": (),
    "model.input_dropout": 0.3,
    "model.hidden_dropout": 0.4,
}
_COLUMNS = {
    "projection.dim": 64,
    "projection.relu": False,
    "projection.pairs": 32,
    "projection.init_scale": 0.1,
    "features.dropout": 0.1,
    "model.hidden": (128,),
    "model.input_dropout": 0.0,
    "model.hidden_dropout": 0.1,
}
# Many rows of few features can support a deeper network, which goes on improving for longer.
_DEEP = {
    "projection.dim": 128,
    "projection.pairs": 0,
    "projection.init_scale": 0.5,
    "projection.learning_rate": 0.03,
    "projection.weight_decay": 0.0,
    "features.dropout": 0.0,
    "model.hidden": (256, 256),
    "model.hidden_dropout": 0.0,
    "train.learning_rate": 6e-3,
    "train.weight_decay": 0.1,
    "train.average": 0.8,
}

COUNT_NETWORK: dict[str, Any] = {"hidden": (128, 64), "input_dropout": 0.0, "hidden_dropout": 0.1}
"""The layers that turn label counts into outputs."""


def embedding_fields(task: Task, rows: Rows, is_counts: bool) -> dict[str, Any]:
    """The default network's config fields for these rows."""
    n, nonzeros = len(rows), rows.numbered.nnz
    is_table, is_long = rows.bags is not None, nonzeros > _LONG * n
    if rows.bags is not None:
        is_bags = np.mean(rows.bags != NO_BAG) > 0.5
    else:
        is_bags = is_counts and nonzeros > _SHORT * n
    fields = _COMMON | (_BAGS if is_bags else _COLUMNS)
    fields["train.batch_size"] = 32 if n < 1000 else 128 if n < 50_000 else 256
    # The loss can stand still for a while before features begin to meet. Wait longer where that
    # is likely, and where epochs are cheap.
    fields["train.patience"] = int(np.clip(_PATIENCE_NONZEROS // nonzeros, 2 if is_bags else 4, 12))
    if task.outputs > 2 and (is_long or isinstance(task, Classes)):
        # Outputs that are trained together gain more from one another than from the baseline.
        fields["model.skip"] = 0.4
    if is_bags and task.outputs > 2:
        fields["projection.dim"] = 128 if task.outputs > 32 else 64
        fields["features.dropout"] = 0.6 if is_long else 0.0
    elif is_bags:
        fields["projection.dim"] = 64 if nonzeros < _LARGE else 32
        if not is_long:  # In a short text, one word can turn the meaning of the others.
            fields |= {"projection.pairs": 16, "projection.init_scale": 0.1}
    elif n >= max(5000, 50 * rows.features):
        fields |= _DEEP
    elif not is_counts and not is_table:
        fields["features.dropout"] = 0.0  # Measurements do not stand in for one another.
    return fields


def frequent_features(rows: Rows, k: int, outputs: int) -> int:
    """How many features get a row of the projection. They are numbered from the most frequent.

    In half precision their rows take about as much space as four weights for every feature would.
    """
    counts = rows_with_each_feature(rows.numbered, rows.features)
    # A network learns rows by heart from features that few rows have.
    fewest = np.clip(len(rows) / 10_000, 3, 20) if len(rows) >= 1000 else 1
    enough = int(np.sum(counts >= fewest))
    if enough == rows.features:  # Spare rows go unused, and let small data share compiled steps.
        enough = max(64, round_up_size(enough))
    weights = max(_SMALL_WEIGHTS, 8 * rows.features)
    weights += 2 * outputs * rows.features if outputs > 2 else 0
    if rows.bags is not None:
        weights = _MOST_WEIGHTS
    return int(max(1, min(enough, min(weights, _MOST_WEIGHTS) // k)))

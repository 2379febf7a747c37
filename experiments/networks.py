"""The config for each data set, scheme and kind of layer in the RP-layer paper, at either size."""

from typing import Any

from ml_collections import ConfigDict

from experiments.common import Experiment, shipped, training
from rp_jax import paper_config
from rp_jax.pipeline.config import updated
from rp_jax.sweep import Cell

CONFIGS = {
    "mnist": "mnist_achlioptas",
    "synthetic": "synthetic_countsketch",
    "webspam": "webspam_countsketch",
    "url": "url_countsketch",
    "kdda": "kdda_srht",
    "kddb": "kddb_srht",
}

SHRINK = 16
"""The reduced synthetic data has this many times fewer rows and features, and is that much denser.

That keeps the nonzeros of a row and the rows of a feature. k shrinks by its root, which keeps Li's
matrix as sparse as Count Sketch's, and so does a batch, which keeps its nonzeros in each column.
"""

# Where the config is for one kind of layer, what the other kind needs instead.
_FIXED = {"projection.mode": "fixed", "pretrain.epochs": 2} | {
    f"projection.{field}": paper_config().projection[field]  # A fixed layer has no use for these.
    for field in ("update_share", "init_scale", "learning_rate")
}
_FINETUNED: dict[str, dict[str, Any]] = {
    "mnist": {
        "features.dropout": 0.15,
        "model.input_dropout": 0.2,
        "model.hidden_dropout": 0.2,
        "projection.learning_rate": 0.2,
        "train.learning_rate": 0.2,
        "train.l2": 1.5e-4,
    },
    "synthetic": {
        # In a small batch a column has two or three nonzeros, and BatchNorm erases their size.
        "train.batch_size": 2048,
        # Unless the L2 cost soon shrinks He's weights, the network learns to tell a row's size from
        # dropout's noise, which is gone when it predicts.
        "train.l2": 2.5e-3,
        "model.hidden_dropout": 0.2,
        "projection.learning_rate": 128.0,
        "train.learning_rate": 0.15,
        "train.epochs": 6,
        "train.decay": 0.6,
    },
}


def own_sets(experiment: Experiment) -> list[str]:
    """Each NAME with a NAME/train.svm* in the data folder."""
    files = experiment.data.glob("*/train.svm*") if experiment.data else []
    return sorted({file.parent.name for file in files})


def network(experiment: Experiment, data: str, scheme: str, layer: str = "fixed") -> ConfigDict:
    """`layer` is "fixed", or if fine-tuned, "linear" or "relu". Other data trains as url does."""
    config = shipped(CONFIGS.get(data, CONFIGS["url"]), _source(experiment, data))
    changes: dict[str, Any] = {"projection.scheme": scheme, "projection.relu": layer == "relu"}
    if layer != "fixed":
        changes |= {"projection.mode": "finetuned", "pretrain.epochs": 0} | _FINETUNED.get(data, {})
    elif config.projection.mode != "fixed":
        changes |= _FIXED
    elif (data, scheme) == ("mnist", "count_sketch"):
        # Columns that get only corner pixels have huge outliers once standardised.
        changes["train.learning_rate"] = 0.06
    if (scheme, layer) != ("count_sketch", "fixed"):  # One baseline for a data set is enough.
        changes["linear"] = "off"
    config = updated(config, changes)
    return updated(config, _reduction(config)) if experiment.is_reduced else config


def cell(experiment: Experiment, data: str, scheme: str, layer: str = "fixed") -> Cell:
    return training(f"{data}-{scheme}-{layer}", network(experiment, data, scheme, layer))


def _source(experiment: Experiment, data: str) -> dict[str, Any]:
    if experiment.data and data not in CONFIGS:
        train, test = (
            next((experiment.data / data).glob(f"{p}.svm*"), "") for p in ("train", "test")
        )
        return {"data.name": "file", "data.path": train, "data.test_path": test}
    return {"data.path": experiment.local(data)}


def _reduction(config: ConfigDict) -> dict[str, Any]:
    train = config.train
    epochs = {"mnist": 20, "synthetic": train.epochs}.get(config.data.name, 8)
    changes = {
        "model.hidden": (500, 500),
        "pretrain.epochs": min(config.pretrain.epochs, 2),
        "train.epochs": epochs,
        "train.decay": train.decay ** (train.epochs / epochs),
        "train.momentum_epochs": train.momentum_epochs * epochs / train.epochs,
    }
    if config.data.name == "synthetic":
        root = int(SHRINK**0.5)
        changes |= {
            "synthetic.rows": config.synthetic.rows // SHRINK,
            "synthetic.features": config.synthetic.features // SHRINK,
            "synthetic.density": config.synthetic.density * SHRINK,
            "projection.dim": config.projection.dim // root,
            "train.batch_size": train.batch_size // root,
            "train.l2": train.l2 * root,  # An epoch's fewer steps then shrink the weights as far.
        }
        if config.projection.mode == "finetuned":  # A row then moves its own weights as far.
            changes["projection.learning_rate"] = config.projection.learning_rate / root
    return changes

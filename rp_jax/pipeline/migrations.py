"""Reading what earlier releases stored: model files of format 1, and their stopped runs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rp_jax.pipeline.fields import FIELDS
from rp_jax.system.files import read_json
from rp_jax.training.checkpoints import Stage, has_progress

_FIRST_FORMAT_FIELDS = """
    data.mirror data.name data.path data.test_path data.train_days features.dropout
    features.weighting init.gamma init.scheme linear model.augment model.depth model.drop
    model.dtype model.hidden model.hidden_dropout model.input_dropout model.kind model.visible
    pretrain.epochs pretrain.l2 pretrain.learning_rate projection.batch_norm projection.density
    projection.dim projection.init_scale projection.l2 projection.learning_rate projection.mode
    projection.nonzeros projection.optimizer projection.relu projection.scheme
    projection.update_share seed synthetic.density synthetic.features synthetic.noise_mean
    synthetic.noise_std synthetic.rows synthetic.seed synthetic.significant train.batch_size
    train.class_weights train.decay train.epochs train.l2 train.learning_rate train.momentum_end
    train.momentum_epochs train.momentum_start train.nesterov train.optimizer train.patience
    train.rate_drops train.refit train.validation_share verbose
"""


def current_header(header: dict[str, Any]) -> dict[str, Any]:
    """A model file's header in today's format. The arrays of format 1 need no change."""
    if header["format"] != 1:
        return header
    is_images, ensemble = "shape" in header, None
    if not is_images:
        ensemble = {name: header[name] for name in ("network_input", "linear", "blends")}
        weightings = header["weightings"].items()
        ensemble["weightings"] = {name: {"counts": x, "bag_length": 1.0} for name, x in weightings}
        ensemble |= {"skip": None, "count_model": None}
    task = {"classes": header["classes"], "positive": 1, "shares_logit": not is_images}
    return {
        "task": {"kind": "classes"} | task,
        "architecture": {"name": "image" if is_images else "projection"} | header["architecture"],
        "shape": header["shape"] if is_images else [header["d"]],
        "schema": None,
        "width": None,
        "is_dense": False,
        "scheme_sample": [],
        "ensemble": ensemble,
    }


def identifying_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The dotted fields from which a run's folder gets its name.

    A field that was added later counts only if it is set, so that earlier runs are still found.
    """
    first = _FIRST_FORMAT_FIELDS.split()
    return {name: x for name, x in fields.items() if name in first or x != FIELDS[name].value}


def holds_first_format_run(folder: Path) -> bool:
    """Whether a release that wrote no "format" into config.json began the run in `folder`.

    Such a run goes on as it began: with the paper's layer, that release's defaults, its folds
    and its choice of the best epoch.
    """
    fields = read_json(folder / "config.json")
    has_work = has_progress(folder) or (folder / "model.npz").exists()
    return "data.fingerprint" in fields and "format" not in fields and has_work


def first_format_folds(
    classes: np.ndarray, *, nonzeros: int, share: float, refit: bool, seed: int
) -> list[np.ndarray]:
    """The rows that such a run held out. Its checkpoints have been trained on the others."""
    count = int(np.clip(2_000_000 // (nonzeros + 20 * len(classes)), 1, 5)) if refit else 1
    stride = round(1 / (max(share, 0.2) if count > 1 else share))
    shuffled = np.random.default_rng([seed, 0]).permutation(len(classes))
    by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
    by_class = by_class[np.bincount(classes)[classes[by_class]] > 1]
    return [np.sort(by_class[i::stride]) for i in range(min(stride, count, len(by_class)))]


def first_format_weighting_losses(stage: Stage) -> dict[str, float]:
    """The linear models' losses by which such a run chose its network's weighting, if it kept them.

    Today's solver could rank two close weightings the other way round.
    """
    if sampled := (stage / "sample").latest():
        return {name: loss for name, (loss, _) in sampled.items()}
    return {name: loss for loss, name, *_ in (stage / "linear").latest() or ()}

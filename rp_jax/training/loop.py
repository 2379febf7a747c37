"""The one training loop."""

import contextlib
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from flax import nnx
from tqdm import tqdm

from rp_jax.core.forks import check_not_forked
from rp_jax.data.batching import Batches
from rp_jax.system import devices
from rp_jax.training.checkpoints import Stage
from rp_jax.training.named_arrays import restore_tree
from rp_jax.training.objectives import Objective
from rp_jax.training.optimizers import Schedule
from rp_jax.training.run_state import History, Metrics, Run
from rp_jax.training.side_by_side import RunsSideBySide
from rp_jax.training.step import begin

__all__ = ["History", "Metrics", "fit", "is_finished"]

_DIVERGED = "training diverged in epoch {}; lower train.learning_rate and projection.learning_rate"
_FEWEST_STEPS = 100  # without progress before stopping, however short the epochs
_LOGGED_EVERY = 5.0  # seconds, at the least, between epochs' lines where there is no terminal


def fit(
    model: nnx.Module,
    objective: Objective,
    batches: Batches,
    *,
    optimizer: Schedule,
    sparse_optimizer: Schedule | None = None,
    is_lazy: bool = True,
    update_share: float = 1.0,
    epochs: int,
    validate: Callable[[Any], Metrics] | None = None,
    patience: int = 0,
    min_progress: float = 0.01,
    keeps_small_gains: bool = True,
    average: float | None = None,
    seed: int = 0,
    label: str | None = None,
    stage: Stage | None = None,
    diverged: str = _DIVERGED,
    is_side_by_side: bool = False,
) -> History:
    """Trains `model` in place, on all devices.

    Args:
        model: Any NNX module.
        objective: `(model, batch, seed)` to a scalar loss.
        batches: The training rows.
        optimizer: For the dense parameters.
        sparse_optimizer: For the `SparseParam`s. Without it, `optimizer` takes them too.
        is_lazy: Whether only the rows of a `SparseParam` that a batch reads are updated.
        update_share: `sparse_optimizer` is run on this share of the batches, drawn at random.
        epochs: The most to run.
        validate: Measures a model after each epoch. It returns at least "validation_loss".
        patience: Stop after this many epochs (and 100 steps) without progress, and keep the
            best epoch's weights. Zero runs every epoch and keeps the last.
        min_progress: The relative fall in validation loss that counts as progress.
        keeps_small_gains: Whether an epoch that gains less than that can still be the best.
        average: If set, validation and the kept weights use a moving average of the parameters,
            taken once an epoch with this decay and corrected for its start, as Adam's moments are.
        seed: For dropout and the choice of batches to update on.
        label: The progress bar's title, or `None` for silence.
        stage: Where to keep checkpoints and TensorBoard's files, and to resume from.
        diverged: The error for a loss that is not finite, with a place for the epoch.
        is_side_by_side: Whether `model` is several, from `side_by_side.stacked`. `objective` and
            `validate` still take one. They all run every epoch, so `patience` must be zero.
    """
    check_not_forked()
    stage = stage or Stage()
    saved = stage.latest() or {}
    devices.check_agreed("checkpoint", [list(saved), saved.get("position")])
    if "weights" in saved:
        nnx.update(model, restore_tree(nnx.state(model), saved["weights"]))
        return History(*saved["history"])
    setup, state = begin(
        model,
        objective,
        optimizer,
        sparse_optimizer,
        steps_per_epoch=len(batches),
        seed=seed,
        is_lazy=is_lazy,
        is_side_by_side=is_side_by_side,
    )
    kind = RunsSideBySide if is_side_by_side else Run
    run = kind(setup, state, stage, saved, len(batches), average, diverged)
    del state, saved
    at, total, logged = run.at, epochs * len(batches), stage.clock()
    hidden = True if label is None else None  # tqdm takes None to mean "unless on a terminal"
    progress = tqdm(desc=label, initial=run.steps, total=total, leave=False, disable=hidden)
    chunks = batches.chunks(range(at.epoch, epochs + 1), at.batch)
    with progress, contextlib.closing(chunks), run.pauses.holding_signals():
        for epoch in range(at.epoch, epochs + 1):
            updates = np.random.default_rng([seed, epoch, 1]).random(len(batches)) < update_share
            while at.batch < len(batches):
                chunk, count = next(chunks)
                run.train_on(chunk, updates[at.batch : at.batch + count])
                progress.update(count)
            metrics = run.end_epoch(validate)
            text = _readable(metrics)
            progress.set_postfix_str(text)
            if label and progress.disable and stage.clock() - logged >= _LOGGED_EVERY:
                print(f"{label}: {text}", file=sys.stderr)
                logged = stage.clock()
            if not (validate and patience):
                at.best_epoch = epoch
                continue
            stalled = epoch - _last_progress(at.curve, min_progress)
            if keeps_small_gains or not stalled:
                run.keep_if_best(metrics["validation_loss"])
            if stalled >= max(patience, _FEWEST_STEPS / len(batches)):
                break
        weights, history = run.finish()
    nnx.update(model, weights)
    return history


def _last_progress(curve: list[Metrics], min_progress: float) -> int:
    """The last epoch whose validation loss was `min_progress` below that of the last such epoch."""
    last, bar = 0, math.inf
    for epoch, metrics in enumerate(curve, 1):
        loss = metrics["validation_loss"]
        if loss < bar:
            last, bar = epoch, loss - min_progress * abs(loss)
    return last


def is_finished(stage: Stage) -> bool:
    """Whether `fit` would only load its weights."""
    return "weights" in (stage.latest() or {})


def _readable(metrics: Metrics) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in metrics.items())

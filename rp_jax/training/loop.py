"""The one training loop."""

import math
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tqdm.auto import tqdm

from rp_jax.data.batching import Batches
from rp_jax.errors import DivergedError
from rp_jax.host.runtime import ahead
from rp_jax.training.objectives import Objective
from rp_jax.training.optimizers import Optimizer
from rp_jax.training.step import begin, step

Metrics = dict[str, float]

_PROGRESS = 0.01  # the relative fall in validation loss that makes an epoch the new best
_FEWEST_STEPS = 100  # without progress before stopping, however short the epochs


class History(NamedTuple):
    """One entry of `curve` for each epoch run, and the epoch (from 1) whose weights were kept."""

    curve: list[Metrics]
    best_epoch: int


def fit(
    model: nnx.Module,
    objective: Objective,
    batches: Batches,
    *,
    optimizer: Optimizer,
    sparse_optimizer: Optimizer,
    update_share: float = 1.0,
    epochs: int,
    validate: Callable[[Any], Metrics] | None = None,
    patience: int = 0,
    seed: int = 0,
    label: str | None = None,
) -> History:
    """Trains `model` in place.

    Args:
        model: Any NNX module.
        objective: `(model, batch, seed)` to a scalar loss.
        batches: The training rows.
        optimizer: For the dense parameters.
        sparse_optimizer: For a fine-tuned projection's weights, which update lazily.
        update_share: Those weights are updated on this share of the batches, drawn at random.
        epochs: The most to run.
        validate: Measures a model after each epoch. It returns at least "validation_loss".
        patience: Stop after this many epochs (and 100 steps) without progress, and keep the
            best epoch's weights. Zero runs every epoch and keeps the last.
        seed: For dropout and the choice of batches to update on.
        label: The progress bar's title, or `None` for silence.
    """
    trainer, state = begin(
        model, objective, optimizer, sparse_optimizer, steps_per_epoch=len(batches), seed=seed
    )
    curve: list[Metrics] = []
    best, best_epoch, lowest, started = None, 0, math.inf, time.perf_counter()
    hidden = True if label is None else None  # tqdm takes None to mean "unless on a terminal"
    with tqdm(desc=label, total=epochs * len(batches), leave=False, disable=hidden) as progress:
        for epoch in range(1, epochs + 1):
            updates = np.random.default_rng([seed, epoch, 1]).random(len(batches)) < update_share
            for batch, update in zip(ahead(batches.epoch(epoch)), updates, strict=True):
                state = step(trainer, state, batch, bool(update))
                progress.update()
            metrics = {"epoch": epoch, "train_loss": float(state.loss) / len(batches)}
            state = state._replace(loss=jnp.zeros_like(state.loss))
            metrics |= validate(trainer.model(state)) if validate else {}
            if not all(map(math.isfinite, metrics.values())):
                raise DivergedError(f"training diverged in epoch {epoch}; lower the learning rates")
            curve.append(metrics | {"seconds": time.perf_counter() - started})
            _show(progress, label, metrics)
            if not (validate and patience):
                best_epoch = epoch
            elif metrics["validation_loss"] < (1 - _PROGRESS) * lowest:
                best, best_epoch = _copy(nnx.state(trainer.model(state))), epoch
                lowest = metrics["validation_loss"]
            elif epoch - best_epoch >= max(patience, _FEWEST_STEPS / len(batches)):
                break
    nnx.update(model, nnx.state(trainer.model(state)) if best is None else best)
    return History(curve, best_epoch)


_copy = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))


def _show(progress: tqdm, label: str | None, metrics: Metrics) -> None:
    """Beside the bar on a terminal, and as a line an epoch in a log."""
    text = ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in metrics.items())
    progress.set_postfix_str(text)
    if label is not None and progress.disable:
        print(f"{label}: {text}", file=sys.stderr)

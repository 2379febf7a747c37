"""The one training loop."""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tqdm import tqdm

from rp_jax.core.errors import DivergedError
from rp_jax.data.batching import Batches
from rp_jax.system import devices
from rp_jax.training.checkpoints import Stage, arrays_by_path, has_progress, restore_tree
from rp_jax.training.objectives import Objective
from rp_jax.training.optimizers import Schedule
from rp_jax.training.pauses import PauseSchedule, stop
from rp_jax.training.step import Setup, State, begin, step
from rp_jax.training.tensorboard import CurveWriter

Metrics = dict[str, float]

_DIVERGED = "training diverged in epoch {}; lower train.learning_rate and projection.learning_rate"
_FEWEST_STEPS = 100  # without progress before stopping, however short the epochs
_LOGGED_EVERY = 5.0  # seconds, at the least, between epochs' lines where there is no terminal
_SHOWN_EVERY = 100  # steps, at the least, in a point of TensorBoard's batch loss


class History(NamedTuple):
    """One entry of `curve` for each epoch run, and the epoch (from 1) whose weights were kept."""

    curve: list[Metrics]
    best_epoch: int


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
    average: float | None = None,
    seed: int = 0,
    label: str | None = None,
    stage: Stage | None = None,
    diverged: str = _DIVERGED,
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
        average: If set, validation and the kept weights use a moving average of the parameters,
            taken once an epoch with this decay and corrected for its start, as Adam's moments are.
        seed: For dropout and the choice of batches to update on.
        label: The progress bar's title, or `None` for silence.
        stage: Where to keep checkpoints and TensorBoard's files, and to resume from.
        diverged: The error for a loss that is not finite, with a place for the epoch.
    """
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
    )
    run = _Run(setup, state, stage, saved, len(batches), average, diverged)
    del state, saved
    at, total, logged = run.at, epochs * len(batches), stage.clock()
    hidden = True if label is None else None  # tqdm takes None to mean "unless on a terminal"
    progress = tqdm(desc=label, initial=run.steps, total=total, leave=False, disable=hidden)
    with progress, run.pauses.holding_signals():
        for epoch in range(at.epoch, epochs + 1):
            updates = np.random.default_rng([seed, epoch, 1]).random(len(batches)) < update_share
            for batch in batches.epoch(epoch, at.batch):
                run.state = step(setup, run.state, batch, bool(updates[at.batch]))
                devices.throttle(run.state.loss)
                at.batch += 1
                progress.update()
                if run.pauses.stepped():
                    run.pause()
            metrics = run.end_epoch(validate)
            progress.set_postfix_str(text := _readable(metrics))
            if label and progress.disable and stage.clock() - logged >= _LOGGED_EVERY:
                print(f"{label}: {text}", file=sys.stderr)
                logged = stage.clock()
            if not (validate and patience):
                at.best_epoch = epoch
                continue
            if metrics["validation_loss"] < at.lowest:
                run.best, at.best_epoch = _copy(nnx.state(run.model())), epoch
                at.lowest = metrics["validation_loss"]
            stalled = epoch - _last_progress(at.curve, min_progress)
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


@dataclasses.dataclass
class _Position:
    """The epoch under way, the batches done in it, and what the epochs before it came to."""

    epoch: int = 1
    batch: int = 0
    curve: list[Metrics] = dataclasses.field(default_factory=list)
    best_epoch: int = 0
    lowest: float = math.inf


class _Run:
    """All that a checkpoint holds, from `saved` if that is not empty."""

    def __init__(
        self,
        setup: Setup,
        state: State,
        stage: Stage,
        saved: dict[str, Any],
        batches: int,
        decay: float | None,
        diverged: str,
    ) -> None:
        self._setup, self._stage, self._batches = setup, stage, batches
        self._decay, self._diverged = decay, diverged
        self._average: Any = None
        self.at, self.best = _Position(**saved.get("position", {})), None
        if saved:
            restored = restore_tree(state._replace(gradient=None), saved["state"])
            state = restored._replace(gradient=state.gradient)
            if saved["best"]:
                self.best = restore_tree(nnx.state(setup.model(state)), saved["best"])
            if saved.get("average"):
                parameters = nnx.state(setup.model(state), nnx.Param)
                self._average = restore_tree(parameters, saved["average"])
        self._shown = self.at.batch, float(state.loss)
        self.state = devices.replicated(state)
        self.pauses, self._curves = PauseSchedule(stage), CurveWriter(stage, self.steps)
        self._is_saved = bool(saved)
        self._started = stage.clock() - saved.get("seconds", 0)

    @property
    def steps(self) -> int:
        return (self.at.epoch - 1) * self._batches + self.at.batch

    def model(self) -> Any:
        """The model to validate and to keep. It shares its arrays with the run."""
        state = devices.local(self.state)
        if self._average is None:
            return self._setup.model(state)
        return nnx.merge(self._setup.graph, self._average, state.rest)

    def _update_average(self, decay: float) -> None:
        parameters = nnx.state(self._setup.model(devices.local(self.state)), nnx.Param)
        if self._average is None:
            self._average = _copy(parameters)
        else:
            share = (1 - decay) / (1 - decay**self.at.epoch)
            self._average = _moved_towards(self._average, parameters, share)

    def pause(self, *, is_long: bool = False) -> None:
        loss, (batch, before) = float(devices.local(self.state.loss)), self._shown
        self._check([loss])
        if (count := self.at.batch - batch) >= _SHOWN_EVERY:
            self._curves.write(self.steps, {"batch_loss": (loss - before) / count})
            self._shown = self.at.batch, loss
        decision = self.pauses.decide(is_long=is_long)
        if decision.save:
            with self.pauses.saving():
                self._save()
        if decision.stop:
            devices.wait_for_hosts()
            if devices.is_leader():
                print("\nSaved a checkpoint. The same command resumes from it.", file=sys.stderr)
            stop(decision.stop)

    def end_epoch(self, validate: Callable[[Any], Metrics] | None) -> Metrics:
        self.pause(is_long=validate is not None)
        metrics = {"train_loss": float(devices.local(self.state.loss)) / self._batches}
        if self._decay:
            self._update_average(self._decay)
        metrics |= validate(self.model()) if validate else {}
        self._check(list(metrics.values()))
        self._curves.write(self.steps, metrics)
        metrics = {"epoch": self.at.epoch} | metrics
        self.at.curve.append(metrics | {"seconds": self._stage.clock() - self._started})
        self.state = self.state._replace(loss=_zeroed(self.state.loss))
        self.at.epoch, self.at.batch, self._shown = self.at.epoch + 1, 0, (0, 0.0)
        return metrics

    def finish(self) -> tuple[Any, History]:
        weights = nnx.state(self.model()) if self.best is None else self.best
        self._check(jax.device_get(jax.tree.leaves(weights)))
        history = History(self.at.curve, self.at.best_epoch)
        if self._is_saved or self.pauses.has_unsaved_work:
            self._stage.save({"weights": arrays_by_path(weights), "history": history})
        return weights, history

    def _save(self) -> None:
        state = jax.device_get(arrays_by_path(devices.local(self.state._replace(gradient=None))))
        self._check(list(state.values()))
        position, seconds = dataclasses.asdict(self.at), self._stage.clock() - self._started
        self._stage.save(
            {
                "position": position,
                "seconds": seconds,
                "state": state,
                "best": arrays_by_path(self.best),
                "average": arrays_by_path(self._average),
            }
        )
        self._is_saved = True

    def _check(self, values: list[Any]) -> None:
        if all(np.isfinite(value).all() for value in values):
            return
        text = self._diverged.format(self.at.epoch)
        if has_progress(self._stage.workdir):
            text += ", in another workdir"
        if self._is_saved:
            text += f"; the last good checkpoint is in {self._stage.folder}"
        raise DivergedError(text)


_copy = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))
_zeroed = jax.jit(lambda x: x - x)  # on the devices that `x` is on


@functools.partial(jax.jit, donate_argnums=0)
def _moved_towards(average: Any, parameters: Any, share: float) -> Any:
    return jax.tree.map(lambda a, p: a + share * (p - a), average, parameters)


def _readable(metrics: Metrics) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in metrics.items())

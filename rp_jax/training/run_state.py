"""A training run between two steps: all that a checkpoint holds, and what is done at a pause."""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from rp_jax.core.errors import DivergedError
from rp_jax.data.batching import Chunk
from rp_jax.system import devices
from rp_jax.training.checkpoints import Stage, has_progress
from rp_jax.training.named_arrays import arrays_by_path, restore_tree
from rp_jax.training.pauses import PauseSchedule, end_on_signal
from rp_jax.training.step import Setup, State, copied, take_steps
from rp_jax.training.tensorboard import CurveWriter

Metrics = dict[str, float]

_SHOWN_EVERY = 100  # steps, at the least, in a point of TensorBoard's batch loss


class History(NamedTuple):
    """One entry of `curve` for each epoch run, and the epoch (from 1) whose weights were kept."""

    curve: list[Metrics]
    best_epoch: int


@dataclasses.dataclass
class Position:
    """The epoch under way, the batches done in it, and the earlier epochs' results.

    `lowest` is the validation loss of `best_epoch`. The names are part of the checkpoints' format.
    """

    epoch: int = 1
    batch: int = 0
    curve: list[Metrics] = dataclasses.field(default_factory=list)
    best_epoch: int = 0
    lowest: float = math.inf


class Run:
    """A run from `state`, or from the checkpoint `saved` if that is not empty."""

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
        self.at, self._best = Position(), None
        if saved:
            self.at = Position(**saved["position"])
            restored = restore_tree(state._replace(gradient=None), saved["state"])
            state = restored._replace(gradient=state.gradient)
            if saved["best"]:
                self._best = restore_tree(nnx.state(setup.model(state)), saved["best"])
            if saved.get("average"):
                parameters = nnx.state(setup.model(state), nnx.Param)
                self._average = restore_tree(parameters, saved["average"])
        self.state = devices.replicated(state)
        self._shown = self.at.batch, self._loss()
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

    def variables(self) -> nnx.State:
        return nnx.state(self.model())

    def _update_average(self, decay: float) -> None:
        parameters = nnx.state(self._setup.model(devices.local(self.state)), nnx.Param)
        if self._average is None:
            self._average = copied(parameters)
        else:
            share = (1 - decay) / (1 - decay**self.at.epoch)
            self._average = _moved_towards(self._average, parameters, share)

    def train_on(self, chunk: Chunk, updates: np.ndarray) -> None:
        """Takes a step for each of `updates`, which say whether it updates the sparse weights."""
        start = 0
        while start < len(updates):
            ahead = updates[start : start + self.pauses.steps_left]
            count = int(np.cumprod(ahead == ahead[0]).sum())  # One call runs steps of one kind.
            stop = start + count
            self.state = take_steps(self._setup, self.state, chunk, start, stop, bool(ahead[0]))
            self.at.batch, start = self.at.batch + count, stop
            if self.pauses.stepped(count):
                self.pause()

    def pause(self, *, is_long: bool = False) -> None:
        loss, (batch, before) = self._loss(), self._shown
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
            end_on_signal(decision.stop)

    def end_epoch(self, validate: Callable[[Any], Metrics] | None) -> Metrics:
        self.pause(is_long=validate is not None)
        if self._decay:
            self._update_average(self._decay)
        metrics = self._measure(validate)
        self._check(list(metrics.values()))
        self._curves.write(self.steps, metrics)
        metrics = {"epoch": self.at.epoch} | metrics
        self.at.curve.append(metrics | {"seconds": self._stage.clock() - self._started})
        no_loss = jax.device_put(np.zeros(self.state.loss.shape, np.float32))
        self.state = self.state._replace(loss=devices.replicated(no_loss))
        self.at.epoch, self.at.batch, self._shown = self.at.epoch + 1, 0, (0, 0.0)
        return metrics

    def keep_if_best(self, validation_loss: float) -> None:
        """Remembers the weights of the epoch that has just ended, if none has done better."""
        if validation_loss < self.at.lowest:
            self._best = copied(self.variables())
            self.at.best_epoch, self.at.lowest = self.at.epoch - 1, validation_loss

    def finish(self) -> tuple[Any, History]:
        weights = self.variables() if self._best is None else self._best
        self._check_weights(weights)
        history = History(self.at.curve, self.at.best_epoch)
        if self._is_saved or self.pauses.has_unsaved_work:
            self._stage.save({"weights": arrays_by_path(weights), "history": history})
        return weights, history

    def _loss(self) -> float:
        """The sum of the batches' losses in this epoch so far."""
        return float(devices.local(self.state.loss))

    def _measure(self, validate: Callable[[Any], Metrics] | None) -> Metrics:
        metrics = {"train_loss": self._loss() / self._batches}
        return metrics | (validate(self.model()) if validate else {})

    def _save(self) -> None:
        state = devices.local(self.state._replace(gradient=None))
        self._check_weights(nnx.state(self._setup.model(state)))
        # Scalars are left out, since some optimizers start their best loss at infinity.
        moments = jax.tree.leaves((state.sparse.optimizer, state.dense.optimizer))
        self._check([array for array in jax.device_get(moments) if array.ndim])
        position, seconds = dataclasses.asdict(self.at), self._stage.clock() - self._started
        self._stage.save(
            {
                "position": position,
                "seconds": seconds,
                "state": jax.device_get(arrays_by_path(state)),
                "best": arrays_by_path(self._best),
                "average": arrays_by_path(self._average),
            }
        )
        self._is_saved = True

    def _check_weights(self, variables: nnx.State) -> None:
        learned = nnx.filter_state(variables, nnx.Any(nnx.Param, nnx.BatchStat))
        self._check(jax.device_get(jax.tree.leaves(learned)))

    def _check(self, values: list[Any]) -> None:
        if all(np.isfinite(value).all() for value in values):
            return
        text = self._diverged.format(self.at.epoch)
        if has_progress(self._stage.workdir):
            text += ", in another workdir"
        if self._is_saved:
            text += f"; the last good checkpoint is in {self._stage.folder}"
        raise DivergedError(text)


@functools.partial(jax.jit, donate_argnums=0)
def _moved_towards(average: Any, parameters: Any, share: float) -> Any:
    return jax.tree.map(lambda a, p: a + share * (p - a), average, parameters)

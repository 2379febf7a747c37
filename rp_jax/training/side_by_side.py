"""Several runs as one: networks of one structure, whose arrays are stacked along a first axis.

The step is mapped over that axis. The batches and each step's seed are not, so all runs drop the
same blocks of a ResNet and `lax.cond` still skips them. With a predicate for each run, `vmap` would
compute every block.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from rp_jax.core.errors import DivergedError
from rp_jax.system import devices
from rp_jax.training.run_state import History, Metrics, Run


def stacked(networks: Sequence[nnx.Module]) -> Any:
    """One network whose every array is `[runs, ...]`, for `fit` to train side by side."""
    arrays = jax.tree.map(lambda *each: np.stack(each), *map(nnx.state, networks))
    return nnx.merge(nnx.graphdef(networks[0]), jax.device_put(arrays))


def unstacked(network: nnx.Module) -> list[Any]:
    """The inverse of `stacked`."""
    graph, state = nnx.split(network)
    leaves, structure = jax.tree.flatten(jax.device_get(state))
    by_run = (jax.tree.unflatten(structure, each) for each in zip(*leaves, strict=True))
    return [nnx.merge(graph, jax.device_put(arrays)) for arrays in by_run]


def history_of(history: History, run: int) -> History | None:
    """One run's part of what `fit` returned, or `None` if that run diverged."""
    curve = [_metrics_of(epoch, run) for epoch in history.curve]
    return History(curve, history.best_epoch) if all(map(_are_finite, curve)) else None


def _metrics_of(metrics: Metrics, run: int) -> Metrics:
    """Those named like "run3/train_loss", without that prefix, and those that all runs share."""
    own = {name.removeprefix(f"run{run}/"): value for name, value in metrics.items()}
    return {name: value for name, value in own.items() if "/" not in name}


def _are_finite(metrics: Metrics) -> bool:
    return bool(np.isfinite(list(metrics.values())).all())


class RunsSideBySide(Run):
    """A `Run` of a stacked network. It goes on for as long as any of its runs has not diverged."""

    def end_epoch(self, validate: Callable[[Any], Metrics] | None) -> Metrics:
        """The curve keeps every run's metrics. This returns their medians, to be shown."""
        metrics = super().end_epoch(validate)
        by_run = [_metrics_of(metrics, run) for run in range(len(self.state.loss))]
        if not (finite := list(filter(_are_finite, by_run))):
            raise DivergedError(self._diverged.format(metrics["epoch"]))
        medians = {name: float(np.median([each[name] for each in finite])) for name in finite[0]}
        return medians | {"diverged": len(by_run) - len(finite)}

    def _loss(self) -> float:
        """The mean over the runs that have not diverged, or NaN if all have."""
        losses = np.asarray(devices.local(self.state.loss))
        finite = losses[np.isfinite(losses)]
        return float(finite.mean(dtype=float)) if finite.size else np.nan

    def _measure(self, validate: Callable[[Any], Metrics] | None) -> Metrics:
        losses = devices.local(self.state.loss).tolist()
        metrics: Metrics = {}
        for run, network in enumerate(unstacked(self.model())):
            found = {"train_loss": losses[run] / self._batches}
            learned = jax.device_get(nnx.state(network, nnx.Any(nnx.Param, nnx.BatchStat)))
            if not all(np.isfinite(array).all() for array in jax.tree.leaves(learned)):
                found["train_loss"] = np.nan
            if validate and _are_finite(found):
                found |= validate(network)
            metrics |= {f"run{run}/{name}": value for name, value in found.items()}
        return metrics

    def _check(self, values: list[Any]) -> None:
        """One run's NaN must not stop the others. `_measure` records it in that run's curve."""

"""Training a user's own model: `fit` runs the whole loop, and `Trainer` takes single steps."""

import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from scipy.sparse import issparse

from rp_jax.core.errors import InputError, check_count
from rp_jax.core.forks import check_not_forked
from rp_jax.core.sparse import SparseRows
from rp_jax.data.batching import Batch, Batches
from rp_jax.layers import SparseParam
from rp_jax.training import loop
from rp_jax.training.checkpoints import Stage
from rp_jax.training.loop import History, Metrics
from rp_jax.training.optax_rules import OptaxRule, can_update_lazily
from rp_jax.training.step import begin, copied, step_on_whole_batch
from rp_jax.training.user_data import UserData
from rp_jax.training.user_workdir import claim_workdir, sample_loss

_DIVERGED = "the loss is not finite in epoch {}; check the targets, or lower the learning rate"


@dataclasses.dataclass(frozen=True, eq=False)
class _Objective:
    """The user's loss. No two are equal, since a function's globals may change between calls."""

    loss: Callable[[Any, Any], Array] | None
    objective: Callable[..., Array] | None
    is_weighted: bool = False

    def __post_init__(self) -> None:
        if (self.loss is None) == (self.objective is None):
            raise InputError("give either loss(outputs, y) or objective(model, x, y)")

    def __call__(self, model: Any, batch: Batch, seed: Any = None) -> Array:
        n = len(batch.weight)
        if self.loss is not None:
            outputs = model(batch.x)
            losses = jnp.asarray(self.loss(outputs, batch.y))
            shapes = {jnp.shape(x) for x in jax.tree.leaves((outputs, batch.y))}
            if n > 1 and shapes == {(n,), (n, 1)}:
                _check_no_broadcast(self.loss, outputs, batch.y, n)
        else:
            assert self.objective is not None
            targets = () if batch.y is None else (batch.y,)
            losses = jnp.asarray(self.objective(model, batch.x, *targets))
        if not losses.ndim and not self.is_weighted:
            return losses
        if losses.shape[:1] != (n,):
            raise InputError(
                f"expected a loss for each of {n} rows, got shape {list(losses.shape)}"
            )
        return (losses.reshape(n, -1).mean(axis=1) * batch.weight).mean()


def _check_no_broadcast(loss: Callable[[Any, Any], Array], outputs: Any, y: Any, n: int) -> None:
    """Refuses a loss that compares every output with every target, even if it then averages.

    The loss is traced with one more target than outputs. One that pairs them by row fails there,
    and one that broadcasts makes an `[n, n + 1]` array.
    """
    longer = jax.tree.map(lambda x: jax.ShapeDtypeStruct((n + 1, *x.shape[1:]), x.dtype), y)
    try:
        steps = jax.make_jaxpr(loss)(outputs, longer).eqns
    except Exception:  # The user's code may object to the mismatch in any way.
        return
    shapes = {getattr(result.aval, "shape", ()) for step in steps for result in step.outvars}
    if shapes & {(n, n + 1), (n + 1, n)}:
        raise InputError("the loss broadcasts [n, 1] against [n]; use outputs[:, 0]")


def fit(
    model: nnx.Module,
    X: Any,
    y: Any = None,
    *,
    loss: Callable[[Any, Any], Array] | None = None,
    objective: Callable[..., Array] | None = None,
    optimizer: optax.GradientTransformation,
    epochs: int = 1,
    batch_size: int = 128,
    sample_weight: Any = None,
    validation: tuple[Any, ...] | None = None,
    patience: int = 0,
    lazy: bool = True,
    workdir: str | os.PathLike[str] | None = None,
    seed: int = 0,
    verbose: bool = False,
) -> History:
    """Trains any NNX module in place, on all devices, and leaves it in `eval()` mode.

    If training fails or is interrupted, the model stays as it was.

    Args:
        model: Called as `model(x)`. Sparse rows arrive as `SparseRows`, or as dense batches if the
            model cannot take those.
        X: SciPy or NumPy rows, or a dict or tuple of such inputs.
        y: Targets of any shape, a dict or tuple of them, or `None`.
        loss: `(outputs, y)` to `[n]` losses. Any further axes are averaged.
        objective: In place of `loss`, for one that needs the model: `(model, x, y)`, or
            `(model, x)` if there are no targets.
        optimizer: Any Optax optimizer.
        epochs: The most passes over the rows.
        batch_size: Rows in a batch. The few that do not fill one sit that epoch out.
        sample_weight: `[n]` weights of the rows' losses. Only their ratios matter.
        validation: `(X, y)` or `(X, y, sample_weight)`, whose loss is measured after each epoch.
        patience: Stop once the validation loss has not fallen by 1% for this many epochs (and 100
            steps), and keep the best epoch's weights. Zero runs every epoch and keeps the last.
        lazy: Whether a step updates only the rows of each `SparseParam` that its batch reads, so
            that momentum and weight decay leave the others alone. An optimizer that needs the
            whole table, such as LAMB or Adafactor, always gets it.
        workdir: A folder for checkpoints and TensorBoard's files. The same call resumes from it.
        seed: Fixes the order of the rows.
        verbose: Whether to show progress.

    Returns:
        `curve`, with each epoch's `train_loss` and any `validation_loss`, and `best_epoch`.
    """
    trained = _copy_to_train(model, optimizer)
    epochs = check_count("epochs", epochs, most=2**31 - 1)
    if check_count("patience", patience, least=0, most=2**31 - 1) and validation is None:
        raise InputError("patience needs validation rows")
    data, held = UserData.checked(X, y, sample_weight), None
    if validation is not None:
        if not isinstance(validation, tuple) or len(validation) not in (2, 3):
            raise InputError("validation must be (X, y) or (X, y, sample_weight)")
        held = UserData.checked(*validation, name="validation ")
        if jax.tree.leaves(held.d) != jax.tree.leaves(data.d):
            raise InputError(f"X has sparse widths {data.d} but validation X has {held.d}")
    is_weighted = sample_weight is not None or len(validation or ()) == 3
    loss_of = _Objective(loss, objective, is_weighted)
    batches, stage = data.batches(batch_size, seed), Stage()
    held_batches = held and held.batches(batch_size, seed)
    if _needs_dense_rows(trained, loss_of, data, batches):
        batches = data.densified().batches(batch_size, seed)
        held_batches = held and held.densified().batches(batch_size, seed)
    if workdir is not None:
        settings = {"epochs": epochs, "batch_size": batch_size, "patience": patience}
        settings |= {"seed": seed, "lazy": lazy}
        sample = sample_loss(loss, trained, next(batches.unshuffled()))
        stage = claim_workdir(Path(workdir), trained, data, held, sample, optimizer, settings)
    history = loop.fit(
        trained,
        loss_of,
        batches,
        optimizer=OptaxRule(optimizer),
        is_lazy=lazy and can_update_lazily(optimizer, nnx.state(trained, nnx.Param)),
        epochs=epochs,
        validate=functools.partial(_validate, loss_of, held_batches) if held_batches else None,
        patience=patience,
        seed=seed,
        label="Training" if verbose else None,
        stage=stage,
        diverged=_DIVERGED,
    )
    nnx.update(model, nnx.state(trained))
    model.eval()
    return history


def _copy_to_train(model: nnx.Module, optimizer: Any) -> Any:
    """Steps overwrite their arrays, so they get a copy, in `train()` mode."""
    check_not_forked()
    if not isinstance(model, nnx.Module):
        raise InputError(f"model must be a Flax NNX module, got {type(model).__name__}")
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise InputError(f"optimizer must be one of Optax's, like optax.adam(1e-3): {optimizer!r}")
    graph, state = nnx.split(model)
    copy = nnx.merge(graph, copied(state))
    copy.train()
    return copy


def _needs_dense_rows(model: Any, objective: _Objective, data: UserData, batches: Batches) -> bool:
    """Whether the rows are sparse and the model takes only arrays, as `nnx.Linear` does."""
    if not any(jax.tree.leaves(data.d)) or nnx.state(model, SparseParam):
        return False
    batch = next(batches.unshuffled())

    def is_sparse(node: Any) -> bool:
        return isinstance(node, SparseRows)

    def with_dense_rows(model: Any, batch: Batch) -> Array:
        x = jax.tree.map(lambda x: x.todense() if is_sparse(x) else x, batch.x, is_leaf=is_sparse)
        return objective(model, batch._replace(x=x))

    def works(loss_of: Any) -> bool:
        try:
            nnx.eval_shape(loss_of, nnx.clone(model), batch)
        except (TypeError, AttributeError):
            return False
        return True

    return not works(objective) and works(with_dense_rows)


def _validate(objective: _Objective, batches: Batches, model: Any) -> Metrics:
    model = nnx.clone(model)
    model.eval()
    graph, state = nnx.split(model)
    losses, sizes = [], []
    for batch in batches.unshuffled():
        losses.append(_loss_on(objective, graph, state, batch))
        sizes.append(len(batch.weight))
    return {"validation_loss": float(np.average(jax.device_get(losses), weights=sizes))}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _loss_on(objective: _Objective, graph: Any, state: nnx.State, batch: Batch) -> Array:
    return objective(nnx.merge(graph, state, copy=True), batch).astype(jnp.float32)


class Trainer:
    """Takes the lazy steps of `fit` one at a time, on one device, for a loop of your own.

    It trains a copy of the model; `update_model` writes the weights back. The arguments are
    those of `fit`.
    """

    def __init__(
        self,
        model: nnx.Module,
        *,
        loss: Callable[[Any, Any], Array] | None = None,
        objective: Callable[..., Array] | None = None,
        optimizer: optax.GradientTransformation,
        lazy: bool = True,
    ) -> None:
        self._model, trained = model, _copy_to_train(model, optimizer)
        is_lazy = lazy and can_update_lazily(optimizer, nnx.state(trained, nnx.Param))
        rule, loss_of = OptaxRule(optimizer), _Objective(loss, objective)
        setup, state = begin(trained, loss_of, rule, steps_per_epoch=1, seed=0, is_lazy=is_lazy)
        # A flat list, because walking Flax's trees would take longer than a small model's step.
        self._arrays, structure = jax.tree.flatten(state)
        self._model_of = lambda arrays: setup.model(jax.tree.unflatten(structure, arrays))

        def step(arrays: list[Array], x: Any, y: Any) -> tuple[list[Array], Array]:
            first = jax.tree.leaves(x, is_leaf=lambda node: hasattr(node, "shape"))[0]
            state = jax.tree.unflatten(structure, arrays)._replace(loss=jnp.float32(0))
            batch = Batch(x, y, jnp.ones(first.shape[0], jnp.float32))
            state = step_on_whole_batch(setup, state, batch, False)
            return jax.tree.leaves(state), state.loss

        self._step = jax.jit(step, donate_argnums=0, keep_unused=True)

    def step(self, x: Any, y: Any = None) -> Array:
        """Trains on a batch from `rp_jax.batches`, or on SciPy rows. Returns its mean loss."""
        x = jax.tree.map(lambda x: SparseRows.from_scipy(x) if issparse(x) else x, x)
        self._arrays, loss = self._step(self._arrays, x, y)
        return loss

    def update_model(self) -> None:
        """Gives the model the weights as they are now, and puts it in `eval()` mode."""
        nnx.update(self._model, copied(nnx.state(self._model_of(self._arrays))))
        self._model.eval()

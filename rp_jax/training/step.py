"""One jitted training step, for any NNX model with at most one fine-tuned projection."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from rp_jax.core import hashing
from rp_jax.data.batching import Batch, join_host_shares
from rp_jax.layers import FineTunedProjection, SparseParam
from rp_jax.system import devices
from rp_jax.training.objectives import Objective
from rp_jax.training.optimizers import Optimizer, put_rows, take_rows


class Trained(NamedTuple):
    """Weights with their optimizer's state."""

    weights: Any
    optimizer: Any


class State(NamedTuple):
    """All that changes in training.

    `loss` is the sum since the loop last reset it. Nothing reads `gradient`: passing it along lets
    each step reuse its memory, where a CPU would spend a tenth of the step mapping fresh pages.
    """

    sparse: Trained
    dense: Trained
    gradient: Any
    rest: Any
    seed: Array
    step: Array
    epochs_per_step: Array
    loss: Array


class Trainer(NamedTuple):
    """All that stays the same. It is the step's static argument, so equal ones compile once."""

    graph: Any
    objective: Objective
    optimizer: Optimizer
    sparse_optimizer: Optimizer

    def model(self, state: State) -> Any:
        return nnx.merge(self.graph, state.sparse.weights, state.dense.weights, state.rest)


def begin(
    model: nnx.Module,
    objective: Objective,
    optimizer: Optimizer,
    sparse_optimizer: Optimizer,
    *,
    steps_per_epoch: int,
    seed: int,
) -> tuple[Trainer, State]:
    """Splits `model` once. The state owns its arrays from here on, since `step` donates them."""
    graph, *weights = nnx.split(model, SparseParam, nnx.Param, ...)
    trainer = Trainer(graph, objective, optimizer, sparse_optimizer)
    return trainer, _first_state(trainer, weights, jax.random.key(seed), 1 / steps_per_epoch)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _first_state(trainer: Trainer, weights: Any, key: Array, epochs_per_step: float) -> State:
    sparse, dense, rest = weights
    return State(
        Trained(sparse, trainer.sparse_optimizer.at(0.0).init(sparse)),
        Trained(dense, trainer.optimizer.at(0.0).init(dense)),
        jax.tree.map(jnp.zeros_like, dense),
        rest,
        hashing.seed_from(key),
        jnp.int32(0),
        jnp.float32(epochs_per_step),
        jnp.float32(0),
    )


def _updated(trained: Trained, grads: Any, rule: optax.GradientTransformation) -> Trained:
    updates, optimizer = rule.update(grads, trained.optimizer, trained.weights)
    return Trained(optax.apply_updates(trained.weights, updates), optimizer)


@functools.partial(jax.jit, static_argnums=(0, 3), donate_argnums=1, keep_unused=True)
def step(trainer: Trainer, state: State, batch: Batch, update_sparse: bool) -> State:
    """Takes one step.

    The model sees only those rows of its sparse weights that the batch touches, and only they are
    updated, so the cost does not depend on d. Without `update_sparse` they have no gradient either.
    """
    batch = join_host_shares(batch)
    layers = [
        m for _, m in nnx.iter_modules(trainer.model(state)) if isinstance(m, FineTunedProjection)
    ]
    rows = layers[0].touched(batch.x.distinct) if layers else jnp.zeros(0, jnp.int32)
    sparse = take_rows(state.sparse, rows)

    def loss_of(sparse: Any, dense: Any) -> tuple[Array, Any]:
        sparse = sparse if update_sparse else jax.lax.stop_gradient(sparse)
        model = nnx.merge(trainer.graph, sparse, dense, state.rest, copy=True)
        loss = trainer.objective(model, batch, hashing.fold_in(state.seed, state.step))
        return loss, nnx.state(model, nnx.Not(nnx.Param))

    (loss, rest), grads = jax.value_and_grad(loss_of, (0, 1), has_aux=True)(
        sparse.weights, state.dense.weights
    )
    # Tying the rate to every gradient makes the updates wait for the whole backward pass. If one
    # might overtake it, XLA copies each weight matrix first.
    epoch = state.step * state.epochs_per_step
    epoch += 0 * sum(g.ravel()[0] for g in jax.tree.leaves(grads[1]) if g.ndim == 1)
    epoch += 0 * sum(g.ravel()[0] for g in jax.tree.leaves(grads[0]) if update_sparse)
    if update_sparse:
        sparse = _updated(sparse, grads[0], trainer.sparse_optimizer.at(epoch))
        state = state._replace(sparse=put_rows(state.sparse, rows, sparse))
    dense = _updated(state.dense, grads[1], trainer.optimizer.at(epoch))
    state = state._replace(
        dense=dense, gradient=grads[1], rest=rest, step=state.step + 1, loss=state.loss + loss
    )
    return devices.keep_whole(state)

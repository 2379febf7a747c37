"""One jitted training step, for any NNX model."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from rp_jax.core import hashing
from rp_jax.data.batching import Batch, join_host_shares
from rp_jax.layers import SparseParam
from rp_jax.system import devices
from rp_jax.training import lazy
from rp_jax.training.objectives import Objective
from rp_jax.training.optimizers import Schedule


class ParameterGroup(NamedTuple):
    """Weights that share an optimizer, and its state."""

    weights: Any
    optimizer: Any


class State(NamedTuple):
    """All that changes in training. The fields' names are part of the checkpoints' format.

    Attributes:
        sparse: The `SparseParam`s, if they have an optimizer of their own.
        dense: All other parameters.
        gradient: Never read. Passing it along lets each step reuse its memory, where a CPU would
            spend a tenth of the step mapping fresh pages.
        rest: The model's variables that are not parameters.
        seed: With `step`, it gives each step a seed of its own.
        step: The steps taken.
        epochs_per_step: Turns `step` into the epoch that schedules depend on.
        loss: The sum of the batches' losses since the loop last reset it.
    """

    sparse: ParameterGroup
    dense: ParameterGroup
    gradient: Any
    rest: Any
    seed: Array
    step: Array
    epochs_per_step: Array
    loss: Array


class Setup(NamedTuple):
    """All that stays the same. It is the step's static argument, so equal ones compile once."""

    graph: Any
    objective: Objective
    optimizer: Schedule
    sparse_optimizer: Schedule | None
    is_lazy: bool

    def model(self, state: State) -> Any:
        return nnx.merge(self.graph, state.sparse.weights, state.dense.weights, state.rest)


def begin(
    model: nnx.Module,
    objective: Objective,
    optimizer: Schedule,
    sparse_optimizer: Schedule | None = None,
    *,
    steps_per_epoch: int,
    seed: int,
    is_lazy: bool = True,
) -> tuple[Setup, State]:
    """Splits `model` once. The state takes over its arrays, and `step` overwrites them."""
    apart = nnx.Nothing() if sparse_optimizer is None else SparseParam
    graph, *weights = nnx.split(model, apart, nnx.Param, ...)
    setup = Setup(graph, objective, optimizer, sparse_optimizer, is_lazy)
    return setup, _first_state(setup, weights, jax.random.key(seed), 1 / steps_per_epoch)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _first_state(setup: Setup, weights: Any, key: Array, epochs_per_step: float) -> State:
    sparse, dense, rest = weights
    sparse_state = setup.sparse_optimizer.at(0.0).init(sparse) if setup.sparse_optimizer else ()
    return State(
        ParameterGroup(sparse, sparse_state),
        ParameterGroup(dense, setup.optimizer.at(0.0).init(dense)),
        jax.tree.map(jnp.zeros_like, nnx.filter_state(dense, nnx.Not(SparseParam))),
        rest,
        hashing.seed_from(key),
        jnp.int32(0),
        jnp.float32(epochs_per_step),
        jnp.float32(0),
    )


@functools.partial(jax.jit, static_argnums=(0, 3), donate_argnums=1, keep_unused=True)
def step(setup: Setup, state: State, batch: Batch, update_sparse: bool) -> State:
    """Takes one step.

    Only those rows of each `SparseParam` that the batch reads are updated, so the cost does not
    depend on d. Without `update_sparse`, `state.sparse` stays as it is and has no gradient.
    """
    batch = join_host_shares(batch)
    update_sparse = update_sparse and bool(state.sparse.weights)
    weights, frozen = state.dense.weights, state.sparse.weights
    if update_sparse:
        weights, frozen = nnx.merge_state(weights, frozen), nnx.State({})

    def loss_of(weights: nnx.State) -> tuple[Array, nnx.State]:
        model = nnx.merge(setup.graph, weights, frozen, state.rest, copy=True)
        loss = setup.objective(model, batch, hashing.fold_in(state.seed, state.step))
        return loss, nnx.state(model, nnx.Not(nnx.Param))

    (loss, rest), gradient, rows = lazy.value_and_grad(loss_of, weights, lazy=setup.is_lazy)
    of_tables, of_others = nnx.split_state(gradient, SparseParam, ...)
    # Tying the rate to the gradients makes the updates wait for the whole backward pass. If one
    # might overtake it, XLA copies each weight matrix first.
    last = [g for g in jax.tree.leaves(of_others) if g.ndim == 1] + jax.tree.leaves(of_tables)
    epoch = state.step * state.epochs_per_step + 0 * sum(g.ravel()[0] for g in last if g.size)
    sparse = state.sparse
    if update_sparse and setup.sparse_optimizer:
        sparse = _updated(sparse, of_tables, rows, setup.sparse_optimizer.at(epoch))
        gradient = of_others
    state = state._replace(
        sparse=sparse,
        dense=_updated(state.dense, gradient, rows, setup.optimizer.at(epoch)),
        gradient=of_others,
        rest=rest,
        step=state.step + 1,
        loss=state.loss + loss.astype(jnp.float32),
    )
    return devices.keep_whole(state)


def _updated(
    group: ParameterGroup, gradient: Any, rows: lazy.Rows, rule: optax.GradientTransformation
) -> ParameterGroup:
    weights, optimizer = lazy.take_rows(group, rows)
    updates, optimizer = rule.update(gradient, optimizer, weights)
    updated = ParameterGroup(optax.apply_updates(weights, updates), optimizer)
    return lazy.put_rows(group, rows, updated)

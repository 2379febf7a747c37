"""The jitted training step, for any NNX model, and many such steps in one call."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from rp_jax.core import hashing
from rp_jax.core.forks import check_not_forked
from rp_jax.data.batching import Batch, Chunk, join_host_shares
from rp_jax.layers import SparseParam
from rp_jax.system import devices
from rp_jax.training import lazy
from rp_jax.training.objectives import Objective
from rp_jax.training.optimizers import Schedule

_IS_CARRIED_ALONG = nnx.Not(nnx.Any(nnx.Param, nnx.Intermediate))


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


# Which parts of the state have a first axis of runs, when several are trained side by side.
_RUN_AXES: Any = State._make(
    None if name in ("seed", "step", "epochs_per_step") else 0 for name in State._fields
)


class Setup(NamedTuple):
    """All that stays the same. It is the step's static argument, so equal ones compile once."""

    graph: Any
    objective: Objective
    optimizer: Schedule
    sparse_optimizer: Schedule | None
    is_lazy: bool
    is_side_by_side: bool = False

    def model(self, state: State) -> Any:
        return nnx.merge(self.graph, state.sparse.weights, state.dense.weights, state.rest)


@jax.jit
def copied(tree: Any) -> Any:
    """A copy that later steps will not overwrite."""
    return jax.tree.map(jnp.copy, tree)


def begin(
    model: nnx.Module,
    objective: Objective,
    optimizer: Schedule,
    sparse_optimizer: Schedule | None = None,
    *,
    steps_per_epoch: int,
    seed: int,
    is_lazy: bool = True,
    is_side_by_side: bool = False,
) -> tuple[Setup, State]:
    """Splits `model` once. The state takes over its arrays, and `step` overwrites them."""
    check_not_forked()
    nnx.pop(model, nnx.Intermediate)  # What `sow` kept of earlier calls.
    apart = nnx.Nothing() if sparse_optimizer is None else SparseParam
    graph, *weights = nnx.split(model, apart, nnx.Param, ...)
    setup = Setup(graph, objective, optimizer, sparse_optimizer, is_lazy, is_side_by_side)
    return setup, _first_state(setup, weights, np.uint32(seed), 1 / steps_per_epoch)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _first_state(setup: Setup, weights: Any, seed: Array, epochs_per_step: float) -> State:
    if setup.is_side_by_side:
        of_one_run = functools.partial(_first_state, setup._replace(is_side_by_side=False))
        return jax.vmap(of_one_run, (0, None, None), _RUN_AXES)(weights, seed, epochs_per_step)
    sparse, dense, rest = weights
    sparse_state = setup.sparse_optimizer.at(0.0).init(sparse) if setup.sparse_optimizer else ()
    return State(
        ParameterGroup(sparse, sparse_state),
        ParameterGroup(dense, setup.optimizer.at(0.0).init(dense)),
        jax.tree.map(jnp.zeros_like, nnx.filter_state(dense, nnx.Not(SparseParam))),
        rest,
        hashing.seed_from(jax.random.key(seed)),
        jnp.int32(0),
        jnp.float32(epochs_per_step),
        jnp.float32(0),
    )


@functools.partial(jax.jit, static_argnums=(0, 3), donate_argnums=1)
def step(setup: Setup, state: State, batch: Batch, update_sparse: bool) -> State:
    """Takes one step on all devices, with a batch that the hosts have divided among them."""
    batch = join_host_shares(batch)

    def of_one_run(state: State) -> State:
        return step_on_whole_batch(setup, state, batch, update_sparse)

    if setup.is_side_by_side:
        return devices.keep_whole(jax.vmap(of_one_run, (_RUN_AXES,), _RUN_AXES)(state))
    return devices.keep_whole(of_one_run(state))


def step_on_whole_batch(setup: Setup, state: State, batch: Batch, update_sparse: bool) -> State:
    """Under `jit`, takes one step.

    Only those rows of each `SparseParam` that the batch reads are updated, so the cost does not
    depend on d. Without `update_sparse`, `state.sparse` stays as it is and has no gradient.
    """
    update_sparse = update_sparse and bool(state.sparse.weights)
    weights, frozen = state.dense.weights, state.sparse.weights
    if update_sparse:
        weights, frozen = nnx.merge_state(weights, frozen), nnx.State({})

    def loss_of(weights: nnx.State) -> tuple[Array, nnx.State]:
        model = nnx.merge(setup.graph, weights, frozen, state.rest, copy=True)
        loss = setup.objective(model, batch, _seed_of_step(state))
        return loss, nnx.state(model, _IS_CARRIED_ALONG)

    (loss, rest), gradient, rows = lazy.value_and_grad(loss_of, weights, lazy=setup.is_lazy)
    of_tables, of_others = nnx.split_state(gradient, SparseParam, ...)
    # Tying the rate to the gradients makes the updates wait for the whole backward pass. If one
    # might overtake it, XLA copies each weight matrix first.
    last = [g for g in jax.tree.leaves(of_others) if g.ndim == 1] + jax.tree.leaves(of_tables)
    epoch = state.step * state.epochs_per_step + 0 * sum(g.ravel()[0] for g in last if g.size)
    # For Optax's line searches, and its rules that watch the loss.
    extras = {"value": loss, "grad": gradient, "value_fn": lambda weights: loss_of(weights)[0]}
    sparse = state.sparse
    if update_sparse and setup.sparse_optimizer:
        sparse = _updated(sparse, of_tables, rows, setup.sparse_optimizer.at(epoch), extras)
        gradient = of_others
    after = state._replace(
        sparse=sparse,
        dense=_updated(state.dense, gradient, rows, setup.optimizer.at(epoch), extras),
        gradient=of_others,
        rest=rest,
        step=state.step + 1,
        loss=state.loss + loss,
    )
    return jax.tree.map(_in_type_of, state, after)


def _seed_of_step(state: State) -> Array:
    seed = hashing.fold_in(state.seed, state.step)
    if jax.default_backend() != "cpu":
        return seed
    # XLA would fuse this hash into dropout's own, and LLVM's vectorizer takes time exponential in
    # the length of such a chain. Nothing fuses across a branch, which here always keeps the seed.
    return jax.lax.cond(state.step >= 0, lambda: seed, lambda: ~seed)


def _in_type_of(old: Array, new: Array) -> Array:
    """A float32 rate or loss would otherwise widen the state of a bfloat16 model."""
    return new if new.dtype == old.dtype else new.astype(old.dtype)


def _updated(
    group: ParameterGroup, gradient: Any, rows: lazy.Rows, rule: Any, extras: dict[str, Any]
) -> ParameterGroup:
    weights, optimizer = lazy.take_rows(group, rows)
    rule = optax.with_extra_args_support(rule)
    updates, optimizer = rule.update(gradient, optimizer, weights, **extras)
    updated = ParameterGroup(optax.apply_updates(weights, updates), optimizer)
    return lazy.put_rows(group, rows, updated)


def take_steps(
    setup: Setup, state: State, chunk: Chunk, start: int, stop: int, update_sparse: bool
) -> State:
    """Takes a step on each of the chunk's batches from `start` to `stop`.

    Any range runs the same compiled program, so where a run pauses does not change its result.
    """
    for number in range(start, stop):
        state, ran = steps_in_one_call(setup, state, chunk, number, stop, update_sparse)
        devices.throttle(state.loss)
        if ran.to_the_end:
            break
    return state


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Ran:
    """Whether a call took all its steps, or only the first. Reading it waits for no device."""

    to_the_end: bool


@functools.partial(jax.jit, static_argnums=(0, 5), donate_argnums=1, keep_unused=True)
def steps_in_one_call(
    setup: Setup, state: State, chunk: Chunk, start: Array, stop: Array, update_sparse: bool
) -> tuple[State, _Ran]:
    """The program behind `take_steps`."""

    def one_step(number: Array, state: State) -> State:
        return step(setup, state, chunk.batch(number), update_sparse)

    # On a CPU, a convolution's gradient is 20 to 60 times slower inside a loop than outside.
    if not chunk.is_stacked or (
        jax.default_backend() == "cpu" and _convolves(jax.make_jaxpr(one_step)(start, state).jaxpr)
    ):
        return one_step(start, state), _Ran(to_the_end=False)
    return jax.lax.fori_loop(start, stop, one_step, state), _Ran(to_the_end=True)


def _convolves(jaxpr: Any) -> bool:
    if any(equation.primitive is jax.lax.conv_general_dilated_p for equation in jaxpr.eqns):
        return True
    return any(map(_convolves, jax.extend.core.subjaxprs(jaxpr)))

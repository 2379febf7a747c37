"""Any Optax optimizer as a `Schedule`, and a trial that tells whether it can update lazily."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from rp_jax.layers import SparseParam
from rp_jax.training import lazy

_TRIAL_ROWS, _TRIAL_STEPS = 4, 4
_USED = np.array([2, 0], np.int32)


@dataclasses.dataclass(frozen=True)
class OptaxRule:
    """An Optax optimizer that keeps its own schedule, if it has one."""

    rule: optax.GradientTransformation

    def at(self, epoch: Array | float) -> optax.GradientTransformation:
        return self.rule


def can_update_lazily(rule: optax.GradientTransformation, weights: nnx.State) -> bool:
    """Whether `rule` updates the rows that a batch uses in the same way without the other rows.

    Adam, SGD and clipping by the gradient's norm do. LAMB needs the norm of the whole table,
    Adafactor keeps sums over its columns, and `MultiSteps` moves rows after their batch has gone.
    Optax does not say which kind a rule is, so it is tried on a miniature of `weights`.
    """
    paths = [path for path, _ in jax.tree.leaves_with_path(weights)]
    tables = dict(jax.tree.leaves_with_path(nnx.filter_state(weights, SparseParam)))
    if not tables:
        return True
    rows: Any = {path: _USED if path in tables else None for path in paths}
    lengths: Any = {path: len(tables[path]) if path in tables else None for path in paths}
    for path, state in jax.tree.leaves_with_path(jax.eval_shape(rule.init, weights)):
        length = lazy.rows_at(path, lengths)
        if length is not None and state.shape[:1] != (length,):
            return False
    small = _miniature(weights)
    try:
        whole, partial = jax.device_get(jax.jit(functools.partial(_trial, rule, rows))(small))
    except (TypeError, ValueError):  # The rule needs more than the loss and these rows' gradient.
        return False
    for (path, a), b in zip(
        jax.tree.leaves_with_path(whole), jax.tree.leaves(partial), strict=True
    ):
        # A warm-up may leave the first step empty, but a row must move on the others.
        is_late = path in tables and not all(step.any() for step in a[1:])
        if is_late or not np.allclose(a, b, rtol=1e-3, atol=1e-4 * np.abs(a).max(initial=0)):
            return False
    return True


def sample_updates(rule: optax.GradientTransformation, weights: nnx.State) -> np.ndarray:
    """The sizes of a few updates to a miniature of `weights`, by which to recognise `rule`."""

    def sizes(small: nnx.State) -> Array:
        updates = _updates(rule, small, rule.init(small), _made_up_gradient)
        return jax.vmap(optax.tree.norm)(updates)

    try:
        return np.asarray(jax.jit(sizes)(_miniature(weights)), float)
    except (TypeError, ValueError):  # It needs the loss function, or the weights' real shapes.
        return np.zeros(0)


def _made_up_gradient(weights: Any) -> Any:
    return jax.tree.map(jnp.sin, weights)


def _miniature(weights: nnx.State) -> nnx.State:
    """Arrays of the same ranks, whose values differ from row to row."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda w: rng.standard_normal((_TRIAL_ROWS,) * w.ndim, np.float32), weights)


def _trial(rule: Any, rows: lazy.Rows, weights: nnx.State) -> tuple[Any, Any]:
    """The used rows' updates over a few steps: with the whole tables, and with those rows alone."""
    used = lazy.take_rows(weights, rows)
    zeros = jax.tree.map(jnp.zeros_like, weights)

    def whole_gradient_of(weights: Any) -> Any:
        return lazy.put_rows(zeros, rows, _made_up_gradient(lazy.take_rows(weights, rows)))

    state = rule.init(weights)
    whole = _updates(rule, weights, state, whole_gradient_of)
    partial = _updates(rule, used, lazy.take_rows(state, rows), _made_up_gradient)
    return jax.vmap(lambda updates: lazy.take_rows(updates, rows))(whole), partial


def _updates(rule: Any, weights: Any, state: Any, gradient_of: Any) -> Any:
    """The updates of the trial's steps, stacked."""
    rule = optax.with_extra_args_support(rule)

    def step(carry: Any, _: None) -> tuple[Any, Any]:
        weights, state = carry
        updates, state = rule.update(gradient_of(weights), state, weights, value=jnp.float32(1))
        return (optax.apply_updates(weights, updates), state), updates

    return jax.lax.scan(step, (weights, state), length=_TRIAL_STEPS)[1]

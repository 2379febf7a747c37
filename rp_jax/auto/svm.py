"""Linear models: SVMs for classes and labels, and ridge regression for a number.

The solver is LIBLINEAR's default (Hsieh et al. 2008): dual coordinate descent on the squared hinge
loss. Without the hinge it is ridge regression. Each SIMD lane solves a problem of its own, so one
pass over the rows serves sixteen combinations of output and C.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rp_jax.core.sparse import Csr
from rp_jax.cpu.any_width import count_true, load_row, store_row, zero_unless
from rp_jax.cpu.lanes import LANES
from rp_jax.cpu.runtime import aligned_empty, cpu_kernel, raise_if_cancelled
from rp_jax.data.cache import scratch
from rp_jax.data.view import View
from rp_jax.training.tasks import Number, Task

_TOLERANCE = 0.1
_RIDGE_TOLERANCE = 0.01  # Squared error feels a small shift in every score, as a hinge does not.
_MOST_PASSES = 30
_CHEAP_WORK = 2 * 10**7  # nonzeros visited; small inputs may take more passes, up to this much work
_ROWS_AT_ONCE = 1 << 16


class _Problems(NamedTuple):
    """`LANES` problems on the same rows, or one problem, whose arrays then have no axis for them.

    Attributes:
        goals: `[n, problems]`. For an SVM they are ±1, with 0 for unknown.
        has_hinge: Whether they are SVMs, and not ridge regressions.
        weight: `[n]`, of each row.
        C: `[1, problems]`.
        tolerance: The size below which a gradient counts as zero.
    """

    goals: np.ndarray
    has_hinge: bool
    weight: np.ndarray
    C: np.ndarray
    tolerance: float


@cpu_kernel
def _descend(
    X: Csr, rows: np.ndarray, is_whole: bool, problems: _Problems, alpha: np.ndarray, w: np.ndarray
) -> int:
    """A pass over `rows`. Returns how many gradients were not yet small.

    `X` holds just those rows, in order, unless it `is_whole`. `alpha` has the sign of each row's
    goal, and the last row of `w` is the bias.
    """
    bias, unsettled = len(w) - 1, 0
    half_over_C = np.float32(0.5) / load_row(problems.C, 0)
    for i, row in enumerate(rows):
        at = row if is_whole else i
        ids = X.ids[X.indptr[at] : X.indptr[at + 1]]
        values = X.values[X.indptr[at] : X.indptr[at + 1]]
        score, square = load_row(w, bias), np.float32(1)
        for j in range(len(ids)):
            score = score + values[j] * load_row(w, ids[j])
            square += values[j] * values[j]
        goal, old = load_row(problems.goals, row), load_row(alpha, row)
        ridge = half_over_C / problems.weight[row]
        curvature = ridge + square
        new = old + (goal - score - ridge * old) / curvature
        if problems.has_hinge:
            new = zero_unless(new * goal > 0.0, new)
        change = new - old
        if not count_true(change * change > 0.0):
            continue
        unsettled += count_true(change * change * curvature * curvature > problems.tolerance**2)
        store_row(alpha, row, new)
        store_row(w, bias, load_row(w, bias) + change)
        for j in range(len(ids)):
            store_row(w, ids[j], load_row(w, ids[j]) + values[j] * change)
    return unsettled


def solve(
    X: View, task: Task, targets: np.ndarray, weight: np.ndarray, *, d: int, C: Sequence[float]
) -> Iterator[np.ndarray]:
    """Minimises ‖w‖²/2 + C Σ weight · max(0, 1 - y w·(x, 1))² for each output and each C.

    For a number, the loss is (y - w·(x, 1))².

    Args:
        X: Float32 rows with ids below `d`.
        task: Each of its classes or labels stands against the rest.
        targets: As the task encodes them.
        weight: Of each row.
        d: The number of features.
        C: The values to solve for.

    Yields:
        `[d + 1, problems]` weights with the biases last. Joined, they run by C, then by output.
    """
    values, outputs = np.repeat(C, task.outputs), np.tile(np.arange(task.outputs), len(C))
    width, has_hinge = 1 if len(values) == 1 else LANES, not isinstance(task, Number)
    tolerance = _TOLERANCE if has_hinge else _RIDGE_TOLERANCE
    goals = scratch((len(X), width))
    for start in range(0, len(values), width):
        chosen = np.minimum(np.arange(start, start + width), len(values) - 1)
        for row in range(0, len(X), _ROWS_AT_ONCE):
            block = task.as_columns(targets[row : row + _ROWS_AT_ONCE], outputs[chosen])
            goals[row : row + _ROWS_AT_ONCE] = np.nan_to_num(2 * block - 1) if has_hinge else block
        costs = values[chosen].astype(np.float32)
        w = _solve_together(
            X, _Problems(_squeezed(goals), has_hinge, weight, _squeezed(costs[None]), tolerance), d
        )
        yield w[:, : len(values) - start]


def _squeezed(array: np.ndarray) -> np.ndarray:
    """A single problem is solved without lanes, so that its weights stay in the cache."""
    return array.ravel() if array.shape[1] == 1 else array


def _solve_together(X: View, problems: _Problems, d: int) -> np.ndarray:
    """`[d + 1, problems]` weights."""
    width = problems.C.size
    alpha, w = scratch((len(X), width)), aligned_empty((d + 1, width), np.dtype(np.float32))
    w[:] = 0
    rng, whole = np.random.default_rng(0), None if X.is_large else X.whole()
    state = _squeezed(alpha), _squeezed(w)
    cheap_passes = min(1000, _CHEAP_WORK // (X.nnz + 20 * len(X)))  # A row costs 20 nonzeros.
    for _ in range(max(_MOST_PASSES, cheap_passes)):
        order, unsettled = rng.permutation(len(X)), 0
        for rows, block in X.blocks(order) if whole is None else [(order, whole)]:
            raise_if_cancelled()
            unsettled += _descend(block, rows, whole is not None, problems, *state)
        if unsettled <= len(X) * width // 200:
            break
    return w


def scores(X: Csr, w: np.ndarray) -> np.ndarray:
    """`[n, problems]` for weights as `solve` yields them."""
    w = np.ascontiguousarray(w)
    out = np.tile(w[-1], (X.n, 1))
    _add_products(X, w, out)
    return out


def streamed_scores(X: View, w: np.ndarray) -> np.ndarray:
    """The same for rows that are read a block at a time."""
    w = np.ascontiguousarray(w)
    return np.concatenate([scores(block, w) for _, block in X.blocks()])


@cpu_kernel
def _add_products(X: Csr, w: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(out)):
        sums = out[row]
        for j in range(X.indptr[row], X.indptr[row + 1]):
            value, weights = X.values[j], w[X.ids[j]]
            for problem in range(len(sums)):
                sums[problem] += value * weights[problem]

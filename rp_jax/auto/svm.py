"""Linear models: SVMs for classes and labels, and ridge regression for a number.

The solver is LIBLINEAR's default (Hsieh et al. 2008): dual coordinate descent on the squared hinge
loss. Without the hinge it is ridge regression. Each SIMD lane solves a problem of its own, so one
pass over the rows serves sixteen combinations of output and C.
"""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from rp_jax.core.sparse import Csr
from rp_jax.cpu.lanes import LANES, count, fma, load, splat, store
from rp_jax.cpu.runtime import aligned_empty, cpu_kernel, raise_if_cancelled
from rp_jax.data.cache import scratch
from rp_jax.data.view import View
from rp_jax.training.tasks import Number, Task

_TOLERANCE = 0.1
_MOST_PASSES = 30
_CHEAP = 10**7  # nonzeros visited; small inputs may take more passes, up to this much work
_ROWS_AT_ONCE = 1 << 16


@cpu_kernel
def _descend(
    X: Csr,
    rows: np.ndarray,
    is_whole: bool,
    goals: np.ndarray,
    has_hinge: bool,
    weight: np.ndarray,
    C: np.ndarray,
    alpha: np.ndarray,
    w: np.ndarray,
    tolerance: float,
) -> int:
    """A pass over `rows`. Returns how many gradients were not yet small.

    `X` holds just those rows, in order, unless it `is_whole`. `goals` are `[n, LANES]`: ±1 for an
    SVM, with 0 for unknown. `alpha` has the goal's sign. The last row of `w` is the bias.
    """
    bias_at, unsettled = (len(w) - 1) * LANES, 0
    half_over_C = splat(np.float32(0.5)) / load(C, 0)
    for i, row in enumerate(rows):
        at = row if is_whole else i
        ids = X.ids[X.indptr[at] : X.indptr[at + 1]]
        values = X.values[X.indptr[at] : X.indptr[at + 1]]
        score, square = load(w, bias_at), np.float32(1)
        for j in range(len(ids)):
            score = fma(splat(values[j]), load(w, ids[j] * LANES), score)
            square += values[j] * values[j]
        goal, old = load(goals, row * LANES), load(alpha, row * LANES)
        ridge = half_over_C / weight[row]
        curvature = ridge + square
        new = old + (goal - score - ridge * old) / curvature
        if has_hinge:
            new = jnp.where(new * goal > 0.0, new, 0.0)
        change = new - old
        if count(change == 0.0) == LANES:
            continue
        unsettled += count(change * change * curvature * curvature > tolerance**2)
        store(alpha, row * LANES, new)
        store(w, bias_at, load(w, bias_at) + change)
        for j in range(len(ids)):
            store(w, ids[j] * LANES, fma(splat(values[j]), change, load(w, ids[j] * LANES)))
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
    has_hinge, goals = not isinstance(task, Number), scratch((len(X), LANES))
    for start in range(0, len(values), LANES):
        lanes = np.minimum(np.arange(start, start + LANES), len(values) - 1)
        for row in range(0, len(X), _ROWS_AT_ONCE):
            block = task.as_columns(targets[row : row + _ROWS_AT_ONCE], outputs[lanes])
            goals[row : row + _ROWS_AT_ONCE] = np.nan_to_num(2 * block - 1) if has_hinge else block
        w = _solve_lanes(X, goals, has_hinge, weight, values[lanes].astype(np.float32), d)
        yield w[:, : len(values) - start]


def _solve_lanes(
    X: View, goals: np.ndarray, has_hinge: bool, weight: np.ndarray, C: np.ndarray, d: int
) -> np.ndarray:
    alpha, w = scratch((len(X), LANES)), aligned_empty((d + 1, LANES), np.dtype(np.float32))
    w[:] = 0
    rng, whole = np.random.default_rng(0), None if X.is_large else X.whole()
    for _ in range(max(_MOST_PASSES, min(1000, _CHEAP // (X.nnz + 20 * len(X))))):
        order, unsettled = rng.permutation(len(X)), 0
        for rows, block in X.blocks(order) if whole is None else [(order, whole)]:
            raise_if_cancelled()
            unsettled += _descend(
                block, rows, whole is not None, goals, has_hinge, weight, C, alpha, w, _TOLERANCE
            )
        if unsettled <= len(X) * LANES // 200:
            break
    return w


def scores(X: Csr, w: np.ndarray) -> np.ndarray:
    """`[n, problems]` for weights as `solve` yields them."""
    w = np.ascontiguousarray(w)
    _add_products(X, w, out := np.tile(w[-1], (X.n, 1)))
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

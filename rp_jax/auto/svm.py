"""Linear SVMs: the baseline, and the linear path of a blend.

The solver is LIBLINEAR's default (Hsieh et al. 2008): dual coordinate descent on the squared hinge
loss. Here each SIMD lane solves its own problem, so one pass over the rows serves sixteen
combinations of class and C.
"""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from rp_jax.core.sparse import Csr
from rp_jax.cpu.lanes import LANES, count, fma, load, splat, store
from rp_jax.cpu.runtime import aligned_empty, cpu_kernel
from rp_jax.data.cache import scratch
from rp_jax.data.view import View

_TOLERANCE = 0.1
_MOST_PASSES = 30
_CHEAP = 10**7  # nonzeros visited; small inputs may take more passes, up to this much work


@cpu_kernel
def _descend(
    X: Csr,
    rows: np.ndarray,
    is_whole: bool,
    y: np.ndarray,
    weight: np.ndarray,
    problems: np.ndarray,
    alpha: np.ndarray,
    w: np.ndarray,
    tolerance: float,
) -> int:
    """A pass over `rows`. Returns how many gradients were not yet small.

    `X` holds just those, in order, unless it `is_whole`. `problems` has each lane's C, then its
    class. The last row of `w` is the bias.
    """
    bias_at, unsettled = (len(w) - 1) * LANES, 0
    C, label = load(problems, 0), load(problems, LANES)
    for i, row in enumerate(rows):
        at = row if is_whole else i
        ids = X.ids[X.indptr[at] : X.indptr[at + 1]]
        values = X.values[X.indptr[at] : X.indptr[at + 1]]
        score, square = load(w, bias_at), np.float32(1)
        for j in range(len(ids)):
            score = fma(splat(values[j]), load(w, ids[j] * LANES), score)
            square += values[j] * values[j]
        sign = jnp.where(label == y[row], splat(np.float32(1)), -1.0)
        ridge, old = splat(np.float32(0.5)) / (C * weight[row]), load(alpha, row * LANES)
        curvature = ridge + square
        new = old - (sign * score - 1.0 + ridge * old) / curvature
        new = jnp.where(new > 0.0, new, 0.0)
        change = (new - old) * sign
        if count(change == 0.0) == LANES:
            continue
        unsettled += count(change * change * curvature * curvature > tolerance**2)
        store(alpha, row * LANES, new)
        store(w, bias_at, load(w, bias_at) + change)
        for j in range(len(ids)):
            store(w, ids[j] * LANES, fma(splat(values[j]), change, load(w, ids[j] * LANES)))
    return unsettled


def _solve(X: View, y: np.ndarray, weight: np.ndarray, d: int, problems: np.ndarray) -> np.ndarray:
    """`[d + 1, problems]` for at most `LANES` pairs of C and class."""
    spare = ((0, LANES - len(problems)), (0, 0))
    lanes = np.pad(problems, spare, "edge").T.astype(np.float32, order="C")
    alpha, w = scratch((len(X), LANES)), aligned_empty((d + 1, LANES), np.dtype(np.float32))
    w[:] = 0
    rng, whole = np.random.default_rng(0), None if X.is_large else X.whole()
    for _ in range(max(_MOST_PASSES, min(1000, _CHEAP // (X.nnz + len(X))))):
        order = rng.permutation(len(X))
        unsettled = sum(
            _descend(block, rows, whole is not None, y, weight, lanes, alpha, w, _TOLERANCE)
            for rows, block in (X.blocks(order) if whole is None else [(order, whole)])
        )
        if unsettled <= len(X) * LANES // 200:
            break
    return w[:, : len(problems)]


def solve(
    X: View, y: np.ndarray, weight: np.ndarray, *, d: int, classes: int, C: Sequence[float]
) -> Iterator[np.ndarray]:
    """Minimises ‖w‖²/2 + C Σ weight · max(0, 1 - y w·(x, 1))², each class against the rest.

    Args:
        X: Float32 rows with ids below `d`.
        y: Class indices.
        weight: Of each row.
        d: The number of features.
        classes: With two there is one problem, for class 1.
        C: The values to solve for.

    Yields:
        `[d + 1, problems]` weights with the biases last. Joined, they run by C, then by class.
    """
    problems = np.array([(c, label) for c in C for label in range(classes == 2, classes)])
    for start in range(0, len(problems), LANES):
        yield _solve(X, y, weight, d, problems[start : start + LANES])


def scores(X: Csr, w: np.ndarray) -> np.ndarray:
    """`[n, problems]` for weights as `solve` yields them."""
    _add_products(X, w, out := np.tile(w[-1], (X.n, 1)))
    return out


@cpu_kernel
def _add_products(X: Csr, w: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(out)):
        for j in range(X.indptr[row], X.indptr[row + 1]):
            for problem in range(w.shape[1]):
                out[row, problem] += X.values[j] * w[X.ids[j], problem]

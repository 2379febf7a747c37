"""Combining several models' outputs into one calibrated output."""

import functools
from typing import Any, NamedTuple

import numpy as np

from rp_jax.training.tasks import Classes, Task

# The precisions of the priors, in rows' worth of evidence.
_SIZE_PRECISION, _SPREAD_PRECISION, _BIAS_PRECISION = 0.5, 2.0, 2.0
_MOST_OUTPUTS = 1 << 21  # A few numbers are fitted, so more rows than this would add nothing.


class Blend(NamedTuple):
    """Σ `weights`[m] · scores[m] + `bias`. With one member this is Platt's scaling."""

    weights: np.ndarray
    bias: np.ndarray

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        """`[n, outputs]` from `[members, n, outputs]`."""
        outputs = np.broadcast_to(self.bias.astype(np.float32), scores.shape[1:]).copy()
        for member in np.flatnonzero(self.weights):
            outputs += np.float32(self.weights[member]) * scores[member]
        return outputs


def one_blas_thread() -> Any:
    """A context for L-BFGS, whose tiny solves would wake BLAS's threads and leave them spinning.

    The limit is for the whole process, so enter it also around threads that call `fit_blend`.
    """
    return _thread_pools().limit(limits=1, user_api="blas")


@functools.cache
def _thread_pools() -> Any:
    import scipy.linalg  # noqa: F401  The controller finds only the libraries that are loaded.
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()


def fit_blend(
    task: Task, scores: np.ndarray, targets: np.ndarray, weight: np.ndarray, prior: np.ndarray
) -> tuple[Blend, float]:
    """Fits non-negative weights and a bias on held-out rows, and gives their mean loss.

    The weights are drawn towards the proportions of `prior`, and weakly towards its size. The bias
    is drawn towards zero. That keeps them sensible when there are few rows or none is wrong.

    Args:
        task: Its loss is minimised.
        scores: `[members, n, outputs]`.
        targets: Of those rows.
        weight: Of each row.
        prior: A weight for each member. A member whose prior is zero stays out.
    """
    import scipy.optimize  # It is slow to import, and prediction does not need it.

    if isinstance(task, Classes) and task.outputs > 1 and scores[0].size > _MOST_OUTPUTS:
        rows = np.random.default_rng(0).permutation(len(targets))[: _MOST_OUTPUTS // task.outputs]
        scores, targets, weight = scores[:, rows], targets[rows], weight[rows]
    used = np.flatnonzero(prior)
    scaled, m = prior[used, None, None].astype(np.float32) * scores[used], len(used)
    truth = task.as_columns(targets)
    counted = weight[:, None] * ~np.isnan(truth)
    truth = np.nan_to_num(truth)

    # `theta` has a factor on the prior weight of each of the m members, and then the biases.
    def data_cost(theta: np.ndarray) -> tuple[float, np.ndarray]:
        outputs = Blend(theta[:m], theta[m:])(scaled)
        residual = counted * (task.expectation(outputs) - truth)
        gradient = np.r_[np.einsum("mnc,nc->m", scaled, residual), residual.sum(axis=0)]
        return float(np.sum(weight * task.row_losses(outputs, targets), dtype=float)), gradient

    def cost(theta: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = data_cost(theta)
        size, spread, bias = theta[:m].mean() - 1, theta[:m] - theta[:m].mean(), theta[m:]
        penalty = (
            _SIZE_PRECISION * size**2
            + _SPREAD_PRECISION * np.sum(spread**2)
            + _BIAS_PRECISION * np.sum(bias**2)
        )
        of_factors = _SIZE_PRECISION * size / m + _SPREAD_PRECISION * spread
        return value + penalty / 2, gradient + np.r_[of_factors, _BIAS_PRECISION * bias]

    start = np.r_[np.ones(m), np.zeros(task.outputs)]
    bounds = [(0, None)] * m + [(None, None)] * task.outputs
    options = {"ftol": 1e-5, "maxiter": 60}
    with one_blas_thread():
        theta = scipy.optimize.minimize(cost, start, jac=True, bounds=bounds, options=options).x
    weights = np.zeros(len(prior))
    weights[used] = prior[used] * theta[:m]
    return Blend(weights, theta[m:]), data_cost(theta)[0] / float(weight.sum())

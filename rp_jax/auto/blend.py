"""Turning several models' scores into one calibrated probability."""

from typing import NamedTuple

import numpy as np
import scipy.optimize

_SIZE, _PROPORTIONS, _BIAS = 0.5, 0.05, 2.0  # precisions of the priors


def logits(scores: np.ndarray) -> np.ndarray:
    """`[..., classes]` from scores that have a single column when there are two classes."""
    return np.concatenate([0 * scores, scores], axis=-1) if scores.shape[-1] == 1 else scores


class Blend(NamedTuple):
    """softmax(Σ `weights`[m] · scores[m] + `bias`). With one member this is Platt's scaling."""

    weights: np.ndarray
    bias: np.ndarray

    def log_probabilities(self, scores: np.ndarray) -> np.ndarray:
        """`[n, classes]` from `[members, n, columns]`."""
        z = logits(np.einsum("m,mnc->nc", self.weights, scores) + self.bias)
        z -= z.max(axis=1, keepdims=True)
        return z - np.log(np.exp(z).sum(axis=1, keepdims=True))


def fit_blend(
    scores: np.ndarray, y: np.ndarray, weight: np.ndarray, prior: np.ndarray
) -> tuple[Blend, float]:
    """Fits non-negative weights on held-out scores `[members, n, columns]`, and gives their loss.

    The weights are drawn towards the proportions of `prior`, and weakly towards its size; the bias
    is drawn towards zero. That keeps them sensible when there are few rows or none is wrong. A
    member whose prior is zero stays out.
    """
    used, columns = np.flatnonzero(prior), scores.shape[2]
    scaled, m = prior[used, None, None] * scores[used], len(used)
    truth = y[:, None] == np.arange(max(columns, 2))

    def data_cost(theta: np.ndarray) -> tuple[float, np.ndarray]:
        log_p = Blend(theta[:m], theta[m:]).log_probabilities(scaled)
        residual = weight[:, None] * (np.exp(log_p) - truth)[:, -columns:]
        gradient = np.r_[np.einsum("mnc,nc->m", scaled, residual), residual.sum(axis=0)]
        return -np.sum(weight * log_p[truth]), gradient

    def cost(theta: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = data_cost(theta)
        size, spread, bias = theta[:m].mean() - 1, theta[:m] - theta[:m].mean(), theta[m:]
        value += (_SIZE * size**2 + _PROPORTIONS * np.sum(spread**2) + _BIAS * np.sum(bias**2)) / 2
        return value, gradient + np.r_[_SIZE * size / m + _PROPORTIONS * spread, _BIAS * bias]

    start, bounds = np.r_[np.ones(m), np.zeros(columns)], [(0, None)] * m + [(None, None)] * columns
    theta = scipy.optimize.minimize(cost, start, jac=True, bounds=bounds, options={"ftol": 1e-7}).x
    weights = np.zeros(len(prior))
    weights[used] = prior[used] * theta[:m]
    return Blend(weights, theta[m:]), float(data_cost(theta)[0] / weight.sum())

"""Turning several models' scores into one calibrated probability."""

from typing import NamedTuple

import numpy as np
import scipy.optimize

_PRIOR_ROWS = 2.0  # the prior counts for about as much as this many hard rows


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

    def loss(self, scores: np.ndarray, y: np.ndarray, weight: np.ndarray) -> float:
        log_p = self.log_probabilities(scores)[np.arange(len(y)), y]
        return -float(np.sum(weight * log_p) / max(weight.sum(), 1e-30))


def fit_blend(scores: np.ndarray, y: np.ndarray, weight: np.ndarray, prior: np.ndarray) -> Blend:
    """Fits non-negative weights on held-out scores `[members, n, columns]`.

    The weights are drawn towards `prior` and the bias towards zero, which keeps both sensible when
    there are few rows or none is wrong. A member whose prior is zero stays out.
    """
    members, _, columns = scores.shape
    scores, start = scores.astype(float), np.concatenate([prior, np.zeros(columns)])
    strength = _PRIOR_ROWS * np.concatenate(
        [0.25 / np.maximum(prior, 1e-9) / prior.sum(), np.ones(columns)]
    )

    def cost(theta: np.ndarray) -> tuple[float, np.ndarray]:
        log_p = Blend(theta[:members], theta[members:]).log_probabilities(scores)
        residual = np.exp(log_p)
        residual[np.arange(len(y)), y] -= 1
        residual = weight[:, None] * residual[:, -columns:]
        gradient = np.concatenate([np.einsum("mnc,nc->m", scores, residual), residual.sum(axis=0)])
        pull = strength * (theta - start)
        loss = -np.sum(weight * log_p[np.arange(len(y)), y])
        return loss + np.sum(pull * (theta - start)) / 2, gradient + pull

    bounds = [(0, None if p else 0) for p in prior] + [(None, None)] * columns
    theta = scipy.optimize.minimize(cost, start, jac=True, bounds=bounds, options={"ftol": 1e-7}).x
    return Blend(theta[:members], theta[members:])

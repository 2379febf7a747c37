"""A network's outputs for any number of rows."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array

from rp_jax.core.forks import check_not_forked
from rp_jax.core.sparse import Csr
from rp_jax.cpu.selection import keep_entries
from rp_jax.data.batching import Source, in_order
from rp_jax.layers import FixedProjection
from rp_jax.system import devices

_ROWS_AT_ONCE = 4096


@functools.partial(jax.jit, static_argnums=0)
def _forward(structure: Any, leaves: list[Array], x: Any) -> Array:
    with jax.default_matmul_precision("highest"):  # so that a model predicts the same on a GPU
        return jax.tree.unflatten(structure, leaves)(x)


class Scorer:
    """Runs `network` on padded batches. The network is flattened once, and not for each call.

    Args:
        network: Called as `network(x)`.
        outputs: How many it gives for a row.
        d: The width of sparse rows.
    """

    def __init__(self, network: nnx.Module, outputs: int, d: int = 0) -> None:
        self._leaves, self._structure = jax.tree.flatten(network)
        self._outputs, self._d = outputs, d

    def __call__(self, X: Csr | np.ndarray) -> np.ndarray:
        """`[n, outputs]` for rows as the network takes them."""
        check_not_forked()
        parts = [(_forward(self._structure, self._leaves, x), n) for x, n in in_order(X, self._d)]
        if not parts:
            return np.zeros((0, self._outputs), np.float32)
        return np.concatenate([np.asarray(outputs)[:n] for outputs, n in parts])

    def streaming(self, X: Source) -> np.ndarray:
        """The same for rows that are read as needed. Each host scores its share."""

        def score(share: slice) -> np.ndarray:
            rows = np.arange(len(X))[share]
            parts = np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE))
            return np.concatenate([self(X[part]) for part in parts])

        return devices.shared(len(X), score)


def within_width(d: int, X: Csr) -> Csr:
    """X without the ids that a network of width `d` has no weights for."""
    return keep_entries(X, X.trimmed().ids < d)


def network_function(network: Any, outputs: int, d: int) -> Callable[[Csr], np.ndarray]:
    """From sparse rows of any width to the `[n, outputs]` of a trained network."""
    scorer, layer = Scorer(network, outputs, d), getattr(network, "projection", None)
    if isinstance(layer, FixedProjection):  # It is applied outside the network, as in training.
        return lambda X: scorer(layer.transform(within_width(d, X)))
    return lambda X: scorer(within_width(d, X))

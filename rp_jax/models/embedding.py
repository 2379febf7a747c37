"""The default network: a dense, fine-tuned projection of the frequent features, then ReLU layers.

The paper's sparse layer gives every feature a few weights. That starves frequent features when
there are many outputs, and spends most weights on features that are seen once. Here a frequent
feature has a whole row of the matrix. Rare ones are left to a linear model, whose outputs are added
to this network's.
"""

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from rp_jax.core.sparse import GroupedRows, SparseRows
from rp_jax.layers.sparse_param import SparseParam, dense_if_quicker, used_rows
from rp_jax.models.mlp import dropout

Draw = Callable[[tuple[int, ...], float], Array]
"""From a shape and a standard deviation to normal weights."""

_PAIR_GAIN = 4.0  # Products of small weights are smaller still.


class _Dense(nnx.Module):
    def __init__(self, inputs: int, units: int, variance: float, draw: Draw) -> None:
        self.kernel = nnx.Param(draw((inputs, units), (variance / inputs) ** 0.5))
        self.bias = nnx.Param(draw((units,), 0))

    def __call__(self, x: Array) -> Array:
        return x @ self.kernel[...] + self.bias[...][None]


class EmbeddingNetwork(nnx.Module):
    """Outputs for `SparseRows` of width `d`.

    Args:
        d: Input features.
        sizes: The projection's k, the hidden layers' sizes, and the number of outputs.
        pairs: How many of the projection's columns also pool the products of pairs of features.
        relu: Whether a ReLU follows the projection.
        init_scale: The standard deviation of the projection's initial weights.
        input_dropout: Share of the projection's outputs dropped.
        hidden_dropout: Share of each hidden layer's outputs dropped.
        draw: Makes the initial weights.
    """

    def __init__(
        self,
        d: int,
        sizes: Sequence[int],
        *,
        pairs: int,
        relu: bool,
        init_scale: float,
        input_dropout: float,
        hidden_dropout: float,
        draw: Draw,
    ) -> None:
        k, self.pairs, self.relu = sizes[0], min(pairs, sizes[0]), relu
        self.input_dropout, self.hidden_dropout = input_dropout, hidden_dropout
        self.weights = SparseParam(draw((d, k), init_scale))
        self.bias = nnx.Param(draw((k,), 0))
        shapes = list(itertools.pairwise((k + self.pairs, *sizes[1:])))
        variances = [2.0] * (len(shapes) - 1) + [0.1]  # He's, then outputs that start near zero
        self.layers = nnx.List(
            _Dense(*shape, variance, draw)
            for shape, variance in zip(shapes, variances, strict=True)
        )

    def __call__(self, x: SparseRows, seed: Array | None = None) -> Array:
        """`[n, outputs]`. Training passes a `hashing` seed for the dropout."""
        if isinstance(x, GroupedRows):
            rows, places = used_rows(self.weights, x.distinct), x.inverse
        else:
            rows, places = self.weights[...], x.ids
        sums = _multiply(x, x.values, places, rows)
        h = sums + self.bias[...][None]
        h = nnx.relu(h) if self.relu else h
        if self.pairs:
            # Σ_{i<j} v_i v_j = ((Σ v)² - Σ v²) / 2, as in a factorization machine.
            squares = _multiply(x, x.values**2, places, rows[:, : self.pairs] ** 2)
            products = (sums[:, : self.pairs] ** 2 - squares) / 2
            h = jnp.concatenate([h, _PAIR_GAIN * products], axis=1)
        h = dropout(h, self.input_dropout, seed, 0)
        for i, layer in enumerate(self.layers[:-1]):
            h = dropout(nnx.relu(layer(h)), self.hidden_dropout, seed, 1 + i)
        return self.layers[-1](h)


def _multiply(x: SparseRows, values: Array, places: Array, table: Array) -> Array:
    """For each row of `x`, the sum of its `values` times the rows of `table` at their `places`."""
    if (dense := dense_if_quicker(x, values, places, table)) is not None:
        return dense @ table
    # Padding belongs to no row and is dropped, so it may read any row of the table.
    terms = values[:, None] * jnp.asarray(table).at[places].get(mode="clip")
    return jax.ops.segment_sum(terms, x.rows, x.shape[0])

"""The description from which a network is built, for training and again for loading."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array

from rp_jax.core.sparse import Csr
from rp_jax.data.batching import Source, in_order
from rp_jax.layers import FineTunedProjection, FixedProjection
from rp_jax.models.mlp import Network
from rp_jax.projections.schemes import scheme_named
from rp_jax.system import devices

_ROWS_AT_ONCE = 4096


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The fields are those of the config's `projection` and `model`; see docs/configs.md."""

    scheme: str
    dim: int
    nonzeros: int
    density: float
    mode: str
    relu: bool
    batch_norm: bool
    init_scale: float
    hidden: tuple[int, ...]
    input_dropout: float
    hidden_dropout: float

    def build(self, d: int, columns: int, seed: int, init: Any = None) -> Network:
        """A fresh network from `d` features to `columns` logits. `init` is for hidden layers."""
        rngs = nnx.Rngs(seed)
        scheme = scheme_named(self.scheme)
        if self.scheme == "sparse_jl":
            scheme = functools.partial(scheme, nonzeros=min(self.nonzeros, self.dim))  # type: ignore[call-arg]
        elif self.density:
            scheme = functools.partial(scheme, density=self.density)  # type: ignore[call-arg]
        layer: FixedProjection | FineTunedProjection
        if self.mode == "fixed":
            layer = FixedProjection(d, self.dim, scheme=scheme, rngs=rngs)
        else:
            layer = FineTunedProjection(
                d,
                self.dim,
                scheme=scheme,
                relu=self.relu,
                batch_norm=self.batch_norm,
                init_scale=self.init_scale,
                rngs=rngs,
            )
        return Network(
            layer,
            (self.dim, *self.hidden, columns),
            input_dropout=self.input_dropout,
            hidden_dropout=self.hidden_dropout,
            kernel_init=init,
            rngs=rngs,
        )


@functools.partial(jax.jit, static_argnums=0)
def _forward(structure: Any, leaves: list[Array], x: Any) -> Array:
    with jax.default_matmul_precision("highest"):  # so that a model predicts the same on a GPU
        return jax.tree.unflatten(structure, leaves)(x)


class Scorer:
    """A network's logits for any number of rows. The network is flattened once, not each call."""

    def __init__(self, network: nnx.Module, columns: int, d: int = 0) -> None:
        """`d` is the width of sparse rows."""
        self._leaves, self._structure = jax.tree.flatten(network)
        self._columns, self._d = columns, d

    @classmethod
    def of(cls, network: Any) -> "Scorer":
        """For a `Network` that starts with a projection."""
        d = network.projection.projection.get_value().d
        return cls(network, network.layers[-1].out_features, d)

    def __call__(self, prepared: Csr | np.ndarray) -> np.ndarray:
        """`[n, columns]` for the result of `Network.prepare`."""
        parts = [
            (_forward(self._structure, self._leaves, x), n) for x, n in in_order(prepared, self._d)
        ]
        empty = np.zeros((0, self._columns), np.float32)
        return np.concatenate([empty, *(np.asarray(z)[:n] for z, n in parts)])

    def streaming(self, X: Source) -> np.ndarray:
        """The same for any number of prepared rows, of which each host scores its share."""

        def score(share: slice) -> np.ndarray:
            rows = np.arange(len(X))[share]
            parts = np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE))
            return np.concatenate([self(X[part]) for part in parts])

        return devices.shared(len(X), score)

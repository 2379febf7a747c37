"""The descriptions from which a run builds its network, for training and again for loading.

Their fields are those of the config's `projection` and `model`; see docs/configs.md.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpy as np
from flax import nnx
from jax import Array

from rp_jax.core.errors import InputError
from rp_jax.core.sparse import SparseRows
from rp_jax.layers import FineTunedProjection, FixedProjection
from rp_jax.models.embedding import EmbeddingNetwork
from rp_jax.models.mlp import Network
from rp_jax.models.pixels import Pixels
from rp_jax.models.resnet import ResidualNetwork
from rp_jax.projections.schemes import resolve_scheme

Shape = tuple[int, ...]


class Architecture:
    """A network's structure. The network is called as `network(x, seed)` in training."""

    name: ClassVar[str]
    """What the model file calls it."""

    def build(self, shape: Shape, outputs: int, seed: int, init: Any = None) -> Any:
        """A fresh network for rows of `shape`. `init` is for hidden layers or convolutions."""
        raise NotImplementedError

    def outline(self, shape: Shape, outputs: int) -> Any:
        """The network with the shapes of its arrays in place of the arrays."""
        return nnx.eval_shape(lambda: self.build(shape, outputs, seed=0))

    def adapt(self, network: Any, X: Any, constant_outputs: np.ndarray) -> None:
        """Sets whatever a fresh network takes from its training rows `X` and their labels."""

    def finish(self, network: Any) -> None:
        """Turns a trained network into the one that is measured and saved."""


@dataclasses.dataclass(frozen=True)
class ProjectionArchitecture(Architecture):
    """The RP-layer paper's: a fixed or fine-tuned projection layer, then ReLU layers."""

    name = "projection"
    scheme: Any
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

    def build(self, shape: Shape, outputs: int, seed: int, init: Any = None) -> Network:
        rngs, options = nnx.Rngs(seed), {"density": self.density} if self.density else {}
        if self.scheme == "sparse_jl":
            options = {"nonzeros": min(self.nonzeros, self.dim)}
        scheme = functools.partial(resolve_scheme(self.scheme), **options)
        layer: FixedProjection | FineTunedProjection
        if self.mode == "fixed":
            layer = FixedProjection(shape[0], self.dim, scheme=scheme, rngs=rngs)
        else:
            layer = FineTunedProjection(
                shape[0],
                self.dim,
                scheme=scheme,
                relu=self.relu,
                batch_norm=self.batch_norm,
                init_scale=self.init_scale,
                rngs=rngs,
            )
        return _dense_layers_after(layer, (self.dim, *self.hidden, outputs), self, init, rngs)


@dataclasses.dataclass(frozen=True)
class ImageArchitecture(Architecture):
    """The initialization paper's: a ResNet, or ReLU layers that are pretrained as RBMs."""

    name = "image"
    kind: str
    hidden: tuple[int, ...]
    input_dropout: float
    hidden_dropout: float
    visible: str
    depth: int
    drop: float
    augment: bool
    dtype: str

    def build(self, shape: Shape, outputs: int, seed: int, init: Any = None) -> Any:
        rngs = nnx.Rngs(seed)
        if self.kind == "resnet":
            options: Any = {n: getattr(self, n) for n in ("depth", "drop", "augment", "dtype")}
            options |= {"kernel_init": init} if init else {}
            return ResidualNetwork(shape, outputs, **options, rngs=rngs)
        sizes = math.prod(shape), *self.hidden, outputs
        return _dense_layers_after(Pixels(shape), sizes, self, init, rngs)

    def adapt(self, network: Any, X: np.ndarray, constant_outputs: np.ndarray) -> None:
        pixels = network.pixels if self.kind == "resnet" else network.projection
        pixels.fit(X, centre=self.kind == "resnet" or self.visible != "binary")


@dataclasses.dataclass(frozen=True)
class EmbeddingArchitecture(Architecture):
    """The default network. It is saved in half precision, and so measured in it too."""

    name = "embedding"
    dim: int
    pairs: int
    relu: bool
    init_scale: float
    hidden: tuple[int, ...]
    input_dropout: float
    hidden_dropout: float

    def build(self, shape: Shape, outputs: int, seed: int, init: Any = None) -> EmbeddingNetwork:
        rng = np.random.default_rng([seed, 2])  # XLA would compile a program for each shape.

        def draw(shape: Shape, deviation: float) -> Array:
            return jax.device_put(deviation * rng.standard_normal(shape, np.float32))

        return self._network(shape, outputs, draw)

    def outline(self, shape: Shape, outputs: int) -> EmbeddingNetwork:
        return self._network(
            shape, outputs, lambda shape, _: jax.ShapeDtypeStruct(shape, "float32")
        )

    def adapt(self, network: EmbeddingNetwork, X: Any, constant_outputs: np.ndarray) -> None:
        network.layers[-1].bias.set_value(jax.device_put(constant_outputs.astype(np.float32)))

    def finish(self, network: EmbeddingNetwork) -> None:
        def rounded(weights: Array) -> Array:
            in_range = np.clip(np.asarray(weights), -6e4, 6e4)  # float16 ends at 65,504
            return jax.device_put(in_range.astype(np.float16).astype(np.float32))

        nnx.update(network, jax.tree.map(rounded, nnx.state(network)))

    def _network(self, shape: Shape, outputs: int, draw: Any) -> EmbeddingNetwork:
        options = dataclasses.asdict(self)
        sizes = options.pop("dim"), *options.pop("hidden"), outputs
        return EmbeddingNetwork(shape[0], sizes, **options, draw=draw)


@dataclasses.dataclass(frozen=True)
class DenseArchitecture(Architecture):
    """ReLU layers on a few dense inputs."""

    name = "dense"
    hidden: tuple[int, ...]
    input_dropout: float
    hidden_dropout: float

    def build(self, shape: Shape, outputs: int, seed: int, init: Any = None) -> Network:
        sizes = shape[0], *self.hidden, outputs
        return _dense_layers_after(None, sizes, self, init, nnx.Rngs(seed))

    def adapt(self, network: Network, X: Any, constant_outputs: np.ndarray) -> None:
        nnx.update(network.layers[-1], {"bias": jax.device_put(constant_outputs.astype("f4"))})


@dataclasses.dataclass(frozen=True)
class OwnArchitecture(Architecture):
    """A user's NNX module, which `module(d, outputs, rngs)` makes."""

    name = "own"
    module: Callable[[int, int, nnx.Rngs], nnx.Module]

    def build(self, shape: Shape, outputs: int, seed: int, init: Any = None) -> nnx.Module:
        module = self.module(shape[0], outputs, nnx.Rngs(seed))
        if not isinstance(module, nnx.Module):
            raise InputError(f"model.module must return an NNX module, got {type(module).__name__}")
        return _OwnNetwork(module, shape[0], outputs)


class _OwnNetwork(nnx.Module):
    """Calls a module as `module(x)`, in training mode when there is a seed."""

    def __init__(self, module: Any, d: int, outputs: int) -> None:
        self.module = module
        module.eval()
        index: Any = jax.ShapeDtypeStruct((1,), "int32")
        value: Any = jax.ShapeDtypeStruct((1,), "float32")
        x = SparseRows(index, index, value, (2, d))
        try:
            found = nnx.eval_shape(lambda module, x: module(x), module, x)
            self.needs_dense_rows = False
        except (TypeError, AttributeError):  # It takes only arrays, as `nnx.Linear` does.
            found = nnx.eval_shape(lambda module, x: module(x.todense()), module, x)
            self.needs_dense_rows = True
        if getattr(found, "shape", None) != (2, outputs):
            raise InputError(f"model.module must give [n, {outputs}] outputs for n rows")

    def __call__(self, x: SparseRows, seed: Array | None = None) -> Array:
        rows = x.todense() if self.needs_dense_rows else x
        if seed is None:
            return self.module(rows)
        self.module.train()
        outputs = self.module(rows)
        self.module.eval()
        return outputs


def _dense_layers_after(
    first: Any, sizes: Shape, fields: Any, init: Any, rngs: nnx.Rngs
) -> Network:
    dropouts = {name: getattr(fields, name) for name in ("input_dropout", "hidden_dropout")}
    return Network(first, sizes, **dropouts, kernel_init=init, rngs=rngs)


ARCHITECTURES = {kind.name: kind for kind in Architecture.__subclasses__()}

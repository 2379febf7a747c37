"""Random projection matrices as initial weights (Wójcik and Kurdziel, 2017).

Each function returns `init(key, shape, dtype)`, as those of `jax.nn.initializers` do. A kernel with
fan-in n is a projection from n dimensions to one for each output unit, scaled to He's √(2/n).
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.lib.array_utils import normalize_axis_tuple

from rp_jax.core import hashing
from rp_jax.core.errors import InputError, check_count
from rp_jax.projections import schemes

Axes = int | Sequence[int]


class Options(TypedDict, total=False):
    """What every initializer takes.

    Attributes:
        scale: The variance times the fan-in. He's 2 by default; LeCun's is 1.
        std: In place of `scale`, a fixed spread with zero mean, as the paper gives its RBMs.
        exact: Keep the paper's construction even where it leaves a unit with no nonzero weight.
            By default such a unit gets one.
        in_axis: As in `jax.nn.initializers`. Every axis that is not named counts as fan-in too.
        out_axis: The axes of the output units.
        batch_axis: Axes along which the kernel holds independent matrices.
        dtype: For calls that give none.
    """

    scale: float
    std: float
    exact: bool
    in_axis: Axes
    out_axis: Axes
    batch_axis: Axes
    dtype: Any


def gaussian(**options: Unpack[Options]) -> "Initializer":
    """Normal weights: He's initialization, but untruncated and with exactly its spread."""
    return Initializer("gaussian", **options)


def achlioptas(**options: Unpack[Options]) -> "Initializer":
    """Weights of one size, of which two thirds are zero."""
    return Initializer("achlioptas", **options)


def li(**options: Unpack[Options]) -> "Initializer":
    """Weights of one size, of which a share 1/√n is nonzero."""
    return Initializer("li", **options)


def srht(*, examples: int = 50_000, **options: Unpack[Options]) -> "Initializer":
    """The paper's best. P has density q = log²N / n, at most 1, for N training `examples`."""
    return Initializer("srht", check_count("examples", examples, least=2, most=2**63), **options)


def count_sketch(*, gamma: float | None = None, **options: Unpack[Options]) -> "Initializer":
    """One nonzero for each input: ±`gamma` as in the paper, or else scaled like the others."""
    return Initializer("count_sketch", gamma=gamma, **options)


@dataclasses.dataclass(frozen=True)
class Initializer:
    """What the functions above return. Equal ones are equal, so a model's graph can hold them."""

    scheme: str
    examples: int = 0
    gamma: float | None = None
    scale: float = 2.0
    std: float | None = None
    exact: bool = False
    in_axis: Axes = -2
    out_axis: Axes = -1
    batch_axis: Axes = ()
    dtype: Any = None

    def __post_init__(self) -> None:
        for name in ("gamma", "scale", "std"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"{name} must be above 0, got {value}")
        for name in ("in_axis", "out_axis", "batch_axis"):  # A list could not be hashed.
            object.__setattr__(self, name, tuple(map(int, np.atleast_1d(getattr(self, name)))))

    def __call__(
        self, key: Array, shape: Sequence[int], dtype: Any = None, out_sharding: Any = None
    ) -> Array:
        if len(shape) < 2:
            raise InputError(f"a kernel needs two axes or more, got shape {tuple(shape)}")
        dtype = jax.dtypes.canonicalize_dtype(dtype or self.dtype or float)
        if not jnp.issubdtype(dtype, jnp.floating):
            raise InputError(f"a kernel needs a real floating dtype, got {dtype}")
        kernel = _kernel(self, key, tuple(shape), dtype)
        return kernel if out_sharding is None else jax.device_put(kernel, out_sharding)

    def matrix(self, key: Array, n: int, k: int) -> Array:
        """The float32 weights from `n` inputs to `k` units."""
        options = {"density": min(1, math.log(self.examples) ** 2 / n)} if self.examples else {}
        R = schemes.SCHEMES[self.scheme](key, n, k, **options).matrix()
        if not self.exact and self.scheme != "gaussian":
            R = _without_empty_units(R, hashing.fold_in(hashing.seed_from(key), 1))
        if self.gamma is not None:
            return self.gamma * R
        if self.std is not None and R.size > 1:
            R = jnp.where(jnp.ptp(R) > 0, R - R.mean(), R)
        size = jnp.sqrt(jnp.square(R).mean())
        return R * (self.std or math.sqrt(self.scale / n)) / jnp.where(size > 0, size, 1)


def _without_empty_units(R: Array, seed: Array) -> Array:
    """Gives each zero column one entry of the usual size. Behind a ReLU it would never learn."""
    n, k = R.shape
    word = hashing.bits(hashing.keys_of(seed, jnp.arange(k)), 0)
    usual = jnp.where(R.any(), jnp.sqrt(jnp.square(R).sum() / jnp.maximum((R != 0).sum(), 1)), 1)
    is_chosen = jnp.arange(n, dtype=jnp.uint32)[:, None] == hashing.below(word, jnp.uint32(n))[None]
    return jnp.where(is_chosen & ~R.any(axis=0)[None], jnp.where(word & 1, -usual, usual)[None], R)


def from_matrices(
    matrix: Any, key: Array, shape: tuple[int, ...], batch: Sequence[int], out: Sequence[int]
) -> Array:
    """A kernel made of one `matrix(key, fan_in, units)` for each index along the `batch` axes."""
    inputs = [axis for axis in range(len(shape)) if axis not in (*batch, *out)]
    count, n, k = (math.prod(shape[axis] for axis in axes) for axes in (batch, inputs, out))
    if batch:
        matrices = jax.vmap(lambda key: matrix(key, n, k))(jax.random.split(key, count))
    else:
        matrices = matrix(key, n, k)
    order = (*batch, *inputs, *out)
    return matrices.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).tolist())


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def _kernel(init: Initializer, key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    named = init.in_axis, init.out_axis, init.batch_axis
    inputs, out, batch = (normalize_axis_tuple(axes, len(shape)) for axes in named)  # type: ignore[arg-type]
    if len({*inputs, *out, *batch}) < len(inputs + out + batch):
        raise InputError(f"in_axis, out_axis and batch_axis overlap for shape {shape}")
    if not math.prod(shape):
        return jnp.zeros(shape, dtype)
    return from_matrices(init.matrix, key, shape, batch, out).astype(dtype)

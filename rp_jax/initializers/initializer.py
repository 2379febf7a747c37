"""From a scheme's matrix to a layer's kernel: its axes, its spread and its dtype."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, TypedDict, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.lib.array_utils import normalize_axis_tuple

from rp_jax.core import hashing
from rp_jax.core.errors import InputError
from rp_jax.core.forks import check_not_forked
from rp_jax.projections.schemes import Scheme, resolve_scheme

Axes = int | Sequence[int]
Mode = Literal["fan_in", "fan_out", "fan_avg", "fan_geo_avg"]


class Options(TypedDict, total=False):
    """What every initializer takes.

    Attributes:
        scale: The variance times the fan. He's 2 by default; LeCun's and Glorot's is 1.
        mode: Which fan, as in `jax.nn.initializers.variance_scaling`. The default is "fan_in".
        std: In place of `scale`, a fixed spread with zero mean, as the paper gives its RBMs.
        exact: Keep the paper's construction even where it leaves a unit with no nonzero weight.
            By default such a unit gets one.
        in_axis: As in `jax.nn.initializers`. Every axis that is not named counts as fan-in too.
        out_axis: The axes of the output units.
        batch_axis: Axes along which the kernel holds independent matrices.
        dtype: For calls that give none.
    """

    scale: float
    mode: Mode
    std: float
    exact: bool
    in_axis: Axes
    out_axis: Axes
    batch_axis: Axes
    dtype: Any


@dataclasses.dataclass(frozen=True)
class Initializer:
    """An `init(key, shape, dtype)`. It compares by value, so that a model's graph can hold it.

    Attributes:
        scheme: A scheme or its name.
        examples: For `srht`, the N that sets its density.
        gamma: If set, the scheme's matrix is multiplied by this and not rescaled.
        nonzeros: For `sparse_jl`. The other attributes are the `Options`.
    """

    scheme: Scheme | str
    examples: int = 0
    gamma: float | None = None
    nonzeros: int = 0
    scale: float = 2.0
    mode: Mode = "fan_in"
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
        if self.mode not in get_args(Mode):
            raise InputError(f"mode must be one of {', '.join(get_args(Mode))}, got {self.mode!r}")
        for name in ("in_axis", "out_axis", "batch_axis"):  # A list could not be hashed.
            object.__setattr__(self, name, tuple(map(int, np.atleast_1d(getattr(self, name)))))

    def __call__(
        self, key: Array, shape: Sequence[int], dtype: Any = None, out_sharding: Any = None
    ) -> Array:
        if len(shape) < 2:
            raise InputError(f"a kernel needs two axes or more, got shape {tuple(shape)}")
        dtype = jax.dtypes.canonicalize_dtype(dtype or self.dtype or float)
        if not jnp.issubdtype(dtype, jnp.inexact):
            raise InputError(f"a kernel needs a floating or complex dtype, got {dtype}")
        check_not_forked()
        kernel = _kernel(self, key, tuple(shape), dtype)
        return kernel if out_sharding is None else jax.device_put(kernel, out_sharding)

    def matrix(self, key: Array, n: int, k: int, *, fan: float, is_complex: bool) -> Array:
        """The float32 or complex64 weights from `n` inputs to `k` units."""
        R = self._unscaled(key, n, k)
        if is_complex:
            R = self._made_complex(R, jax.random.fold_in(key, 1))
        if self.gamma is not None:
            return self.gamma * R
        if self.std is not None:
            is_constant = (R[0, 0] == R).all()  # Centring would then leave only zeros.
            R = jnp.where(is_constant, R, R - R.mean())
        spread = jnp.sqrt(jnp.square(jnp.abs(R)).mean())
        return R * (self.std or math.sqrt(self.scale / fan)) / jnp.where(spread > 0, spread, 1)

    def _unscaled(self, key: Array, n: int, k: int) -> Array:
        options: dict[str, float] = {}
        if self.examples:
            options["density"] = min(1, math.log(self.examples) ** 2 / n)
        if self.nonzeros:
            options["nonzeros"] = min(self.nonzeros, k)
        R = resolve_scheme(self.scheme)(key, n, k, **options).matrix()
        if self.exact or self.scheme == "gaussian":
            return R
        return _without_empty_units(R, hashing.fold_in(hashing.seed_from(key), 1))

    def _made_complex(self, R: Array, key: Array) -> Array:
        """A second draw is the imaginary part. A matrix with zeros keeps them: it gets phases."""
        second_key, phase_key = jax.random.split(key)
        dense = jax.lax.complex(R, self._unscaled(second_key, *R.shape)) / math.sqrt(2)
        angles = jax.random.uniform(phase_key, R.shape, jnp.float32, 0, 2 * math.pi)
        turned = jax.lax.complex(R * jnp.cos(angles), R * jnp.sin(angles))
        return jnp.where(R.all(), dense, turned)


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
    # As in JAX, the axes that are not named, such as a convolution's window, count in both fans.
    fan_in = math.prod(size for axis, size in enumerate(shape) if axis not in batch + out)
    fan_out = math.prod(size for axis, size in enumerate(shape) if axis not in batch + inputs)
    fan = {
        "fan_in": fan_in,
        "fan_out": fan_out,
        "fan_avg": (fan_in + fan_out) / 2,
        "fan_geo_avg": math.sqrt(fan_in * fan_out),
    }[init.mode]
    is_complex = jnp.issubdtype(dtype, jnp.complexfloating)
    matrix = functools.partial(init.matrix, fan=fan, is_complex=is_complex)
    return from_matrices(matrix, key, shape, batch, out).astype(dtype)

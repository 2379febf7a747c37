"""The fast Walsh-Hadamard transform."""

import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from rp_jax.core.dtypes import result_dtype, working_dtype
from rp_jax.core.errors import InputError
from rp_jax.cpu.hadamard import fwht_into
from rp_jax.cpu.runtime import aligned_empty

_FACTOR_BITS = 6
_KERNEL_FROM = 1 << 11  # numbers from which calling the host kernel beats XLA's CPU code


def fwht(
    x: Any, axis: int = -1, norm: Literal["backward", "ortho", "forward"] | None = None
) -> Any:
    """Multiplies by Hadamard's matrix, in Sylvester's order, in O(n log n).

    Works under `jit`, `vmap` and `grad`. A NumPy array is transformed on the host and gives a NumPy
    array. Floats keep their dtype and are summed in at least float32; integers give float32.

    Args:
        x: Any shape. `axis` is padded with zeros to a power of two n.
        axis: The axis to transform.
        norm: As in `jnp.fft`: unscaled by default, 1/√n for "ortho", which makes the transform its
            own inverse, and 1/n for "forward".
    """
    if norm not in (None, "backward", "ortho", "forward"):
        raise InputError(f'norm must be None, "backward", "ortho" or "forward", got {norm!r}')
    on_host = isinstance(x, np.ndarray)
    x = x if on_host else jnp.asarray(x)
    if not -x.ndim <= axis < x.ndim or not x.shape[axis]:
        raise InputError(f"cannot transform axis {axis} of an array of shape {x.shape}")
    if x.dtype.kind == "c":
        return fwht(x.real, axis, norm) + 1j * fwht(x.imag, axis, norm)
    n = 1 << (x.shape[axis] - 1).bit_length()
    scale = 1 / math.sqrt(n) if norm == "ortho" else 1 / n if norm == "forward" else 1.0
    return _on_host(x, axis, n, scale) if on_host else _on_device(x, axis, n, scale)


def _on_host(x: np.ndarray, axis: int, n: int, scale: float) -> np.ndarray:
    if axis != -1:
        return _on_host(x.swapaxes(axis, -1), -1, n, scale).swapaxes(axis, -1)
    rows = np.ascontiguousarray(x, working_dtype(x.dtype))
    if rows.shape[-1] < n:
        rows = np.pad(rows, [(0, 0)] * (x.ndim - 1) + [(0, n - rows.shape[-1])])
    out = aligned_empty(rows.shape, rows.dtype)
    fwht_into(rows, out, scale)
    return out if rows is x else out.astype(result_dtype(x.dtype), copy=False)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _on_device(x: Array, axis: int, n: int, scale: float) -> Array:
    rows = x.swapaxes(axis, -1).astype(working_dtype(x.dtype))
    rows = jnp.pad(rows, [(0, 0)] * (x.ndim - 1) + [(0, n - rows.shape[-1])])
    return _fwht_p.bind(rows, scale=scale).swapaxes(axis, -1).astype(result_dtype(x.dtype))


def hadamard_matrix(n: int) -> np.ndarray:
    """Sylvester's matrix of order `n`."""
    return 1.0 - 2 * (np.bitwise_count(np.arange(n)[:, None] & np.arange(n)) & 1)


def by_products(x: Array, *, scale: float, precision: Any = lax.Precision.HIGHEST) -> Array:
    """The transform as a few matrix products, since H of order ab is H_a ⊗ H_b."""
    bits = x.shape[-1].bit_length() - 1
    count = -(-bits // _FACTOR_BITS)
    y, inner = x, 1
    for i in range(count):
        order = 1 << (bits * (i + 1) // count - bits * i // count)
        h = jnp.asarray(hadamard_matrix(order), x.dtype)
        y = y.reshape(x.size // (order * inner), order, inner)
        y = jnp.einsum("ij,bjc->bic", h, y, precision=precision)
        inner *= order
    return y.reshape(x.shape) * scale


def _on_cpu(x: Array, *, scale: float) -> Array:
    if x.size < _KERNEL_FROM:
        return by_products(x, scale=scale)

    def run(_: Any, out: Any, x: Any) -> None:  # Must not call JAX: that can deadlock.
        fwht_into(np.asarray(x), np.asarray(out), scale)

    return buffer_callback(run, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


def _on_cuda(x: Array, *, scale: float) -> Array:
    """Tensor cores have no float32. From Ampere on, six bfloat16 products match one."""
    is_recent = float(getattr(jax.devices()[0], "compute_capability", 8)) >= 8
    if is_recent and x.dtype == jnp.float32:
        return by_products(x, scale=scale, precision=lax.DotAlgorithmPreset.BF16_BF16_F32_X6)
    return by_products(x, scale=scale)


def _batch(args: Any, axes: Any, *, scale: float) -> tuple[Array, int]:
    return _fwht_p.bind(jnp.moveaxis(args[0], axes[0], 0), scale=scale), 0


# A primitive, so that each platform has its own code and all share the rules. H is symmetric.
_fwht_p = Primitive("fwht")
_fwht_p.def_impl(lambda x, *, scale: by_products(x, scale=scale))
_fwht_p.def_abstract_eval(lambda x, *, scale: x)
ad.deflinear2(_fwht_p, lambda cotangent, _, *, scale: [_fwht_p.bind(cotangent, scale=scale)])
batching.primitive_batchers[_fwht_p] = _batch
mlir.register_lowering(_fwht_p, mlir.lower_fun(by_products, multiple_results=False))
mlir.register_lowering(_fwht_p, mlir.lower_fun(_on_cpu, multiple_results=False), platform="cpu")
mlir.register_lowering(_fwht_p, mlir.lower_fun(_on_cuda, multiple_results=False), platform="cuda")

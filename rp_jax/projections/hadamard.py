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

from rp_jax.core.dtypes import result_dtype, to_jax, to_numpy, working_dtype
from rp_jax.core.errors import InputError
from rp_jax.core.forks import check_not_forked
from rp_jax.projections.loops import on_any_mesh, split_of

_ACCELERATOR_FACTOR_BITS = 6  # The transform is a product of Hadamard matrices up to this order.
_CPU_FACTOR_BITS = 4
_FEWEST_FOR_NUMBA = 1 << 11  # numbers from which calling back into Numba beats XLA's CPU code


def fwht(
    x: Any, axis: int = -1, norm: Literal["backward", "ortho", "forward"] | None = None
) -> Any:
    """Multiplies by Hadamard's matrix, in Sylvester's order, in O(n log n).

    Works under `jit`, `vmap` and `grad`. A NumPy array gives a NumPy array, without going through
    JAX. Floats keep their dtype and are summed in at least float32; integers give float32.

    Args:
        x: Any shape. `axis` is padded with zeros to a power of two n.
        axis: The axis to transform.
        norm: As in `jnp.fft`: unscaled by default, 1/√n for "ortho", which makes the transform its
            own inverse, and 1/n for "forward".
    """
    if norm not in (None, "backward", "ortho", "forward"):
        raise InputError(f'norm must be None, "backward", "ortho" or "forward", got {norm!r}')
    is_numpy = isinstance(x, np.ndarray)
    if not is_numpy:
        check_not_forked()
    x = to_numpy(x) if is_numpy else to_jax(x)
    if not -x.ndim <= axis < x.ndim or not x.shape[axis]:
        raise InputError(f"cannot transform axis {axis} of an array of shape {x.shape}")
    if x.dtype.kind == "c":
        return fwht(x.real, axis, norm) + 1j * fwht(x.imag, axis, norm)
    n = 1 << (x.shape[axis] - 1).bit_length()
    scale = 1 / math.sqrt(n) if norm == "ortho" else 1 / n if norm == "forward" else 1.0
    return _in_numpy(x, axis, n, scale) if is_numpy else _in_jax(x, axis, n, scale)


def fwht_by_xla(x: Array) -> Array:
    """The unscaled transform of a last axis of length 2ᵐ. Unlike `fwht`, it never loads Numba."""
    return _fwht_p.bind(x, scale=1.0, use_numba=False)


def _in_numpy(x: np.ndarray, axis: int, n: int, scale: float) -> np.ndarray:
    if axis != -1:
        return _in_numpy(x.swapaxes(axis, -1), -1, n, scale).swapaxes(axis, -1)
    rows = np.ascontiguousarray(x, working_dtype(x.dtype))
    if rows.shape[-1] < n:
        rows = np.pad(rows, [(0, 0)] * (x.ndim - 1) + [(0, n - rows.shape[-1])])
    out = _numba_code().transformed(rows, scale)
    return out if rows is x else out.astype(result_dtype(x.dtype), copy=False)


@functools.cache
def _numba_code() -> Any:
    from rp_jax.cpu import hadamard

    return hadamard


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _in_jax(x: Array, axis: int, n: int, scale: float) -> Array:
    def transform(x: Array) -> Array:
        rows = x.swapaxes(axis, -1).astype(working_dtype(x.dtype))
        rows = jnp.pad(rows, [(0, 0)] * (x.ndim - 1) + [(0, n - rows.shape[-1])])
        y = _fwht_p.bind(rows, scale=scale, use_numba=True)
        return y.swapaxes(axis, -1).astype(result_dtype(x.dtype))

    return on_any_mesh(transform, x, split=split_of(x))


def hadamard_matrix(n: int) -> np.ndarray:
    """Sylvester's matrix of order `n`."""
    return 1.0 - 2 * (np.bitwise_count(np.arange(n)[:, None] & np.arange(n)) & 1)


def _factors(n: int, most_bits: int) -> list[int]:
    """As few powers of two as multiply to `n`, of nearly one size."""
    bits = n.bit_length() - 1
    count = -(-bits // most_bits)
    return [1 << (bits * (i + 1) // count - bits * i // count) for i in range(count)]


def by_products(x: Array, *, scale: float, precision: Any = lax.Precision.HIGHEST) -> Array:
    """The transform as a few matrix products, since H of order ab is H_a ⊗ H_b."""
    y, inner = x, 1
    for order in _factors(x.shape[-1], _ACCELERATOR_FACTOR_BITS):
        h = jnp.asarray(hadamard_matrix(order), x.dtype)
        y = y.reshape(x.size // (order * inner), order, inner)
        y = jnp.einsum("ij,bjc->bic", h, y, precision=precision)
        inner *= order
    return y.reshape(x.shape) * scale


def _by_batched_products(x: Array, *, scale: float) -> Array:
    """As `by_products`, with no transposition between the products, which is slow on a CPU."""
    inner = min(x.shape[-1], 2 << _CPU_FACTOR_BITS)
    y = x.reshape(x.size // inner, inner) @ jnp.asarray(scale * hadamard_matrix(inner), x.dtype)
    for order in _factors(x.shape[-1] // inner, _CPU_FACTOR_BITS):
        h, batch = jnp.asarray(hadamard_matrix(order), x.dtype), x.size // (order * inner)
        y = jnp.broadcast_to(h, (batch, order, order)) @ y.reshape(batch, order, inner)
        inner *= order
    return y.reshape(x.shape)


def _by_callback(x: Array, *, scale: float) -> Array:
    fwht_into = _numba_code().fwht_into

    def run(_: Any, out: Any, x: Any) -> None:  # Must not call JAX: that can deadlock.
        fwht_into(np.asarray(x), np.asarray(out), scale)

    return buffer_callback(run, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


def _lower_for_cpu(context: Any, x: Any, *, scale: float, use_numba: bool) -> Any:
    # A callback can be neither serialized nor split between devices.
    module = context.module_context
    is_exported = module.lowering_parameters.for_export
    is_on_one_device = getattr(module.axis_context, "num_devices", 0) == 1
    use_numba = use_numba and is_on_one_device and not is_exported
    is_large = use_numba and context.avals_in[0].size >= _FEWEST_FOR_NUMBA
    transform = _by_callback if is_large else _by_batched_products
    return mlir.lower_fun(transform, multiple_results=False)(context, x, scale=scale)


def _on_cuda(x: Array, *, scale: float, use_numba: bool) -> Array:
    """Tensor cores have no float32. From Ampere on, six bfloat16 products match one."""
    is_recent = float(getattr(jax.devices()[0], "compute_capability", 8)) >= 8
    if is_recent and x.dtype == jnp.float32:
        return by_products(x, scale=scale, precision=lax.DotAlgorithmPreset.BF16_BF16_F32_X6)
    return by_products(x, scale=scale)


def _anywhere(x: Array, *, scale: float, use_numba: bool) -> Array:
    return by_products(x, scale=scale)


def _batch(_: Any, args: Any, axes: Any, **options: Any) -> tuple[Array, int | None]:
    (x,), (axis,) = args, axes
    if axis is None:
        return _fwht_p.bind(x, **options), None
    return _fwht_p.bind(jnp.moveaxis(x, axis, 0), **options), 0


# A primitive, so that each platform has its own code and all share the rules. H is symmetric.
_fwht_p = Primitive("fwht")
_fwht_p.def_impl(_anywhere)
_fwht_p.def_abstract_eval(lambda x, **options: x)
ad.deflinear2(_fwht_p, lambda cotangent, _, **options: [_fwht_p.bind(cotangent, **options)])
batching.fancy_primitive_batchers[_fwht_p] = _batch
mlir.register_lowering(_fwht_p, mlir.lower_fun(_anywhere, multiple_results=False))
mlir.register_lowering(_fwht_p, _lower_for_cpu, platform="cpu")
mlir.register_lowering(_fwht_p, mlir.lower_fun(_on_cuda, multiple_results=False), platform="cuda")

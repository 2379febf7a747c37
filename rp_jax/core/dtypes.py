"""The one dtype policy, for NumPy and JAX alike, and the checks on dense input that go with it.

Floats keep their dtype, and are added up in at least float32. Integers and booleans give float32.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rp_jax.core.errors import InputError


@functools.cache
def result_dtype(dtype: Any) -> np.dtype:
    """The dtype that input of `dtype` gives. Refuses all but real numbers."""
    dtype = np.dtype(dtype)
    if dtype.kind in "biu" or (dtype.kind == "V" and jnp.issubdtype(dtype, jnp.integer)):
        return np.dtype(np.float32)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise InputError(f"expected real numbers, got {dtype}")
    return dtype if dtype.isnative else dtype.newbyteorder("=")


@functools.cache
def working_dtype(dtype: Any) -> np.dtype:
    """The dtype in which input of `dtype` is added up. A bfloat16 sum would stall at 256."""
    return np.dtype(np.float64 if result_dtype(dtype).itemsize >= 8 else np.float32)


def check_unmasked(x: Any) -> None:
    """Refuses masked entries. Converting the array would expose the numbers behind the mask."""
    if isinstance(x, list | tuple):
        if any(isinstance(row, np.ma.MaskedArray) for row in x):
            check_unmasked(np.ma.asarray(x))
    elif isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x):
        place = np.unravel_index(np.argmax(x.mask), x.shape)
        raise InputError(
            f"the entry at {[int(i) for i in place]} is masked; "
            "give masked entries a value first, as with X.filled(0)"
        )


def to_numpy(x: Any) -> np.ndarray:
    """`np.asarray`, unless that would drop a mask."""
    check_unmasked(x)
    return np.asarray(x)


def to_jax(x: Any) -> Array:
    """`jnp.asarray`, but 64-bit integers become float32 where it would cut them to 32 bits."""
    if isinstance(x, jax.Array):
        return x
    if isinstance(x, list | tuple) and any(isinstance(a, jax.Array) for a in jax.tree.leaves(x)):
        return jnp.asarray(x)  # NumPy cannot convert tracers.
    if hasattr(x, "__jax_array__"):
        return jnp.asarray(x)
    x = to_numpy(x)
    if x.dtype.kind != "c":
        is_kept = x.dtype.kind in "biu" and x.itemsize < 4  # Converting these only costs memory.
        x = x if is_kept and x.dtype.isnative else x.astype(result_dtype(x.dtype), copy=False)
    return jnp.asarray(x)

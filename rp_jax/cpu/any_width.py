"""Operations for a kernel that works on `Lanes` or on single numbers, as its arrays' shapes say.

An `[n, LANES]` array gives lanes, and an `[n]` array gives numbers. Numba compiles the kernel once
for each. These functions can only be called from kernels.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from numba.extending import overload

from rp_jax.cpu.lanes import LANES, Lanes, count, load, store

_OPTIONS: Any = {"forceinline": True, "error_model": "numpy", "_nrt": False}


def load_row(array: np.ndarray, row: int) -> Any:
    """`array[row]`."""
    raise NotImplementedError


def store_row(array: np.ndarray, row: int, x: Any) -> None:
    """Sets `array[row]`."""
    raise NotImplementedError


def zero_unless(condition: Any, x: Any) -> Any:
    """`x` where `condition` holds, and else zero."""
    raise NotImplementedError


def count_true(condition: Any) -> int:
    raise NotImplementedError


# Without `strict=False`, Numba would want the annotations repeated on each implementation.


@overload(load_row, jit_options=_OPTIONS, strict=False)
def _load_row(array: Any, row: Any) -> Any:
    if array.ndim == 1:
        return lambda array, row: array[np.uintp(row)]
    return lambda array, row: load(array, row * LANES)


@overload(store_row, jit_options=_OPTIONS, strict=False)
def _store_row(array: Any, row: Any, x: Any) -> Any:
    def store_number(array: Any, row: Any, x: Any) -> None:
        array[np.uintp(row)] = x

    return store_number if array.ndim == 1 else lambda array, row, x: store(array, row * LANES, x)


@overload(zero_unless, jit_options=_OPTIONS, strict=False)
def _zero_unless(condition: Any, x: Any) -> Any:
    if isinstance(x, Lanes):
        return lambda condition, x: jnp.where(condition, x, 0.0)
    return lambda condition, x: x if condition else np.float32(0)


@overload(count_true, jit_options=_OPTIONS, strict=False)
def _count_true(condition: Any) -> Any:
    if isinstance(condition, Lanes):
        return lambda condition: count(condition)
    return lambda condition: int(condition)

"""A convolution whose gradient stays fast on a CPU, also inside `lax.cond` and `lax.scan`.

There XLA runs its own gradient convolutions 20 to 60 times slower than outside. Forward
convolutions in NHWC are spared, so both gradients are written as those.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Strides = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]


def _forward(x: Array, kernel: Array, strides: Strides, padding: Padding) -> Array:
    layout = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=layout)


def _forward_and_inputs(x: Array, kernel: Array, strides: Strides, padding: Padding) -> Any:
    return _forward(x, kernel, strides, padding), (x, kernel)


def _backward(
    strides: Strides, padding: Padding, inputs: tuple[Array, Array], dy: Array
) -> tuple[Array, Array]:
    x, kernel = inputs
    window = np.array(kernel.shape[:2])
    if strides != (1, 1):  # A strided convolution is a whole one with some outputs left out.
        height, width = x.shape[1:3] + np.sum(padding, axis=1) - window + 1
        zeros = jnp.zeros((len(dy), height, width, dy.shape[3]), dy.dtype)
        dy = zeros.at[:, :: strides[0], :: strides[1]].set(dy)
    # Without the barriers, XLA folds these transposes back into the slow forms.
    flipped = lax.optimization_barrier(kernel[::-1, ::-1].swapaxes(2, 3))
    complement = (window[:, None] - 1 - np.array(padding)).tolist()
    dx = _forward(dy, flipped, (1, 1), complement)
    by_channel, as_kernel = lax.optimization_barrier((x.swapaxes(0, 3), dy.transpose(1, 2, 0, 3)))
    dkernel = lax.optimization_barrier(_forward(by_channel, as_kernel, (1, 1), padding))
    return dx, dkernel.transpose(1, 2, 0, 3)


_with_forward_gradients = jax.custom_vjp(_forward, nondiff_argnums=(2, 3))
_with_forward_gradients.defvjp(_forward_and_inputs, _backward)


def convolve(
    x: Array,
    kernel: Array,
    strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    **options: Any,
) -> Array:
    """A `conv_general_dilated` for a 2-D `nnx.Conv` that has no dilation and no groups."""
    dilations = *(options.get("lhs_dilation") or ()), *(options.get("rhs_dilation") or ())
    if any(size != 1 for size in (*dilations, options.get("feature_group_count", 1))):
        raise NotImplementedError("convolve takes neither dilation nor groups")
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(x.shape[1:3], kernel.shape[:2], strides, padding)
    function: Any = _with_forward_gradients if jax.default_backend() == "cpu" else _forward
    return function(x, kernel, tuple(strides), tuple((low, high) for low, high in padding))

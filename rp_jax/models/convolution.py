"""A 3×3 convolution whose gradient stays fast on a CPU inside `lax.cond` and `lax.scan`.

There XLA runs its own gradient convolutions 20 to 60 times slower than outside. Forward
convolutions in NHWC are spared, so both gradients are written as those.
"""

from typing import Any

import jax
from jax import Array, lax


def _plain(x: Array, kernel: Array, stride: int) -> Array:
    layout, padding = ("NHWC", "HWIO", "NHWC"), ((1, 1), (1, 1))
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layout)


_on_cpu = jax.custom_vjp(_plain, nondiff_argnums=(2,))


def _backward(stride: int, saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, kernel = saved
    if stride > 1:  # A strided convolution is a whole one with some outputs left out.
        dy = (
            jax.numpy.zeros((*x.shape[:3], dy.shape[3]), dy.dtype).at[:, ::stride, ::stride].set(dy)
        )
    # Without the barrier, XLA folds these transposes back into the slow forms.
    mirrored, by_channel, as_kernel = lax.optimization_barrier(
        (kernel[::-1, ::-1].swapaxes(2, 3), x.swapaxes(0, 3), dy.transpose(1, 2, 0, 3))
    )
    d_kernel = lax.optimization_barrier(_plain(by_channel, as_kernel, 1))
    return _plain(dy, mirrored, 1), d_kernel.transpose(1, 2, 0, 3)


_on_cpu.defvjp(lambda x, kernel, stride: (_plain(x, kernel, stride), (x, kernel)), _backward)


def convolve(x: Array, kernel: Array, strides: tuple[int, int], *_: Any, **__: Any) -> Array:
    """`nnx.Conv`'s `conv_general_dilated`, for a 3×3 kernel with a padding of one."""
    function: Any = _on_cpu if jax.default_backend() == "cpu" else _plain
    return function(x, kernel, strides[0])

"""A 3×3 convolution that stays fast on a CPU, also inside `lax.cond` and `lax.scan`.

There XLA runs its own gradient convolutions 20 to 60 times slower than outside. Forward
convolutions in NHWC are spared, so both gradients are written as those. Where they apply, the host
kernels take over all three.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.buffer_callback import buffer_callback

from rp_jax.cpu.convolution import convolve_into, gradient_into
from rp_jax.cpu.lanes import LANES


def _plain(x: Array, kernel: Array, stride: int) -> Array:
    layout, padding = ("NHWC", "HWIO", "NHWC"), ((1, 1), (1, 1))
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layout)


def _suits_the_host(kernel: Array) -> bool:
    """XLA cannot divide a callback among devices."""
    is_whole = not kernel.shape[2] % LANES and not kernel.shape[3] % LANES
    return is_whole and kernel.dtype == jnp.float32 and jax.device_count() == 1


def _on_host(into: Callable[..., None], shape: Any, a: Array, b: Array, stride: int) -> Array:
    def run(_: Any, *buffers: Any) -> None:  # Must not call JAX: that can deadlock.
        into(*map(np.asarray, buffers), stride)

    return buffer_callback(run, jax.ShapeDtypeStruct(shape, a.dtype), vmap_method="sequential")(
        a, b
    )


def _forward(x: Array, kernel: Array, stride: int) -> Array:
    if not _suits_the_host(kernel):
        return _plain(x, kernel, stride)
    shape = len(x), -(-x.shape[1] // stride), -(-x.shape[2] // stride), kernel.shape[3]
    return _on_host(convolve_into, shape, x, kernel, stride)


def _backward(stride: int, saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, kernel = saved
    whole = dy  # A strided convolution is a whole one with some outputs left out.
    if stride > 1:
        whole = jnp.zeros((*x.shape[:3], dy.shape[3]), dy.dtype).at[:, ::stride, ::stride].set(dy)
    # Without the barriers, XLA folds these transposes back into the slow forms.
    dx = _forward(whole, lax.optimization_barrier(kernel[::-1, ::-1].swapaxes(2, 3)), 1)
    if _suits_the_host(kernel):
        return dx, _on_host(gradient_into, kernel.shape, x, dy, stride)
    by_channel, as_kernel = lax.optimization_barrier(
        (x.swapaxes(0, 3), whole.transpose(1, 2, 0, 3))
    )
    return dx, lax.optimization_barrier(_plain(by_channel, as_kernel, 1)).transpose(1, 2, 0, 3)


_on_cpu = jax.custom_vjp(_forward, nondiff_argnums=(2,))
_on_cpu.defvjp(lambda x, kernel, stride: (_forward(x, kernel, stride), (x, kernel)), _backward)


def convolve(x: Array, kernel: Array, strides: tuple[int, int], *_: Any, **__: Any) -> Array:
    """`nnx.Conv`'s `conv_general_dilated`, for a 3×3 kernel with a padding of one."""
    function: Any = _on_cpu if jax.default_backend() == "cpu" else _plain
    return function(x, kernel, strides[0])

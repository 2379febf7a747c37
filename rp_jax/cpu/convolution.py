"""A 3×3 convolution of float32 NHWC images, and its kernel's gradient, with channels in SIMD lanes.

Both channel counts must be multiples of `LANES`. The padding is one pixel.
"""

from typing import Any

import numpy as np

from rp_jax.cpu.lanes import LANES, fma, inline, load, splat, store
from rp_jax.cpu.runtime import cpu_kernel, parallel_map, scratch, share

_RUN = 8  # sums kept in registers, enough to hide a multiply-add's latency


@inline
def _add_four(sums: Any, x: np.ndarray, at: int, gap: int, w: Any) -> Any:
    return (
        fma(splat(x[np.uintp(at)]), w, sums[0]),
        fma(splat(x[np.uintp(at + gap)]), w, sums[1]),
        fma(splat(x[np.uintp(at + 2 * gap)]), w, sums[2]),
        fma(splat(x[np.uintp(at + 3 * gap)]), w, sums[3]),
    )


@inline
def _add_run(sums: Any, x: np.ndarray, at: int, gap: int, w: Any) -> Any:
    """Adds `w` times `x[at + j·gap]` to sum j."""
    return _add_four(sums[:4], x, at, gap, w) + _add_four(sums[4:], x, at + 4 * gap, gap, w)


@inline
def _frame(image: np.ndarray, framed: np.ndarray, line: int) -> None:
    """Copies an image inside a border of zeros. `line` numbers make one row of the frame."""
    height, width, channels = image.shape
    for row in range(height):
        for j in range(0, width * channels, LANES):
            store(framed, (row + 1) * line + channels + j, load(image, row * width * channels + j))


@cpu_kernel
def _convolve(x: np.ndarray, weights: np.ndarray, stride: int, out: np.ndarray) -> None:
    inputs, (_, height, width, outputs) = x.shape[3], out.shape
    line, zero = (x.shape[2] + 2) * inputs, splat(np.float32(0))
    framed = scratch((x.shape[1] + 2) * line + _RUN * stride * inputs, np.float32)
    framed[:] = 0
    for image in range(len(x)):
        _frame(x[image], framed, line)
        for lane in range(0, outputs, LANES):
            for row in range(height):
                for column in range(0, width, _RUN):
                    sums = zero, zero, zero, zero, zero, zero, zero, zero
                    for i in range(3):
                        at = (row * stride + i) * line + column * stride * inputs
                        for j in range(3 * inputs):
                            w = load(weights, (3 * inputs * i + j) * outputs + lane)
                            sums = _add_run(sums, framed, at + j, stride * inputs, w)
                    to = ((image * height + row) * width + column) * outputs + lane
                    for j in range(_RUN):
                        if column + j < width:
                            store(out, to + j * outputs, sums[j])


@cpu_kernel
def _correlate(x: np.ndarray, dy: np.ndarray, stride: int) -> np.ndarray:
    inputs, (_, height, width, outputs) = x.shape[3], dy.shape
    line, zero = (x.shape[2] + 2) * inputs, splat(np.float32(0))
    framed = scratch((x.shape[1] + 2) * line, np.float32)
    framed[:] = 0
    out = np.zeros((3, 3, inputs, outputs), np.float32)
    for image in range(len(x)):
        _frame(x[image], framed, line)
        for lane in range(0, outputs, LANES):
            for i in range(3):
                for j in range(0, 3 * inputs, _RUN):
                    sums = zero, zero, zero, zero, zero, zero, zero, zero
                    for row in range(height):
                        at, source = (row * stride + i) * line + j, (image * height + row) * width
                        for column in range(width):
                            w = load(dy, (source + column) * outputs + lane)
                            sums = _add_run(sums, framed, at + column * stride * inputs, 1, w)
                    for m in range(_RUN):
                        to = (3 * inputs * i + j + m) * outputs + lane
                        store(out, to, load(out, to) + sums[m])
    return out


def convolve_into(out: np.ndarray, x: np.ndarray, weights: np.ndarray, stride: int) -> None:
    """Sets `out` to the convolution of `x` with `[3, 3, inputs, outputs]` weights."""
    parallel_map(lambda images: _convolve(x[images], weights, stride, out[images]), share(len(x)))


def gradient_into(out: np.ndarray, x: np.ndarray, dy: np.ndarray, stride: int) -> None:
    """Sets `out` to the weights' gradient. Fixed parts make the sum the same on any cores."""
    parts = [slice(start, start + 16) for start in range(0, len(x), 16)]
    out[:] = sum(parallel_map(lambda images: _correlate(x[images], dy[images], stride), parts))

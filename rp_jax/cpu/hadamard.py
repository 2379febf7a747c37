"""The Walsh-Hadamard transform of NumPy arrays, in as few trips through memory as possible."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from rp_jax.cpu.lanes import LANES, exchange, inline, iota, load, store
from rp_jax.cpu.runtime import aligned_empty, cpu_kernel, parallel_map, share

_GROUP = 8 * LANES  # what one radix-8 step holds in registers
_L1_BYTES = 1 << 15
_L2_BYTES = 1 << 20


@inline
def _radix4(a: Any, b: Any, c: Any, d: Any) -> Any:
    a, b, c, d = a + b, a - b, c + d, c - d
    return a + c, b + d, a - c, b - d


@inline
def _store_radix8(x: np.ndarray, i: int, h: int, low: Any, high: Any) -> None:
    low, high = _radix4(*low), _radix4(*high)
    for j in range(4):
        store(x, i + j * h, low[j] + high[j])
        store(x, i + (j + 4) * h, low[j] - high[j])


@inline
def _load4(x: np.ndarray, i: int, h: int) -> Any:
    return load(x, i), load(x, i + h), load(x, i + 2 * h), load(x, i + 3 * h)


@inline
def _across(x: Any, partner: Any, distance: int, n: int) -> Any:
    """The butterfly between lanes `distance` apart, if a transform of length `n` has one."""
    return jnp.where((iota() & distance) == 0, x + partner, partner - x) if distance < n else x


@inline
def _load_transformed(source: np.ndarray, i: int, n: int, scale: float) -> Any:
    x = load(source, i) * scale
    x = _across(x, exchange(x, 1), 1, n)
    x = _across(x, exchange(x, 2), 2, n)
    x = _across(x, exchange(x, 4), 4, n)
    return _across(x, exchange(x, 8), 8, n)


@inline
def _load4_transformed(source: np.ndarray, i: int, scale: float) -> Any:
    return (
        _load_transformed(source, i, LANES, scale),
        _load_transformed(source, i + LANES, LANES, scale),
        _load_transformed(source, i + 2 * LANES, LANES, scale),
        _load_transformed(source, i + 3 * LANES, LANES, scale),
    )


@inline
def butterflies(x: np.ndarray, start: int, stop: int, h: int, n: int, width: int) -> None:
    """The stages at distances `h`, 2`h`, ... below `n`, in place on `x[start:stop]`.

    Seen as rows of `h` numbers, only the first `width` columns take part. Columns are
    independent, so they can be shared out among threads or taken a cacheful at a time.
    """
    pitch = h
    run = width if width < pitch else n  # whole rows lie end to end, so they make one run
    while h < n:
        radix = min(8, n // h)
        for group in range(start, stop, radix * h):
            for row in range(group, group + h, pitch if width < pitch else h):
                for i in range(row, row + min(run, h), LANES):
                    if radix == 8:
                        _store_radix8(x, i, h, _load4(x, i, h), _load4(x, i + 4 * h, h))
                    elif radix == 4:
                        y = _radix4(*_load4(x, i, h))
                        for j in range(4):
                            store(x, i + j * h, y[j])
                    else:
                        a, b = load(x, i), load(x, i + h)
                        store(x, i, a + b)
                        store(x, i + h, a - b)
        h *= radix


@cpu_kernel
def transform(source: np.ndarray, out: np.ndarray, n: int, scale: float) -> None:
    """Transforms each run of `n` in the flat `source`, a multiple of `LANES` long, into `out`."""
    block = _L1_BYTES // out.itemsize
    for start in range(0, len(out), block):
        stop = min(start + block, len(out))
        if n >= _GROUP:
            for i in range(start, stop, _GROUP):
                low = _load4_transformed(source, i, scale)
                high = _load4_transformed(source, i + 4 * LANES, scale)
                _store_radix8(out, i, LANES, low, high)
        else:
            for i in range(start, stop, LANES):
                store(out, i, _load_transformed(source, i, n, scale))
        # Depth first: each larger block is finished as soon as its parts are, while it is cached.
        h, size = _GROUP if n >= _GROUP else LANES, block
        while h < n and (size == block or stop % min(size, n) == 0):
            first = start if size == block else stop - min(size, n)
            butterflies(out, first, stop, h, min(size, n), h)
            h, size = size, 8 * size


@cpu_kernel
def _join(x: np.ndarray, h: int, n: int, first: int, last: int) -> None:
    """Finishes transforms of length `n` from parts of length `h`, for columns `first` to `last`."""
    width = max(LANES, min(h, _L2_BYTES // 4 // x.itemsize // (n // h)))
    for row in range(0, len(x), n):
        for column in range(first, last, width):
            butterflies(x, row + column, row + n, h, n, min(width, last - column))


def transformed(x: np.ndarray, scale: float) -> np.ndarray:
    """`fwht_into` a new array."""
    out = aligned_empty(x.shape, x.dtype)
    fwht_into(x, out, scale)
    return out


def fwht_into(x: np.ndarray, out: np.ndarray, scale: float) -> None:
    """Sets `out` to `scale` times the transform of `x` along the last axis, of length 2ᵐ.

    Both are contiguous, and both float32 or both float64.
    """
    n, source, target = x.shape[-1], x.ravel(), out.ravel()
    if source.size % LANES:
        source = np.pad(source, (0, -source.size % LANES))
        transform(source, source, n, scale)
        target[:] = source[: x.size]
        return
    if x.nbytes <= _L2_BYTES:
        transform(source, target, n, scale)
        return
    part = min(n, _L2_BYTES // x.itemsize)
    unit = max(part, LANES)

    def transform_parts(units: slice) -> None:
        span = slice(units.start * unit, units.stop * unit)
        transform(source[span], target[span], part, scale)

    parallel_map(transform_parts, share(source.size // unit))
    if part < n:
        columns = share(part // LANES)
        parallel_map(lambda c: _join(target, part, n, c.start * LANES, c.stop * LANES), columns)

"""The Numba kernels for a `Hadamard` matrix, on the same terms as those in `kernels`."""

from typing import Any, NamedTuple

import numpy as np

from rp_jax.core import hashing
from rp_jax.core.sparse import Csr
from rp_jax.cpu.hadamard import butterflies, transform
from rp_jax.cpu.lanes import (
    LANES,
    add_at,
    count,
    fma,
    inline,
    iota,
    load,
    load_where,
    splat,
    store,
    take,
)
from rp_jax.cpu.runtime import cpu_kernel, scratch
from rp_jax.projections import forms
from rp_jax.projections.kernels import multiply_in_strips

KERNEL_COLUMNS = 2 * LANES
"""Columns of R that the sparse kernel makes at once."""

_CHUNK = 256  # consecutive ids whose rows of an SRHT come from one short Hadamard transform
_CROWDED = 64  # ids of a chunk from which its transform costs less than summing their entries

inline(forms.hadamard_term)


@inline
def _strip_of(P: np.ndarray, slot: int, column: int) -> Any:
    return load_where(P, slot * P.shape[1] + column, iota() + column < P.shape[1])


class _Strip(NamedTuple):
    """`KERNEL_COLUMNS` columns of P, copied together, and the rows of HP last made from them.

    `state` holds the first column, how many slots are in use there, and the first id of `chunk`.
    """

    positions: np.ndarray
    values: np.ndarray
    chunk: np.ndarray
    state: np.ndarray


@inline
def _load_strip(strip: _Strip, positions: Any, values: Any, column: int) -> None:
    strip.state[0], strip.state[1], strip.state[2] = column, 0, -1
    for slot in range(len(values)):
        for lane in range(0, KERNEL_COLUMNS, LANES):
            at, value = slot * KERNEL_COLUMNS + lane, _strip_of(values, slot, column + lane)
            store(strip.positions, at, _strip_of(positions, slot, column + lane))
            store(strip.values, at, value)
            if count(value == 0.0) < LANES:
                strip.state[1] = slot + 1


@inline
def _transform_chunk(strip: _Strip, first_id: int) -> None:
    """Rows `first_id` onwards of HP. High bits only set signs, so P folds to `_CHUNK` rows."""
    width, chunk = KERNEL_COLUMNS, strip.chunk
    chunk[:], strip.state[2] = 0, first_id
    for at in range(0, strip.state[1] * width, LANES):
        position = load(strip.positions, at)
        value = forms.hadamard_term(load(strip.values, at), position, first_id)
        add_at(chunk, (position & (_CHUNK - 1)) * width + iota() + at % width, value)
    butterflies(chunk, 0, len(chunk), width, len(chunk), width)


@inline
def _sum_four_rows(strip: _Strip, lane: int, ids: tuple[int, int, int, int]) -> Any:
    """Four rows of HP from their definition. Four sums at once keep the adders busy."""
    a = b = c = d = splat(np.float32(0))
    for at in range(lane, strip.state[1] * KERNEL_COLUMNS, KERNEL_COLUMNS):
        value, position = load(strip.values, at), load(strip.positions, at)
        a = a + forms.hadamard_term(value, position, ids[0])
        b = b + forms.hadamard_term(value, position, ids[1])
        c = c + forms.hadamard_term(value, position, ids[2])
        d = d + forms.hadamard_term(value, position, ids[3])
    return a, b, c, d


@inline
def _fill_hadamard(
    source: Any, ids: Any, keys: Any, start: int, stop: int, column: int, tile: Any
) -> None:
    positions, values, strip = source
    if strip.state[0] != column:
        _load_strip(strip, positions, values, column)
    i, width, last = start, KERNEL_COLUMNS, len(ids) - 1
    while i < stop:
        first_id = ids[i] & -_CHUNK
        is_crowded = i + _CROWDED <= last and ids[i + _CROWDED] - first_id < _CHUNK
        if is_crowded and strip.state[2] != first_id:
            _transform_chunk(strip, first_id)
        made = 1 if strip.state[2] == first_id else min(4, stop - i)
        for lane in range(0, width, LANES):
            if strip.state[2] == first_id:
                row = load(strip.chunk, (ids[i] - first_id) * width + lane)
                rows = row, row, row, row
            else:
                four = ids[i], ids[min(i + 1, last)], ids[min(i + 2, last)], ids[min(i + 3, last)]
                rows = _sum_four_rows(strip, lane, four)
            for j in range(made):
                store(tile, (i + j - start) * width + lane, rows[j])
        i += made
    for i in range(start, stop):
        sign = hashing.bits((splat(keys[0, i]), splat(keys[1, i])), 0)
        for at in range((i - start) * width, (i + 1 - start) * width, LANES):
            store(tile, at, hashing.flip(load(tile, at), sign))


@cpu_kernel
def multiply_hadamard(seed: Any, positions: Any, values: Any, X: Csr, out: np.ndarray) -> None:
    """Sets `out` to XR, for sparse X and a `Hadamard` R."""
    size = len(values) * KERNEL_COLUMNS
    chunk = scratch(_CHUNK * KERNEL_COLUMNS, np.float32)
    strip = _Strip(scratch(size, np.uint32), scratch(size, np.float32), chunk, np.full(3, -1))
    multiply_in_strips(
        _fill_hadamard, (positions, values, strip), KERNEL_COLUMNS, seed, 1.0, X, out
    )


@cpu_kernel
def sample_hadamard(signs: Any, positions: Any, values: Any, X: Any, out: np.ndarray) -> None:
    """Sets `out` to XR for dense X, row by row as in the paper. `signs` is the diagonal of D."""
    padded = LANES
    while padded < len(signs):
        padded *= 2
    mixed, k = scratch(padded, out.dtype), out.shape[1]
    total = np.empty(k + LANES, out.dtype)
    for row in range(len(out)):
        x = X[row]
        for j in range(len(x)):
            mixed[j] = x[j] * signs[j]
        mixed[len(x) :] = 0
        transform(mixed, mixed, len(mixed), 1.0)
        for column in range(0, k, LANES):
            sums = splat(out.dtype.type(0))
            for slot in range(len(values)):
                value = _strip_of(values, slot, column)
                if count(value == 0.0) == LANES:
                    break
                picked = take(mixed, _strip_of(positions, slot, column))
                sums = fma(value.astype(out.dtype), picked, sums)
            store(total, column, sums)
        for j in range(k):
            out[row, j] = total[j]

"""The Numba kernels for a `Hadamard` matrix, on the same terms as those in `kernels`."""

from typing import Any, NamedTuple

import numpy as np
from jax.lax import bitcast_convert_type as bitcast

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
_TOP_BIT = np.uint32(1 << 31)

inline(forms.hadamard_term)


@inline
def _strip_of(P: np.ndarray, slot: int, column: int) -> Any:
    return load_where(P, slot * P.shape[1] + column, iota() + column < P.shape[1])


class _Strip(NamedTuple):
    """`KERNEL_COLUMNS` columns of P, copied together, and what has been worked out from them.

    Attributes:
        positions: `[slots, KERNEL_COLUMNS]`, flat.
        values: The same.
        signs: The tables of `_tabulate_signs`.
        chunk: The `_CHUNK` rows of HP that were last made by a transform.
        state: The first column, how many slots are in use there, and the first id of `chunk`.
    """

    positions: np.ndarray
    values: np.ndarray
    signs: np.ndarray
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
def _table_at(first_slot: int, place: int, digit: int) -> int:
    """Where `signs` has the words of 32 slots, for one value of one hexadecimal digit of an id."""
    return ((first_slot // 32 * 8 + place) * 16 + digit) * KERNEL_COLUMNS


@inline
def _tabulate_signs(strip: _Strip, digits: int) -> None:
    """Prepares the signs H[id, position] of 32 slots as one word, the first slot in its top bit.

    A sign is the parity of `id & position`, so an id's word is the exclusive or of a word for each
    of its hexadecimal `digits`. Without AVX-512, counting bits for each slot costs far more.
    """
    for first in range(0, strip.state[1], 32):
        for lane in range(0, KERNEL_COLUMNS, LANES):
            for bit in range(4 * digits):
                word = splat(np.uint32(0))
                for slot in range(first, min(first + 32, strip.state[1])):
                    position = load(strip.positions, slot * KERNEL_COLUMNS + lane)
                    word = word | ((position << (31 - bit)) & _TOP_BIT) >> (slot - first)
                table, known = _table_at(first, bit // 4, 0) + lane, KERNEL_COLUMNS << bit % 4
                store(strip.signs, table, splat(np.uint32(0)))
                for at in range(table, table + known, KERNEL_COLUMNS):
                    store(strip.signs, at + known, load(strip.signs, at) ^ word)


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
def _with_top_bit(value: Any, word: Any) -> Any:
    """Negates `value` where the top bit of `word` is set."""
    return bitcast(bitcast(value, np.uint32) ^ (word & _TOP_BIT), np.float32)


@inline
def _sum_row(strip: _Strip, feature: int, digits: int) -> Any:
    """The left and right halves of one row of HP, from its definition."""
    left = right = splat(np.float32(0))
    for first in range(0, strip.state[1], 32):
        left_signs = right_signs = splat(np.uint32(0))
        for place in range(digits):
            at = _table_at(first, place, (feature >> 4 * place) & 15)
            left_signs = left_signs ^ load(strip.signs, at)
            right_signs = right_signs ^ load(strip.signs, at + LANES)
        for slot in range(first, min(first + 32, strip.state[1])):
            at = slot * KERNEL_COLUMNS
            left = left + _with_top_bit(load(strip.values, at), left_signs)
            right = right + _with_top_bit(load(strip.values, at + LANES), right_signs)
            left_signs, right_signs = left_signs << 1, right_signs << 1
    return left, right


@inline
def _fill_hadamard(
    source: Any, ids: Any, keys: Any, start: int, stop: int, column: int, tile: Any
) -> None:
    positions, values, strip = source
    width, last, digits = KERNEL_COLUMNS, len(ids) - 1, 1
    while np.int64(ids[last]) >> 4 * digits:
        digits += 1
    if strip.state[0] != column:
        _load_strip(strip, positions, values, column)
        _tabulate_signs(strip, digits)
    for i in range(start, stop):
        feature = np.int64(ids[i])
        first_id = feature & -_CHUNK
        is_crowded = i + _CROWDED <= last and ids[i + _CROWDED] - first_id < _CHUNK
        if is_crowded and strip.state[2] != first_id:
            _transform_chunk(strip, first_id)
        if strip.state[2] == first_id:
            at = (feature - first_id) * width
            left, right = load(strip.chunk, at), load(strip.chunk, at + LANES)
        else:
            left, right = _sum_row(strip, feature, digits)
        sign = hashing.bits((splat(keys[0, i]), splat(keys[1, i])), 0)
        store(tile, (i - start) * width, hashing.flip(left, sign))
        store(tile, (i - start) * width + LANES, hashing.flip(right, sign))


@cpu_kernel
def multiply_hadamard(
    seed: Any, positions: Any, values: Any, X: Csr, out: np.ndarray, cancelled: Any
) -> None:
    """Sets `out` to XR, for sparse X and a `Hadamard` R."""
    size = len(values) * KERNEL_COLUMNS
    chunk = scratch(_CHUNK * KERNEL_COLUMNS, np.float32)
    signs = scratch(_table_at(len(values) + 31, 0, 0), np.uint32)
    copies = scratch(size, np.uint32), scratch(size, np.float32)
    strip = _Strip(copies[0], copies[1], signs, chunk, np.full(3, -1))
    source = positions, values, strip
    multiply_in_strips(_fill_hadamard, source, KERNEL_COLUMNS, seed, 1.0, X, out, cancelled)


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

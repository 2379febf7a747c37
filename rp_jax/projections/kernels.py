"""Numba kernels for projecting. None defines a scheme: each compiles the definition it is given.

They take checked input and release the GIL, so that blocks of rows can run in threads. A row's
terms are added in an order that does not depend on the other rows of its block.
"""

import functools
from typing import Any

import numpy as np
from numba.extending import register_jitable

from rp_jax.core import hashing
from rp_jax.core.sparse import Csr
from rp_jax.cpu.lanes import (
    LANES,
    count,
    fma,
    inline,
    inline_with_helpers,
    iota,
    load,
    load_where,
    splat,
    store,
    store_packed,
)
from rp_jax.cpu.runtime import cpu_kernel, scratch
from rp_jax.projections import forms

_TILE = 4096  # entries of R that are made at once and then used from the first-level cache
_RADIX_BITS = 11

inline(forms.next_entry)


@inline
def _keys(seed: Any, ids: np.ndarray, at: int, stop: int) -> Any:
    """The row keys of `ids[at:at + LANES]`, and which lanes lie before `stop`."""
    live = iota() < min(stop - at, LANES)
    wide = load_where(ids, at, live).astype(np.uint64)
    return hashing.row_key(seed, wide.astype(np.uint32), (wide >> 32).astype(np.uint32)), live


# Sparse matrices: list the nonzeros that a stretch of ids meets, then add them one by one.


@register_jitable
def _nonzero_lists(width: Any) -> tuple[int, tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """How many ids to take at once, and lists for their nonzeros: owner, column and sign."""
    step = max(_TILE // width // LANES, 1) * LANES
    size = step * width + 1  # `store_packed` may write one past the last.
    return step, (np.empty(size, np.uint32), np.empty(size, np.uint32), np.empty(size, np.float32))


@inline
def _list_nonzeros(entry: Any, seed: Any, layout: Any, ids: np.ndarray, lists: Any) -> int:
    """Fills `lists` with the nonzeros of R[ids] and returns their number."""
    total = 0
    for at in range(0, len(ids), LANES):
        key, live = _keys(seed, ids, at, len(ids))
        start = splat(np.uint32(0))
        for slot in range(layout[1]):
            column, sign, start = forms.next_entry(entry, key, slot, start, layout)
            live = live & (column < layout[0])
            if count(live) == 0:
                break
            store_packed(lists[0], total, iota() + at, live)
            store_packed(lists[1], total, column, live)
            store_packed(lists[2], total, hashing.flip(splat(np.float32(1)), sign), live)
            total += count(live)
    return total


@functools.cache
def scatter_sparse(entry: Any) -> Any:
    """The kernel that sets `out` to XR, for sparse X and the `Scattered` R that `entry` defines."""

    def scatter_sparse(seed: Any, layout: Any, scale: float, X: Csr, out: np.ndarray) -> None:
        step, lists = _nonzero_lists(np.intp(layout[1]))
        owners, columns, signs = lists
        factor = out.dtype.type(scale)
        for row in range(len(out)):
            target = out[row]
            target[:] = 0
            for first in range(X.indptr[row], X.indptr[row + 1], step):
                last = min(first + step, X.indptr[row + 1])
                values = X.values[first:last]
                for i in range(_list_nonzeros(entry, seed, layout, X.ids[first:last], lists)):
                    target[columns[i]] += values[owners[i]] * signs[i] * factor

    inline_with_helpers(entry)
    return cpu_kernel(scatter_sparse)


@functools.cache
def scatter_dense(entry: Any) -> Any:
    """As `scatter_sparse` for dense X, whose rows share each list of nonzeros."""

    def scatter_dense(seed: Any, layout: Any, scale: float, X: np.ndarray, out: np.ndarray) -> None:
        step, lists = _nonzero_lists(np.intp(layout[1]))
        owners, columns, signs = lists
        spare = np.zeros(out.shape[1], out.dtype)
        out[:] = 0
        for first in range(0, X.shape[1], step):
            ids = np.arange(first, min(first + step, X.shape[1]))
            total = _list_nonzeros(entry, seed, layout, ids, lists)
            for row in range(0, len(out), 2):  # two rows for each reading of the lists
                paired = row + 1 < len(out)
                x, y = X[row, first:], X[row + paired, first:]
                u, v = out[row], out[row + 1] if paired else spare
                for i in range(total):
                    owner, column, sign = owners[i], columns[i], signs[i]
                    u[column] += x[owner] * sign
                    v[column] += y[owner] * sign
        out *= out.dtype.type(scale)

    inline_with_helpers(entry)
    return cpu_kernel(scatter_dense)


@functools.cache
def scatter_tall(entry: Any) -> Any:
    """The kernel that sets `out` to RᵀA / scale, where `A` holds the rows from `offset` on.

    Each nonzero adds one row of A to one row of `out`, so A is read once and in order.
    """

    def scatter_tall(seed: Any, layout: Any, offset: int, A: np.ndarray, out: np.ndarray) -> None:
        step, lists = _nonzero_lists(np.intp(layout[1]))
        owners, columns, signs = lists
        m = A.shape[1]
        whole, rest = m - m % LANES, iota() < m % LANES
        pitch = out.shape[1]  # m, rounded up to whole vectors
        out[:] = 0
        for first in range(0, len(A), step):
            ids = np.arange(offset + first, offset + min(first + step, len(A)))
            for i in range(_list_nonzeros(entry, seed, layout, ids, lists)):
                source, target = (first + owners[i]) * m, columns[i] * pitch
                sign = splat(out.dtype.type(signs[i]))
                for j in range(0, whole, LANES):
                    store(out, target + j, fma(sign, load(A, source + j), load(out, target + j)))
                if whole < m:
                    last = load_where(A, source + whole, rest)
                    store(out, target + whole, fma(sign, last, load(out, target + whole)))

    inline_with_helpers(entry)
    return cpu_kernel(scatter_tall)


# Dense matrices: group a block's nonzeros by id, so that each needed row of R is made once.


@cpu_kernel
def group_by_id(X: Csr) -> tuple[Csr, np.ndarray]:
    """The transpose of X without its empty rows, by a radix sort, and the id of each row left."""
    first, last = X.indptr[0], X.indptr[-1]
    ids, spare_ids = X.ids[first:last].copy(), np.empty(last - first, X.ids.dtype)
    order = np.arange(last - first).astype(np.uint32)
    spare_order, rows = np.empty_like(order), np.empty_like(order)
    for row in range(len(X.indptr) - 1):
        rows[X.indptr[row] - first : X.indptr[row + 1] - first] = row
    largest, ascending = 0, True
    for i in range(len(ids)):
        ascending &= ids[i] >= largest
        largest = max(largest, ids[i])
    for shift in range(0, 0 if ascending else 63, _RADIX_BITS):
        if largest >> shift == 0:
            break
        ends = np.zeros(1 << _RADIX_BITS, np.uint32)
        for i in range(len(ids)):
            ends[(ids[i] >> shift) & (len(ends) - 1)] += 1
        for digit in range(1, len(ends)):
            ends[digit] += ends[digit - 1]
        for i in range(len(ids) - 1, -1, -1):
            digit = (ids[i] >> shift) & (len(ends) - 1)
            ends[digit] -= 1
            spare_ids[ends[digit]], spare_order[ends[digit]] = ids[i], order[i]
        ids, spare_ids, order, spare_order = spare_ids, ids, spare_order, order
    indptr, values = np.empty(len(ids) + 1, np.int64), np.empty(len(ids), X.values.dtype)
    distinct, unsorted = 0, X.values[first:last]
    for i in range(len(ids)):
        spare_order[i], values[i] = rows[order[i]], unsorted[order[i]]
        spare_ids[distinct], indptr[distinct] = ids[i], i  # kept only where a new id starts
        distinct += i == 0 or ids[i] != ids[i - 1]
    indptr[distinct] = len(ids)
    return Csr(indptr[: distinct + 1], spare_order, values), spare_ids[:distinct]


@cpu_kernel
def add_dense_rows(by_id: Csr, R: np.ndarray, out: np.ndarray) -> None:
    """Adds XR to `out`, where row i of `by_id` is the column of X that meets `R[i]`."""
    for i in range(len(R)):
        source = R[i]
        for at in range(by_id.indptr[i], by_id.indptr[i + 1]):
            target, value = out[by_id.ids[at]], by_id.values[at]
            for j in range(len(source)):
                target[j] += value * source[j]


@cpu_kernel
def add_sparse_rows(by_id: Csr, R: Csr, out: np.ndarray) -> None:
    """As `add_dense_rows`, for a sparse R."""
    for i in range(len(R.indptr) - 1):
        for at in range(by_id.indptr[i], by_id.indptr[i + 1]):
            for j in range(R.indptr[i], R.indptr[i + 1]):
                out[by_id.ids[at], R.ids[j]] += by_id.values[at] * R.values[j]


@register_jitable(forceinline=True)
def multiply_in_strips(
    fill: Any, source: Any, strip: int, seed: Any, scale: float, X: Csr, out: Any, cancelled: Any
) -> None:
    """Sets `out` to XR, in strips of columns narrow enough for all rows' sums to stay in cache.

    `fill(source, ids, keys, start, stop, column, tile)` writes a strip of R[ids[start:stop]].
    This can take many seconds, so it gives up once the flag `cancelled` is set.
    """
    by_id, ids = group_by_id(X)
    keys = np.empty((2, len(ids) + LANES), np.uint32)
    for at in range(0, len(ids), LANES):
        (a, b), _ = _keys(seed, ids, at, len(ids))
        store(keys[0], at, a)
        store(keys[1], at, b)
    height = max(_TILE // strip, 1)
    in_tile = np.empty(len(by_id.ids), np.uint16)
    for i in range(len(ids)):
        in_tile[by_id.indptr[i] : by_id.indptr[i + 1]] = i % height * strip
    tile, sums = scratch(height * strip, np.float32), scratch(len(out) * strip, out.dtype)
    rows, values, factor = by_id.ids, by_id.values, out.dtype.type(scale)
    for column in range(0, out.shape[1], strip):
        if cancelled[0]:
            return
        sums[:] = 0
        for start in range(0, len(ids), height):
            stop = min(start + height, len(ids))
            fill(source, ids, keys, start, stop, column, tile)
            for i in range(np.uintp(by_id.indptr[start]), np.uintp(by_id.indptr[stop])):
                value, to, at = splat(values[i]), rows[i] * strip, in_tile[i]
                for j in range(0, strip, LANES):
                    entries = load(tile, at + j).astype(out.dtype)
                    store(sums, to + j, fma(value, entries, load(sums, to + j)))
        for row in range(len(out)):
            target, total = out[row, column : column + strip], sums[row * strip :]
            for j in range(len(target)):
                target[j] = total[j] * factor


@inline
def _fill_drawn(
    source: Any, ids: Any, keys: Any, start: int, stop: int, column: int, tile: Any
) -> None:
    draw, strip = source
    counters = iota() + column // strip * LANES
    for i in range(np.uintp(start), np.uintp(stop)):
        parts = draw((splat(keys[0, i]), splat(keys[1, i])), counters)
        for j in range(len(parts)):
            store(tile, (np.intp(i) - start) * strip + j * LANES, parts[j])


@functools.cache
def multiply_generated(draw: Any, strip: int) -> Any:
    """The kernel that sets `out` to XR, for sparse X and the `Generated` R that `draw` defines."""

    def multiply_generated(seed: Any, scale: float, X: Csr, out: Any, cancelled: Any) -> None:
        multiply_in_strips(_fill_drawn, (draw, strip), strip, seed, scale, X, out, cancelled)

    inline_with_helpers(draw)
    return cpu_kernel(multiply_generated)

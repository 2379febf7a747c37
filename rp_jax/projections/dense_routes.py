"""Projecting a dense NumPy array, by the route with the lowest estimated cost."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from rp_jax.core.blocks import BLOCK, CACHE_BLOCK
from rp_jax.core.dtypes import result_dtype, working_dtype
from rp_jax.core.sparse import Csr, check_rows
from rp_jax.cpu import products
from rp_jax.cpu.hadamard import transform
from rp_jax.cpu.lanes import LANES
from rp_jax.cpu.runtime import THREADS, aligned_empty, parallel_map, share, split
from rp_jax.projections import kernels, srht_kernels
from rp_jax.projections.base import Projection
from rp_jax.projections.forms import Generated, Hadamard, Scattered, is_negated
from rp_jax.projections.sparse import SparseProjection
from rp_jax.projections.sparse_routes import project_units, rows_in_numpy, run_into

# Costs in multiply-adds of a BLAS matrix product, as measured with AVX-512.
_SCATTERED_ADD = 30
_GATHERED_ADD = 30
_STREAMED_ADD = 10
_SCIPY_ADD = 100
_BUTTERFLY = 4
_MAKING_AN_ENTRY = 60
_BANDED_ADD = 1.1
_TRANSPOSING = 80
_LISTING_AN_ENTRY = 250


def _checked(X: np.ndarray, rows: slice, columns: slice = slice(0, None)) -> np.ndarray:
    """A block of dense rows in the working dtype, if it is finite."""
    block = X[rows, columns].astype(working_dtype(X.dtype), copy=False)
    if X.dtype.kind not in "biu" and not np.isfinite(block).all():
        check_rows(Csr.of(X[rows]), X.shape[1], first_row=rows.start)
    return block


def project_dense(p: Projection, X: np.ndarray) -> np.ndarray:
    """XR for real `[n, d]` rows. Checks that the values are finite."""
    n, size = len(X), p.d * p.k
    routes: list[tuple[float, Callable[..., None]]] = [(size * (n + _MAKING_AN_ENTRY), _by_blas)]
    if isinstance(p, Hadamard):
        butterflies, entries = _BUTTERFLY * p.padded * p.padded.bit_length(), p.values.size // 2
        routes.append((n * (butterflies + _GATHERED_ADD * entries), _by_sampling))
        routes.append((n * butterflies + _banded_cost(n, p.padded, p.k, entries), _by_mixing))
    elif isinstance(p, Generated | Scattered):
        banded = _MAKING_AN_ENTRY * size + _banded_cost(n, p.d, p.k, p.density * size)
        routes.append((banded, _by_bands))
    elif isinstance(p, SparseProjection):
        routes.append((_SCIPY_ADD * p.d * p.width * n, _by_scipy))
    if isinstance(p, Scattered) and n > 1 and X.flags.f_contiguous:
        routes.append((_STREAMED_ADD * p.density * size * (n + LANES), _by_columns))
    elif isinstance(p, Scattered):
        routes.append((_SCATTERED_ADD * p.density * size * n, _by_scattering))
    out = np.empty((n, p.k), result_dtype(X.dtype))
    min(routes, key=lambda route: route[0])[1](p, X, out)
    return out


def _banded_cost(n: int, d: int, k: int, nonzeros: float) -> float:
    each_row = _BANDED_ADD * nonzeros + _TRANSPOSING * (d + k)
    return max(n, THREADS * products.ROWS) * each_row + _LISTING_AN_ENTRY * d * k


def _by_rows(
    kernel: Callable[[Any, np.ndarray], None], X: np.ndarray, out: np.ndarray, fewest: int = 16
) -> None:
    """Runs a kernel on blocks of rows that stay in cache, or of `fewest` if it needs that many."""

    def run(rows: slice) -> None:
        run_into(out[rows], kernel, np.ascontiguousarray(_checked(X, rows)))

    (n, d), k = X.shape, out.shape[1]
    step = max(
        CACHE_BLOCK // (d + k) // fewest * fewest, min(fewest, -(-n // THREADS), 4 * BLOCK // d), 1
    )
    parallel_map(run, [slice(start, start + step) for start in range(0, n, step)])


def _by_scattering(p: Scattered, X: np.ndarray, out: np.ndarray) -> None:
    scatter = kernels.scatter_dense(p.entry)
    _by_rows(functools.partial(scatter, np.asarray(p.seed), p.row_layout, p.scale), X, out)


def _by_columns(p: Scattered, X: np.ndarray, out: np.ndarray) -> None:
    """For rows that are stored as the columns of a tall matrix A, as in `p.T @ A`."""
    A, dtype = X.T, working_dtype(out.dtype)
    scatter = functools.partial(kernels.scatter_tall(p.entry), np.asarray(p.seed), p.row_layout)

    def sum_part(part: tuple[slice, slice]) -> np.ndarray:
        rows, features = part
        block = np.ascontiguousarray(A[features, rows], dtype)
        sums = aligned_empty((p.k, -(-block.shape[1] // LANES) * LANES), dtype)
        scatter(features.start, block, sums)
        # If every feature reaches the sums, then so does any NaN or infinity.
        if not np.isfinite(sums if p.is_full else block).all():
            _checked(X, rows)
        return sums[:, : block.shape[1]]

    for rows in split(len(X), max(BLOCK // p.k, LANES)):
        # A part is long enough to repay its own sums. Few at a time bound the memory.
        parts = split(p.d, max(BLOCK // (rows.stop - rows.start), 4 * p.k))
        total = np.zeros((p.k, rows.stop - rows.start), dtype)
        for i in range(0, len(parts), THREADS):
            for sums in parallel_map(sum_part, [(rows, part) for part in parts[i : i + THREADS]]):
                total += sums
        out[rows] = total.T * p.scale


def _signs(p: Hadamard) -> np.ndarray:
    """The diagonal of D as float32 `[d]`."""
    negated = is_negated(np.asarray(p.seed)[:, None], np.arange(p.d, dtype=np.uint32))
    return 1 - 2 * negated.astype(np.float32)


def _by_sampling(p: Hadamard, X: np.ndarray, out: np.ndarray) -> None:
    arrays = _signs(p), np.asarray(p.positions), np.asarray(p.values)
    _by_rows(functools.partial(srht_kernels.sample_hadamard, *arrays), X, out)


def _by_mixing(p: Hadamard, X: np.ndarray, out: np.ndarray) -> None:
    """As `_by_sampling`, for so many short rows that P is worth listing in bands."""
    dense = np.zeros((max(p.padded, LANES), p.k), working_dtype(out.dtype))
    np.add.at(dense, (np.asarray(p.positions), np.arange(p.k)), np.asarray(p.values))
    P, signs = products.banded(dense), _signs(p)

    def kernel(X: np.ndarray, out: np.ndarray) -> None:
        mixed = np.zeros((len(X), len(dense)), X.dtype)
        np.multiply(X, signs, out=mixed[:, : p.d])
        transform(mixed.ravel(), mixed.ravel(), len(dense), 1.0)
        products.multiply_banded(mixed, P, out)

    _by_rows(kernel, X, out, products.ROWS)


def _by_blocks(
    p: Projection, X: np.ndarray, out: np.ndarray, multiplier: Callable[..., Any], row_size: int
) -> None:
    """Multiplies by a block of R at a time, which holds `row_size` numbers for each feature.

    `multiplier(ids, dtype)` makes R[ids], and returns a function that sets `(X, out)`'s product.
    """
    dtype = working_dtype(out.dtype)
    sums = out if out.dtype == dtype else np.empty(out.shape, dtype)
    for features in split(p.d, 2 * BLOCK // row_size):
        ids = np.arange(features.start, features.stop)
        multiply = multiplier(ids, dtype)
        for rows in split(len(X), 2 * BLOCK // max(len(ids), p.k)):
            part = np.empty_like(sums[rows]) if features.start else sums[rows]
            multiply(_checked(X, rows, features), part)
            if features.start:
                sums[rows] += part
    if sums is not out:
        out[:] = sums


def _by_blas(p: Projection, X: np.ndarray, out: np.ndarray) -> None:
    def multiplier(ids: np.ndarray, dtype: Any) -> Callable[[np.ndarray, np.ndarray], Any]:
        R = (project_units if isinstance(p, SparseProjection) else rows_in_numpy)(p, ids, dtype)
        return lambda X, out: np.matmul(X, R, out=out)

    _by_blocks(p, X, out, multiplier, p.k)


def _by_bands(p: Projection, X: np.ndarray, out: np.ndarray) -> None:
    def multiplier(ids: np.ndarray, dtype: Any) -> Callable[[np.ndarray, np.ndarray], Any]:
        R = products.banded(project_units(p, ids, dtype))
        return lambda X, out: parallel_map(
            lambda rows: products.multiply_banded(np.ascontiguousarray(X[rows]), R, out[rows]),
            share(len(X)),
        )

    _by_blocks(p, X, out, multiplier, p.k)


def _by_scipy(p: SparseProjection, X: np.ndarray, out: np.ndarray) -> None:
    def multiplier(ids: np.ndarray, dtype: Any) -> Callable[[np.ndarray, np.ndarray], Any]:
        R = rows_in_numpy(p, ids, dtype)
        return lambda X, out: np.copyto(out, X @ R)

    _by_blocks(p, X, out, multiplier, p.width)

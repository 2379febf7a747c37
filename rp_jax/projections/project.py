"""`project`: rows in host memory to a NumPy array, by the route that suits their shape."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

from rp_jax.core.blocks import BLOCK, CACHE_BLOCK
from rp_jax.core.dtypes import result_dtype, to_numpy, working_dtype
from rp_jax.core.errors import InputError
from rp_jax.core.sparse import Csr, check_real, check_rows
from rp_jax.cpu import products
from rp_jax.cpu.hadamard import transform
from rp_jax.cpu.lanes import LANES
from rp_jax.cpu.runtime import THREADS, parallel_map, share, split
from rp_jax.projections import kernels, srht_kernels
from rp_jax.projections.base import Projection
from rp_jax.projections.forms import RUN, Generated, Hadamard, Scattered

_WORTH_A_THREAD = 1 << 15  # additions

# Costs in multiply-adds of a BLAS matrix product, as measured with AVX-512.
_SCATTERED_ADD = 30
_GATHERED_ADD = 30
_BUTTERFLY = 4
_MAKING_AN_ENTRY = 60
_BANDED_ADD = 1.1
_TRANSPOSING = 80
_LISTING_AN_ENTRY = 250


def project(p: Projection, X: Any) -> np.ndarray:
    """Projects rows that live on the host, on all cores and with little memory beyond the result.

    Args:
        p: A projection from d to k dimensions.
        X: `[n, d]` SciPy sparse, NumPy or memory-mapped rows. Sparse rows may be narrower than d,
            as when a test file lacks the last ids.

    Returns:
        `[n, k]`. Floats keep their dtype; integers and booleans give float32.

    Raises:
        InputError: If the shape does not fit or a value is not finite.
    """
    if isinstance(X, Csr):
        return _sparse(p, X)
    if scipy.sparse.issparse(X):
        if X.shape[-1] > p.d:
            raise InputError(
                f"the rows have {X.shape[-1]:,} features; the projection takes {p.d:,}"
            )
        return _sparse(p, Csr.of(X))
    X = to_numpy(X)
    check_real(X)
    if X.shape[1] != p.d:
        raise InputError(f"the rows have {X.shape[1]:,} features; the projection takes {p.d:,}")
    return _dense(p, X)


def _sparse_kernel(p: Projection) -> tuple[Callable[[Csr, np.ndarray], None], int, int]:
    """The kernel for `p`, the most rows to give it at once, and its additions a nonzero."""
    seed = np.asarray(p.seed)
    if isinstance(p, Scattered):
        scatter = kernels.scatter_sparse(p.entry)
        return lambda X, out: scatter(seed, p.row_layout, p.scale, X, out), BLOCK // p.k, 1
    if isinstance(p, Generated):
        strip = RUN * p.parts
        multiply = kernels.multiply_generated(p.draw, strip)
        return lambda X, out: multiply(seed, p.scale, X, out), CACHE_BLOCK // strip, p.k // LANES
    assert isinstance(p, Hadamard)
    P = np.asarray(p.positions), np.asarray(p.values)
    rows = CACHE_BLOCK // srht_kernels.STRIP
    return lambda X, out: srht_kernels.multiply_hadamard(seed, *P, X, out), rows, p.k // LANES


def _into(out: np.ndarray, kernel: Callable[[Any, np.ndarray], None], X: Any) -> None:
    """Runs a kernel, through float32 if `out` is narrower."""
    sums = out if out.itemsize >= 4 else np.empty(out.shape, np.float32)
    kernel(X, sums)
    if sums is not out:
        out[:] = sums


def _sparse(p: Projection, X: Csr) -> np.ndarray:
    kernel, most_rows, additions = _sparse_kernel(p)
    out = np.empty((X.n, p.k), result_dtype(X.values.dtype))

    def run(rows: slice) -> None:
        indptr, ids, values = X.between(rows.start, rows.stop).trimmed()
        block = Csr(indptr, ids, values.astype(working_dtype(out.dtype), copy=False))
        check_rows(block, p.d, first_row=rows.start)
        _into(out[rows], kernel, block)

    if X.n == 1 or X.nnz * additions + out.size // LANES < _WORTH_A_THREAD:
        run(slice(0, X.n))
    else:
        first = split(X.n, min(most_rows, -(-X.n // THREADS)))[0]
        most_nonzeros = min(BLOCK, X.nnz * 5 // (4 * THREADS))
        parallel_map(run, X.spans(first.stop + 1, most_nonzeros))
    return out


def _checked(X: np.ndarray, rows: slice, columns: slice = slice(0, None)) -> np.ndarray:
    """A block of dense rows in the working dtype, if it is finite."""
    block = X[rows, columns].astype(working_dtype(X.dtype), copy=False)
    if X.dtype.kind not in "biu" and not np.isfinite(block).all():
        check_rows(Csr.of(X[rows]), X.shape[1], first_row=rows.start)
    return block


def _dense(p: Projection, X: np.ndarray) -> np.ndarray:
    """Takes the route with the lowest estimated cost."""
    n, size = len(X), p.d * p.k
    routes: list[tuple[float, Callable[..., None]]] = [(size * (n + _MAKING_AN_ENTRY), _by_blas)]
    if isinstance(p, Hadamard):
        butterflies, entries = _BUTTERFLY * p.padded * p.padded.bit_length(), p.values.size // 2
        routes.append((n * (butterflies + _GATHERED_ADD * entries), _by_sampling))
        routes.append((n * butterflies + _banded_cost(n, p.padded, p.k, entries), _by_mixing))
    else:
        assert isinstance(p, Generated | Scattered)
        banded = _MAKING_AN_ENTRY * size + _banded_cost(n, p.d, p.k, p.density * size)
        routes.append((banded, _by_bands))
    if isinstance(p, Scattered):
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
        _into(out[rows], kernel, np.ascontiguousarray(_checked(X, rows)))

    (n, d), k = X.shape, out.shape[1]
    step = max(
        CACHE_BLOCK // (d + k) // fewest * fewest, min(fewest, -(-n // THREADS), 4 * BLOCK // d), 1
    )
    parallel_map(run, [slice(start, start + step) for start in range(0, n, step)])


def _by_scattering(p: Scattered, X: np.ndarray, out: np.ndarray) -> None:
    scatter = kernels.scatter_dense(p.entry)
    _by_rows(functools.partial(scatter, np.asarray(p.seed), p.row_layout, p.scale), X, out)


def _by_sampling(p: Hadamard, X: np.ndarray, out: np.ndarray) -> None:
    arrays = map(np.asarray, (p.signs(), p.positions, p.values))
    _by_rows(functools.partial(srht_kernels.sample_hadamard, *arrays), X, out)


def _by_mixing(p: Hadamard, X: np.ndarray, out: np.ndarray) -> None:
    """As `_by_sampling`, for so many short rows that P is worth listing in bands."""
    dense = np.zeros((max(p.padded, LANES), p.k), working_dtype(out.dtype))
    np.add.at(dense, (np.asarray(p.positions), np.arange(p.k)), np.asarray(p.values))
    P, signs = products.banded(dense), np.asarray(p.signs())

    def kernel(X: np.ndarray, out: np.ndarray) -> None:
        mixed = np.zeros((len(X), len(dense)), X.dtype)
        np.multiply(X, signs, out=mixed[:, : p.d])
        transform(mixed.ravel(), mixed.ravel(), len(dense), 1.0)
        products.multiply_banded(mixed, P, out)

    _by_rows(kernel, X, out, products.ROWS)


def _by_blocks(
    p: Projection, X: np.ndarray, out: np.ndarray, multiplier: Callable[[np.ndarray], Any]
) -> None:
    """Makes R a block of rows at a time, as the projection of unit vectors, and multiplies."""
    dtype = working_dtype(out.dtype)
    sums = out if out.dtype == dtype else np.empty(out.shape, dtype)
    for features in split(p.d, 2 * BLOCK // p.k):
        ids = np.arange(features.start, features.stop)
        multiply = multiplier(
            _sparse(p, Csr(np.arange(len(ids) + 1), ids, np.ones(len(ids), dtype)))
        )
        for rows in split(len(X), 2 * BLOCK // max(len(ids), p.k)):
            part = np.empty_like(sums[rows]) if features.start else sums[rows]
            multiply(_checked(X, rows, features), part)
            if features.start:
                sums[rows] += part
    if sums is not out:
        out[:] = sums


def _by_blas(p: Projection, X: np.ndarray, out: np.ndarray) -> None:
    _by_blocks(p, X, out, lambda R: lambda X, out: np.matmul(X, R, out=out))


def _by_bands(p: Projection, X: np.ndarray, out: np.ndarray) -> None:
    def multiplier(dense: np.ndarray) -> Callable[[np.ndarray, np.ndarray], Any]:
        R = products.banded(dense)
        return lambda X, out: parallel_map(
            lambda rows: products.multiply_banded(np.ascontiguousarray(X[rows]), R, out[rows]),
            share(len(X)),
        )

    _by_blocks(p, X, out, multiplier)

"""`project`: rows in host memory to a NumPy array, by the route that suits their shape."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

from rp_jax.errors import InputError
from rp_jax.host.lanes import LANES
from rp_jax.host.runtime import THREADS, parallel, result_dtype, split, working_dtype
from rp_jax.projections import kernels
from rp_jax.projections.base import BLOCK, Projection
from rp_jax.projections.forms import RUN, Generated, Hadamard, Scattered
from rp_jax.sparse import Csr, check_real, check_rows

_CACHED = 1 << 18  # numbers that stay in a core's second-level cache
_WORTH_A_THREAD = 1 << 15  # additions

# Costs in multiply-adds of a BLAS matrix product, as measured with AVX-512.
_SCATTERED_ADD = 40
_GATHERED_ADD = 30
_BUTTERFLY = 4
_MAKING_AN_ENTRY = 60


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
    X = np.asarray(X)
    check_real(X)
    if X.shape[1] != p.d:
        raise InputError(f"the rows have {X.shape[1]:,} features; the projection takes {p.d:,}")
    return _dense(p, X)


def _sparse_kernel(p: Projection) -> tuple[Callable[[Csr, np.ndarray], None], int, int]:
    """The kernel for `p`, the most rows that it should take at once, and its additions a nonzero."""
    seed = np.asarray(p.seed)
    if isinstance(p, Scattered):
        scatter = kernels.scatter_sparse(p.entry)
        return lambda X, out: scatter(seed, p.shape, p.scale, X, out), BLOCK // p.k, 1
    if isinstance(p, Generated):
        strip = RUN * p.parts
        multiply = kernels.multiply_generated(p.draw, strip)
        return lambda X, out: multiply(seed, p.scale, X, out), _CACHED // strip, p.k // LANES
    assert isinstance(p, Hadamard)
    P = np.asarray(p.positions), np.asarray(p.values)
    rows = _CACHED // kernels.HADAMARD_STRIP
    return lambda X, out: kernels.multiply_hadamard(seed, *P, X, out), rows, p.k // LANES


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
        parallel(run, X.spans(first.stop + 1, most_nonzeros))
    return out


def _checked(X: np.ndarray, rows: slice, columns: slice = slice(0, None)) -> np.ndarray:
    """A block of dense rows in the working dtype, if it is finite."""
    block = X[rows, columns].astype(working_dtype(X.dtype), copy=False)
    if X.dtype.kind not in "biu" and not np.isfinite(block).all():
        check_rows(Csr.of(X[rows]), X.shape[1], first_row=rows.start)
    return block


def _dense(p: Projection, X: np.ndarray) -> np.ndarray:
    n = len(X)
    out = np.empty((n, p.k), result_dtype(X.dtype))
    product_cost = p.d * p.k * (n + _MAKING_AN_ENTRY)
    if isinstance(p, Scattered) and _SCATTERED_ADD * p.density * p.d * p.k * n < product_cost:
        scatter, seed = kernels.scatter_dense(p.entry), np.asarray(p.seed)
        kernel = lambda X, out: scatter(seed, p.shape, p.scale, X, out)  # noqa: E731
    elif isinstance(p, Hadamard) and _transform_cost(p) * n < product_cost:
        P, signs = (np.asarray(p.positions), np.asarray(p.values)), np.asarray(p.signs())
        kernel = lambda X, out: kernels.sample_hadamard(signs, *P, X, out)  # noqa: E731
    else:
        return _by_products(p, X, out)

    def run(rows: slice) -> None:
        _into(out[rows], kernel, np.ascontiguousarray(_checked(X, rows)))

    most_rows = max(_CACHED // (p.d + p.k), min(16, -(-n // THREADS), 4 * BLOCK // p.d))
    parallel(run, split(n, most_rows))
    return out


def _transform_cost(p: Hadamard) -> int:
    return _BUTTERFLY * p.padded * p.padded.bit_length() + _GATHERED_ADD * p.values.size // 2


def _by_products(p: Projection, X: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Makes R a block of rows at a time, as the projection of unit vectors, and calls BLAS."""
    dtype = working_dtype(out.dtype)
    sums = out if out.dtype == dtype else np.empty(out.shape, dtype)
    for features in split(p.d, 2 * BLOCK // p.k):
        ids = np.arange(features.start, features.stop)
        R = _sparse(p, Csr(np.arange(len(ids) + 1), ids, np.ones(len(ids), dtype)))
        for rows in split(len(X), 2 * BLOCK // max(len(ids), p.k)):
            if features.start == 0:
                np.matmul(_checked(X, rows, features), R, out=sums[rows])
            else:
                sums[rows] += _checked(X, rows, features) @ R
    return sums.astype(out.dtype, copy=False)

"""From k dimensions back to d in NumPy: the transpose, and the least-squares inverse."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg

from rp_jax.core.blocks import BLOCK
from rp_jax.core.dtypes import result_dtype, to_numpy, working_dtype
from rp_jax.core.errors import InputError
from rp_jax.core.sparse import Csr, check_real, check_rows, to_checked_csr
from rp_jax.cpu.runtime import split
from rp_jax.projections.base import Projection
from rp_jax.projections.sparse_routes import numbers_in_a_row, rows_in_numpy
from rp_jax.system.resources import check_memory

_RIDGE = 1e-10  # times the largest entry of RᵀR
_LARGEST_FACTORED = 4096  # k up to which a sparse RᵀR is written out


def project_back(p: Projection, Y: Any) -> np.ndarray:
    """YRᵀ: NumPy or SciPy `[n, k]` rows to NumPy `[n, d]`, with R made a block at a time."""
    Y = _checked(p, Y)
    return _times_transpose(p, Y.astype(working_dtype(Y.dtype)), result_dtype(Y.dtype))


def least_squares_inverse(p: Projection, Y: Any) -> np.ndarray:
    """For each row y, the shortest x with xR = y. This is YR⁺, for the pseudo-inverse R⁺.

    Where no x gives y, it is the shortest of those that come closest. R is made twice, a block at a
    time, and only the `[k, k]` matrix RᵀR is held.

    Args:
        p: A projection from d to k dimensions.
        Y: `[n, k]` NumPy or SciPy rows.

    Returns:
        `[n, d]`. Floats keep their dtype; integers and booleans give float32.
    """
    Y = _checked(p, Y)
    gram: Any = 0
    for _, R in _blocks(p, np.float64):
        gram += R.T @ R
    Z = _solve(gram, Y.astype(np.float64))
    return _times_transpose(p, Z, result_dtype(Y.dtype))


def _checked(p: Projection, Y: Any) -> np.ndarray:
    Y = to_checked_csr(Y).toarray() if scipy.sparse.issparse(Y) else to_numpy(Y)
    check_real(Y)
    if Y.shape[1] != p.k:
        raise InputError(f"the rows have {Y.shape[1]:,} features; the projection gives {p.k:,}")
    if not np.isfinite(Y).all():
        check_rows(Csr.of(Y), p.k)
    size = max(len(Y), 1) * p.d * result_dtype(Y.dtype).itemsize
    if size > BLOCK:
        check_memory(f"a result of {len(Y):,} × {p.d:,}", size, "pass fewer rows at a time")
    return Y


def _blocks(p: Projection, dtype: Any) -> Iterator[tuple[slice, Any]]:
    for features in split(p.d, BLOCK // numbers_in_a_row(p)):
        yield features, rows_in_numpy(p, np.arange(features.start, features.stop), dtype)


def _times_transpose(p: Projection, Y: np.ndarray, dtype: Any) -> np.ndarray:
    out = np.empty((len(Y), p.d), dtype)
    for features, R in _blocks(p, Y.dtype):
        for rows in split(len(Y), BLOCK // R.shape[0]):
            out[rows, features] = Y[rows] @ R.T
    return out


def _solve(gram: Any, Y: np.ndarray) -> np.ndarray:
    """A Z for which Z·`gram` is closest to Y. Any such Z gives the same ZRᵀ."""
    if scipy.sparse.issparse(gram) and gram.shape[0] > _LARGEST_FACTORED:
        solutions = [scipy.sparse.linalg.lsqr(gram, y, atol=1e-12, btol=1e-12)[0] for y in Y]
        return np.reshape(solutions, Y.shape)
    gram = gram.toarray() if scipy.sparse.issparse(gram) else gram
    # RᵀR is singular if k > d or a column is empty. A small ridge lets Cholesky's method run, at a
    # tenth of the cost of eigenvectors, and two rounds of refinement remove the ridge's bias.
    ridged = gram.copy(order="F")
    ridged[np.diag_indices_from(ridged)] += _RIDGE * (gram.diagonal().max() or 1)
    factor = scipy.linalg.cho_factor(ridged, overwrite_a=True)
    Z = np.zeros_like(Y)
    for _ in range(3):
        Z += scipy.linalg.cho_solve(factor, (Y - Z @ gram).T).T
    return Z

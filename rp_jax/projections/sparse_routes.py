"""Projecting a `Csr`: by a Numba kernel for a built-in form, or else from the scheme's rows."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse

from rp_jax.core.blocks import BLOCK, CACHE_BLOCK
from rp_jax.core.dtypes import result_dtype, working_dtype
from rp_jax.core.forks import check_not_forked
from rp_jax.core.sparse import Csr, bucket, check_rows, padded
from rp_jax.cpu.lanes import LANES
from rp_jax.cpu.runtime import THREADS, cancellation_flag, parallel_map, raise_if_cancelled, split
from rp_jax.projections import kernels, srht_kernels
from rp_jax.projections.base import Projection
from rp_jax.projections.forms import RUN, Generated, Hadamard, Scattered
from rp_jax.projections.inputs import check_fits_int32
from rp_jax.projections.sparse import SparseProjection

_WORTH_A_THREAD = 1 << 15  # additions


class _Route(NamedTuple):
    """How to project a block of rows: `kernel(X, out)`, and what decides the size of a block."""

    kernel: Callable[[Csr, np.ndarray], None]
    most_rows: int
    additions_per_nonzero: int


def _route(p: Projection) -> _Route:
    if not isinstance(p, Scattered | Generated | Hadamard):
        additions = numbers_in_a_row(p) // LANES + 1
        return _Route(functools.partial(_from_rows, p), max(4 * BLOCK // p.k, 1), additions)
    seed = np.asarray(p.seed)
    if isinstance(p, Scattered):
        scatter = functools.partial(kernels.scatter_sparse(p.entry), seed, p.row_layout, p.scale)
        return _Route(scatter, BLOCK // p.k, 1)
    if isinstance(p, Generated):
        columns = RUN * p.parts
        multiply = functools.partial(kernels.multiply_generated(p.draw, columns), seed, p.scale)
    else:
        columns, P = srht_kernels.KERNEL_COLUMNS, (np.asarray(p.positions), np.asarray(p.values))
        multiply = functools.partial(srht_kernels.multiply_hadamard, seed, *P)
    return _Route(
        lambda X, out: multiply(X, out, cancellation_flag()), CACHE_BLOCK // columns, p.k // LANES
    )


def run_into(out: np.ndarray, kernel: Callable[[Any, np.ndarray], None], X: Any) -> None:
    """Runs a kernel, through the working dtype if `out` has another."""
    dtype = working_dtype(out.dtype)
    sums = out if out.dtype == dtype else np.empty(out.shape, dtype)
    kernel(X, sums)
    if sums is not out:
        out[:] = sums


def project_sparse(p: Projection, X: Csr) -> np.ndarray:
    """XR, with blocks of rows side by side in threads. Checks the ids and values."""
    kernel, most_rows, additions = _route(p)
    out = np.empty((X.n, p.k), result_dtype(X.values.dtype))

    def run(rows: slice) -> None:
        indptr, ids, values = X.between(rows.start, rows.stop).trimmed()
        block = Csr(indptr, ids, values.astype(working_dtype(out.dtype), copy=False))
        check_rows(block, p.d, first_row=rows.start)
        run_into(out[rows], kernel, block)

    if X.n == 1 or X.nnz * additions + out.size // LANES < _WORTH_A_THREAD:
        run(slice(0, X.n))
    else:
        first = split(X.n, min(most_rows, -(-X.n // THREADS)))[0]
        most_nonzeros = min(BLOCK, X.nnz * 5 // (4 * THREADS))
        parallel_map(run, X.spans(first.stop + 1, most_nonzeros))
    return out


# The general path, for a scheme that has only `rows` or `entries`.

_jitted_rows = jax.jit(lambda p, ids: p._checked_rows(ids))
_jitted_entries = jax.jit(lambda p, ids: p.entries(ids))


def numbers_in_a_row(p: Projection) -> int:
    """How many numbers `rows_in_numpy` holds for each row of R."""
    return p.width if isinstance(p, SparseProjection) else p.k


def rows_in_numpy(p: Projection, ids: np.ndarray, dtype: Any) -> Any:
    """R[ids]: a SciPy CSR array for a `SparseProjection`, and else a NumPy array."""
    if isinstance(p, Generated | Hadamard):
        return project_units(p, ids, dtype)
    check_not_forked()
    check_fits_int32(int(ids.max(initial=0)) + 1)
    # Padding to a few sizes saves compiling for each.
    m = len(ids)
    device_ids = padded(ids, bucket(m, smallest=min(256, max(BLOCK // p.k, 1))), 0, np.int32)
    if not isinstance(p, SparseProjection):
        return np.asarray(_jitted_rows(p, device_ids))[:m].astype(dtype, copy=False)
    columns, values = (np.asarray(a)[:m] for a in _jitted_entries(p, device_ids))
    if isinstance(p, Scattered):
        values = np.sign(values).astype(dtype) * p.scale  # as exact as the kernels' float64
    is_used = (columns >= 0) & (columns < p.k)
    indptr = np.concatenate([[0], np.cumsum(is_used.sum(axis=1))])
    arrays = values[is_used].astype(dtype), columns[is_used].astype(np.int32), indptr
    return scipy.sparse.csr_array(arrays, shape=(m, p.k))


def project_units(p: Projection, ids: np.ndarray, dtype: Any) -> np.ndarray:
    """R[ids] as a dense array, by projecting unit vectors."""
    return project_sparse(p, Csr(np.arange(len(ids) + 1), ids, np.ones(len(ids), dtype)))


def _from_rows(p: Projection, X: Csr, out: np.ndarray) -> None:
    """Sets `out` to XR, making each row of R that X needs once, a block at a time."""
    by_id, ids = kernels.group_by_id(X)
    out[:] = 0
    for block in split(len(ids), BLOCK // numbers_in_a_row(p)):
        raise_if_cancelled()
        R = rows_in_numpy(p, ids[block], out.dtype)
        columns = by_id.between(block.start, block.stop)
        if isinstance(R, np.ndarray):
            kernels.add_dense_rows(columns, np.ascontiguousarray(R), out)
        else:
            kernels.add_sparse_rows(columns, Csr(R.indptr, R.indices, R.data), out)

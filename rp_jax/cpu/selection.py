"""Copying some of the rows, or some of the entries, of a `Csr`."""

import numpy as np

from rp_jax.core.sparse import Csr
from rp_jax.cpu.runtime import cpu_kernel


def take_rows(X: Csr, rows: np.ndarray) -> Csr:
    """A copy of the given rows."""
    rows = np.asarray(rows, np.int64)
    starts, indptr = X.indptr[rows], np.zeros(len(rows) + 1, np.int64)
    np.cumsum(X.indptr[1:][rows] - starts, out=indptr[1:])
    out = Csr(indptr, *(np.empty(indptr[-1], a.dtype) for a in (X.ids, X.values)))
    _take(X.ids, X.values, starts, out)
    return out


def keep_entries(X: Csr, mask: np.ndarray) -> Csr:
    """Only the entries where `mask`, of length `nnz`, is true."""
    X = X.trimmed()
    if mask.all():
        return X
    out = Csr(np.zeros_like(X.indptr), np.empty_like(X.ids), np.empty_like(X.values))
    _keep(X, mask, out)
    return out.trimmed()


# The callers allocate, since that would be most of these kernels' time to compile.


@cpu_kernel
def _take(ids: np.ndarray, values: np.ndarray, starts: np.ndarray, out: Csr) -> None:
    for i in range(len(starts)):
        to, source = np.uintp(out.indptr[i]), np.uintp(starts[i])
        for j in range(np.uintp(out.indptr[i + 1] - out.indptr[i])):
            out.ids[to + j], out.values[to + j] = ids[source + j], values[source + j]


@cpu_kernel
def _keep(X: Csr, mask: np.ndarray, out: Csr) -> None:
    kept = np.uintp(0)
    for row in range(len(X.indptr) - 1):
        for j in range(np.uintp(X.indptr[row]), np.uintp(X.indptr[row + 1])):
            out.ids[kept], out.values[kept] = X.ids[j], X.values[j]
            kept += np.uintp(mask[j])
        out.indptr[row + 1] = kept

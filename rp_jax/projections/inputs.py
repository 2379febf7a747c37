"""Turning what users pass to a projection into what its JAX code takes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from rp_jax.core.dtypes import to_jax, to_numpy
from rp_jax.core.errors import InputError
from rp_jax.core.forks import check_not_forked
from rp_jax.core.scipy_checks import first_outside
from rp_jax.core.sparse import MAX_DEVICE_FEATURES, SparseRows


def is_jax_sparse(x: Any) -> bool:
    """Whether `x` is one of JAX's sparse arrays. Their module is too slow to import for this."""
    return hasattr(type(x), "nse")


def as_input(x: Any, d: int) -> Array | SparseRows:
    """Rows as JAX code takes them. A BCOO or BCSR array `[..., d]` becomes `[n, d]`."""
    check_not_forked()
    if isinstance(x, SparseRows):
        return x
    if scipy.sparse.issparse(x):
        return SparseRows.from_scipy(x, d=d)
    return from_jax_sparse(x) if is_jax_sparse(x) else to_jax(x)


def from_jax_sparse(x: Any) -> SparseRows:
    """The entries of a BCOO or BCSR array, in their order, with the leading axes as one."""
    x = x.to_bcoo() if hasattr(x, "to_bcoo") else x
    if not hasattr(x, "update_layout") or not x.ndim:
        raise InputError(f"expected a BCOO or BCSR array of shape [..., d], got {x}")
    x = x.update_layout(n_batch=0, n_dense=0)
    n, d = math.prod(x.shape[:-1]), x.shape[-1]
    check_fits_int32(max(n, d))
    sizes = np.array([x.shape], np.int32)
    indices = x.indices.astype(jnp.int32)
    indices = jnp.where(indices < 0, indices + sizes, indices)  # as `todense` reads them
    is_padding = ((indices < 0) | (indices >= sizes)).any(axis=1)
    rows = jnp.zeros(len(indices), jnp.int32)
    for axis, size in enumerate(x.shape[:-1]):
        rows = rows * size + indices[:, axis]
    return SparseRows(jnp.where(is_padding, n, rows), indices[:, -1], x.data, (n, d))


def as_ids(ids: Any, d: int) -> Any:
    """`[m]` row numbers, checked unless they are traced. NumPy's keep all their 64 bits."""
    check_not_forked()
    is_traced = isinstance(ids, jax.core.Tracer)
    ids = ids if is_traced else to_numpy(ids)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InputError(f"expected integer ids of shape [m], got {ids.dtype} {list(ids.shape)}")
    if is_traced:
        return ids
    if (at := first_outside(ids, d)) is not None:
        raise InputError(f"id {ids[at]} is outside the {d:,} features")
    return ids.astype(np.int64)


def check_fits_int32(d: int) -> None:
    """Refuses more features than JAX can index."""
    if d > MAX_DEVICE_FEATURES:
        raise InputError(f"{d:,} features do not fit JAX's int32 ids; use rp_jax.project")

"""`project`: NumPy or SciPy rows to a NumPy array, by the route that suits their shape."""

from typing import Any

import numpy as np
import scipy.sparse

from rp_jax.core.dtypes import to_numpy
from rp_jax.core.errors import InputError
from rp_jax.core.sparse import Csr, SparseRows, check_real
from rp_jax.projections.base import Projection
from rp_jax.projections.dense_routes import project_dense
from rp_jax.projections.inputs import is_jax_sparse
from rp_jax.projections.sparse_routes import project_sparse


def project(p: Projection, X: Any) -> np.ndarray:
    """Projects NumPy or SciPy rows, on all cores and with little memory beyond the result.

    Args:
        p: A projection from d to k dimensions.
        X: `[n, d]` SciPy sparse, NumPy or memory-mapped rows. Sparse rows may be narrower than d,
            as when a test file lacks the last ids.

    Returns:
        `[n, k]`. Floats keep their dtype; integers and booleans give float32.

    Raises:
        InputError: If the shape does not fit, or a value is masked or not finite.
    """
    if not isinstance(p, Projection):
        raise InputError(f"expected a projection, such as rp.sparse_jl(key, d, k), got {p!r:.60}")
    if isinstance(X, Csr):
        return project_sparse(p, X)
    is_sparse = scipy.sparse.issparse(X)
    if is_jax_sparse(X) or isinstance(X, SparseRows):
        raise InputError(f"project takes NumPy or SciPy rows; for a {type(X).__name__}, use p(x)")
    X = X if is_sparse else to_numpy(X)
    check_real(X)
    if X.shape[1] > p.d or (X.shape[1] < p.d and not is_sparse):
        raise InputError(f"the rows have {X.shape[1]:,} features; the projection takes {p.d:,}")
    return project_sparse(p, Csr.of(X)) if is_sparse else project_dense(p, X)

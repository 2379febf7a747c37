"""`@` and `.T`: a projection as a matrix among NumPy's, SciPy's and JAX's arrays."""

from typing import TYPE_CHECKING, Any

import jax
import scipy.sparse
from flax import struct

from rp_jax.core.dtypes import to_numpy
from rp_jax.core.errors import InputError
from rp_jax.core.sparse import SparseRows, to_checked_csr
from rp_jax.projections.inputs import is_jax_sparse

if TYPE_CHECKING:
    from rp_jax.projections.base import Projection


class Transposed(struct.PyTreeNode):
    """Rᵀ, a `[k, d]` matrix that is never built.

    Attributes:
        T: The projection R.
    """

    T: "Projection"

    __array_ufunc__ = None  # Makes NumPy leave `y @ p.T` to `__rmatmul__`.

    @property
    def shape(self) -> tuple[int, int]:
        """`(k, d)`."""
        return self.T.k, self.T.d

    def __matmul__(self, A: Any) -> Any:
        """RᵀA, the sketch of a tall matrix: `[d]` to `[k]`, or `[..., d, m]` to `[..., k, m]`."""
        return product(self.T, A, transposed=True, operand_first=False)

    def __rmatmul__(self, y: Any) -> Any:
        """yRᵀ: `[..., k]` to `[..., d]`."""
        return product(self.T, y, transposed=True, operand_first=True)

    def matrix(self) -> jax.Array:
        """Rᵀ as float32 `[k, d]`, for sizes that fit."""
        return self.T.matrix().T


def product(p: "Projection", x: Any, *, transposed: bool, operand_first: bool) -> Any:
    """`x @ M` or `M @ x` by the rules of `np.matmul`, where M is R or, if `transposed`, Rᵀ."""
    if isinstance(x, struct.PyTreeNode):
        return NotImplemented  # The product of two projections would have to be stored.
    is_jax = isinstance(x, jax.Array | SparseRows) or is_jax_sparse(x)
    if not is_jax and not scipy.sparse.issparse(x):
        x = to_numpy(x)
    # M @ x is (xᵀ @ Mᵀ)ᵀ, so all four products apply R or Rᵀ to rows.
    is_forward = transposed != operand_first
    is_columns = not operand_first and len(x.shape) > 1
    if not x.shape or x.shape[-2 if is_columns else -1] != (p.d if is_forward else p.k):
        shapes = [list(p.shape[::-1] if transposed else p.shape), list(x.shape)]
        left, right = shapes[::-1] if operand_first else shapes
        raise InputError(f"cannot multiply shapes {left} and {right}")
    rows = _swap_last_axes(x) if is_columns else x
    if is_jax or any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(p)):
        y = p(rows) if is_forward else p.transpose(rows)
    else:
        try:
            y = _in_numpy(p, rows, is_forward)
        except InputError as error:
            if is_columns and str(error).startswith("row"):
                raise InputError(f"in the operand's transpose, {error}") from None
            raise
    return y.swapaxes(-1, -2) if is_columns else y


def _swap_last_axes(x: Any) -> Any:
    if isinstance(x, SparseRows):
        return SparseRows(x.ids, x.rows, x.values, x.shape[::-1])
    if scipy.sparse.issparse(x):
        return to_checked_csr(x).T
    if is_jax_sparse(x):
        x = x.to_bcoo() if hasattr(x, "to_bcoo") else x
        x = x.update_layout(n_batch=0, n_dense=0)
        return x.transpose((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))
    return x.swapaxes(-1, -2)


def _in_numpy(p: "Projection", x: Any, is_forward: bool) -> Any:
    # These load Numba, which the rest of a projection does without.
    from rp_jax.projections.inverse import project_back
    from rp_jax.projections.project import project

    rows = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
    y = project(p, rows) if is_forward else project_back(p, rows)
    return y.reshape(*x.shape[:-1], y.shape[1])

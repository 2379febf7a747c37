"""Projections with a few nonzeros in each row: those that can be fine-tuned."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rp_jax.core.blocks import BLOCK
from rp_jax.core.errors import InputError
from rp_jax.core.sparse import SparseRows
from rp_jax.projections.base import Projection
from rp_jax.projections.inputs import as_ids
from rp_jax.projections.loops import fold_blocks, matmul, planning_size

_SCATTER_COST = 64  # multiply-adds of a matrix product that take as long as one scattered add
_CHECKED_SLOTS = 2**15  # enough to meet every column of a usual k


class SparseProjection(Projection):
    """A matrix with at most `width` nonzeros in a row, which `FineTunedProjection` can train.

    For a sparse scheme of your own, subclass this and define `entries`.
    """

    def entries(self, ids: Array) -> tuple[Array, Array]:
        """The integer columns and float32 values of R[ids], each `[m, width]`.

        An empty slot has column k and value zero. Values in the same column of a row add up.
        """
        raise NotImplementedError(f"{type(self).__name__} must define entries(self, ids)")

    @functools.cached_property
    def width(self) -> int:
        """Slots in a row."""
        return self._width_of_entries()

    def _width_of_entries(self) -> int:
        columns, values = jax.eval_shape(self.entries, jax.ShapeDtypeStruct((3,), jnp.int32))
        is_matrix = columns.ndim == 2 and len(columns) == 3 and columns.shape == values.shape
        if not is_matrix or not columns.size or columns.dtype.kind not in "iu":
            raise InputError(
                f"{type(self).__name__}.entries must give integer columns and their values, each "
                f"of shape [len(ids), width]; for 3 ids it gave {columns.dtype} "
                f"{list(columns.shape)} and {values.dtype} {list(values.shape)}"
            )
        return columns.shape[1]

    def _check_definition(self) -> None:
        name, width = type(self).__name__, self._width_of_entries()
        if width != self.width:
            raise InputError(f"{name}.width is {self.width}, but its entries have {width} slots")
        ids = jnp.arange(min(self.d, max(1, _CHECKED_SLOTS // width)), dtype=jnp.int32)
        columns = np.asarray(jax.jit(type(self).entries)(self, ids)[0])
        if columns.min() < 0 or columns.max() > self.k:
            raise InputError(
                f"{name}.entries gives columns from {columns.min()} to {columns.max()}; they must "
                f"be from 0 to {self.k - 1}, or {self.k} in an empty slot"
            )
        super()._check_definition()

    @property
    def is_full(self) -> bool:
        """Whether the fine-tuned layer keeps a weight for every slot, or only for those in use."""
        return True

    @functools.cached_property
    def density(self) -> float:
        """The share of the entries that have a slot."""
        return self.width / self.k

    def rows(self, ids: Array) -> Array:
        _ = self.width  # Working it out checks what `entries` gives.
        return self.spread(*self.entries(as_ids(ids, self.d)))

    def spread(self, columns: Array, values: Array) -> Array:
        """The dense `[m, k]` rows that have these entries."""
        zeros = jnp.zeros((len(values), self.k), values.dtype)
        at = zeros.at[jnp.arange(len(values))[:, None], columns]
        return at.add(values, mode="drop", wrap_negative_indices=False)

    def multiply(self, x: Array, columns: Array, values: Array) -> Array:
        """Dense `[n, m]` rows times the matrix that has these entries."""
        n = x.shape[0]
        if not self._is_worth_scattering(planning_size(n)):
            return matmul(x, self.spread(columns, values))
        terms = x.T[:, None, :] * values[:, :, None].astype(x.dtype)
        terms = terms.reshape(columns.size, n)
        return jax.ops.segment_sum(terms, columns.ravel(), self.k, mode="drop").T

    def _is_worth_scattering(self, n: int) -> bool:
        # Writing out the rows for a product costs about as much as eight more rows of input.
        return _SCATTER_COST * self.width * n < self.k * (n + 8)

    def _block_size(self, n: int) -> int:
        if self._is_worth_scattering(n):
            return max(BLOCK // (4 * self.width * max(n, 4)), 256)
        return super()._block_size(n)

    def _dense(self, x: Array, ids: Array) -> Array:
        return self.multiply(x, *self.entries(ids))

    def _dense_transposed(self, y: Array, ids: Array) -> Array:
        if not self._is_worth_scattering(planning_size(y.shape[0])):
            return super()._dense_transposed(y, ids)
        columns, values = self.entries(ids)
        picked = y.T.at[columns].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return (picked * values[:, :, None].astype(y.dtype)).sum(axis=1).T

    def _sparse(self, x: SparseRows, out: Array) -> Array:
        def step(out: Array, start: Array, size: int) -> Array:
            rows, ids, weights = (
                lax.dynamic_slice_in_dim(a, start, size) for a in (x.rows, x.ids, x.values)
            )
            columns, values = self.entries(ids)
            terms = weights[:, None].astype(out.dtype) * values.astype(out.dtype)
            at = out.at[rows[:, None], columns]
            return at.add(terms, mode="drop", wrap_negative_indices=False)

        return fold_blocks(step, out, len(x.ids), BLOCK // self.width)

"""Sparse rows: `Csr` on the host, and the fixed-shape `SparseRows` that goes through `jit`."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse
from flax import struct
from jax import Array

from rp_jax.core.errors import InputError

MAX_DEVICE_FEATURES = 2**31 - 1
"""JAX indexes with int32 unless told otherwise, and cuts wider ids without a word."""

_PIECE = 1 << 22  # elements in one piece of a dense array while it is made sparse


class Csr(NamedTuple):
    """Compressed rows without a width, so that any id up to 2⁶³ - 1 fits. Numba takes it as is.

    Row `i` is `ids[indptr[i]:indptr[i + 1]]`. `indptr` need not start at zero, which makes a range
    of rows a view.
    """

    indptr: np.ndarray
    ids: np.ndarray
    values: np.ndarray

    @property
    def n(self) -> int:
        return len(self.indptr) - 1

    @property
    def nnz(self) -> int:
        return int(self.indptr[-1] - self.indptr[0])

    @classmethod
    def of(cls, X: Any) -> "Csr":
        """The rows of a SciPy sparse matrix or a dense `[n, d]` array, shared where possible."""
        if isinstance(X, Csr):
            return X
        if not scipy.sparse.issparse(X):
            X = np.asarray(X)
        check_real(X)
        if isinstance(X, np.ndarray):
            dtype = np.float64 if X.dtype == np.float64 else np.float32
            pieces = np.array_split(X, 1 + X.size // _PIECE)
            return cls.concatenate(
                [cls.of(scipy.sparse.csr_array(x.astype(dtype))) for x in pieces]
            )
        X = X.tocsr()
        indptr = X.indptr.astype(np.int64)
        if indptr[0] < 0 or indptr[-1] > len(X.data) or (indptr[1:] < indptr[:-1]).any():
            raise InputError("the sparse matrix is damaged: its row pointers are out of order")
        return cls(indptr, np.ascontiguousarray(X.indices), np.ascontiguousarray(X.data))

    @classmethod
    def concatenate(cls, blocks: Sequence["Csr"]) -> "Csr":
        """The blocks' rows, one after another."""
        blocks = [block.trimmed() for block in blocks]
        if len(blocks) == 1:
            return blocks[0]
        indptr = np.cumsum(np.concatenate([[0], *(np.diff(b.indptr) for b in blocks)]))
        ids = np.concatenate([b.ids for b in blocks])
        return cls(indptr, ids, np.concatenate([b.values for b in blocks]))

    def between(self, start: int, stop: int) -> "Csr":
        """A view of rows `start` to `stop`."""
        return Csr(self.indptr[start : stop + 1], self.ids, self.values)

    def trimmed(self) -> "Csr":
        """A view whose `ids` and `values` hold these rows' entries and no others."""
        first, last = self.indptr[0], self.indptr[-1]
        return Csr(self.indptr - first, self.ids[first:last], self.values[first:last])

    def spans(self, most_rows: int, most_nonzeros: int) -> Iterator[slice]:
        """Consecutive ranges of rows within both limits. A longer row gets a range to itself."""
        start = 0
        while start < self.n:
            fits = int(self.indptr.searchsorted(self.indptr[start] + most_nonzeros, "right")) - 1
            stop = max(start + 1, min(fits, start + most_rows))
            yield slice(start, stop)
            start = stop

    def row_of(self, position: int) -> int:
        """The row that holds `ids[position]`."""
        return int(self.indptr.searchsorted(position, "right")) - 1

    def to_scipy(self, d: int) -> scipy.sparse.csr_matrix:
        indptr, ids, values = self.trimmed()
        return scipy.sparse.csr_matrix((values, ids, indptr), shape=(self.n, d))


def check_real(X: Any) -> None:
    """Refuses an array that is not a matrix of real numbers."""
    if X.ndim != 2:
        raise InputError(f"expected rows of shape [n, d], got shape {list(X.shape)}")
    if X.dtype.kind not in "biuf" and X.dtype != jax.numpy.bfloat16:
        raise InputError(f"expected real numbers, got {X.dtype}")


def check_rows(X: Csr, d: int, *, first_row: int = 0) -> None:
    """Refuses ids outside [0, d) and non-finite values, which kernels would pass on in silence."""
    X = X.trimmed()
    if not X.nnz:
        return
    unsigned = X.ids.view(f"u{X.ids.itemsize}")  # so that one maximum finds negative ids too
    limit = min(d, 1 << (8 * X.ids.itemsize - 1))
    if int(unsigned.max()) >= limit:
        at = int(np.argmax(unsigned >= limit))
        cause = f"id {X.ids[at]} is outside the {d:,} features"
    elif not (finite := np.isfinite(X.values)).all():
        at = int(np.argmin(finite))
        cause = f"feature {X.ids[at]} is {X.values[at]}; NaN and infinity are not allowed"
    else:
        return
    raise InputError(f"row {first_row + X.row_of(at)}: {cause}")


def bucket(size: int, smallest: int = 256) -> int:
    """The first of `smallest`, twice that, and so on that holds `size`: few shapes to compile."""
    return smallest << max(0, (size - 1) // smallest).bit_length()


def padded(x: np.ndarray, size: int, fill: float, dtype: Any = None) -> np.ndarray:
    """`x` with its first axis filled up to `size`."""
    out = np.empty((size, *x.shape[1:]), dtype or x.dtype)
    out[: len(x)], out[len(x) :] = x, fill
    return out


@struct.dataclass
class SparseRows:
    """A batch of sparse rows, as a pytree of fixed shape.

    Entry `i` adds `values[i]` at `(rows[i], ids[i])`. Padding has row n, id d and value 0. Being
    out of range it is dropped, where padding in range would make a GPU queue on one address.

    Attributes:
        rows: int32 `[capacity]`, ascending.
        ids: int32 `[capacity]`.
        values: `[capacity]`.
        shape: `(n, d)`, static.
    """

    rows: Array
    ids: Array
    values: Array
    shape: tuple[int, int] = struct.field(pytree_node=False)

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @classmethod
    def from_scipy(
        cls, X: Any, *, d: int | None = None, capacity: int | None = None
    ) -> "SparseRows":
        """Checks and pads a SciPy sparse matrix or a dense array. No row is ever cut short.

        Args:
            X: `[n, d]` rows.
            d: The number of features, if more than `X` has columns.
            capacity: Entries to pad to. By default the next power of two, so that batches of like
                size share one compilation.
        """
        rows, d = Csr.of(X).trimmed(), np.shape(X)[1] if d is None else d
        if d > MAX_DEVICE_FEATURES:
            raise InputError(f"{d:,} features do not fit JAX's int32 ids; use rp_jax.project")
        check_rows(rows, d)
        capacity = bucket(rows.nnz) if capacity is None else capacity
        if capacity < rows.nnz:
            raise InputError(f"capacity {capacity:,} cannot hold {rows.nnz:,} nonzeros")
        if getattr(X, "dtype", None) in (np.float16, jax.numpy.bfloat16):  # SciPy holds neither.
            rows = rows._replace(values=rows.values.astype(X.dtype))
        return jax.device_put(cls.pad(rows, (rows.n, d), capacity))

    @staticmethod
    def pad(X: Csr, shape: tuple[int, int], capacity: int) -> "SparseRows":
        """Pads rows known to be valid, adding empty ones up to `shape[0]`. Stays on the host."""
        indptr, ids, values = X.trimmed()
        rows = np.repeat(np.arange(X.n, dtype=np.int32), np.diff(indptr))
        leaves: Any = (
            padded(rows, capacity, shape[0]),
            padded(ids, capacity, shape[1], np.int32),
            padded(values, capacity, 0, np.float32 if values.dtype.kind in "biu" else None),
        )
        return SparseRows(leaves[0], leaves[1], leaves[2], shape)

    def todense(self) -> Array:
        """The `[n, d]` array, for sizes that fit."""
        zeros = jax.numpy.zeros(self.shape, self.dtype)
        return zeros.at[self.rows, self.ids].add(self.values, mode="drop")


@struct.dataclass
class GroupedRows(SparseRows):
    """`SparseRows` that also list their distinct ids, which a lazy update needs.

    Attributes:
        distinct: int32, padded with d.
        inverse: int32 `[capacity]`, such that `ids == distinct[inverse]` except for padding.
    """

    distinct: Array
    inverse: Array

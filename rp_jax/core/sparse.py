"""Sparse rows: `Csr` in NumPy arrays, and the fixed-shape `SparseRows` that goes through `jit`."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from flax import struct
from jax import Array

from rp_jax.core.blocks import BLOCK
from rp_jax.core.dtypes import check_unmasked, result_dtype, to_numpy, working_dtype
from rp_jax.core.errors import InputError
from rp_jax.core.scipy_checks import find_damage, first_outside

MAX_DEVICE_FEATURES = 2**31 - 1
"""JAX indexes with int32 unless told otherwise, and cuts wider ids without a word."""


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
        if scipy.sparse.issparse(X):
            X = to_checked_csr(X)
            ids, values = np.ascontiguousarray(X.indices), np.ascontiguousarray(X.data)
            return cls(X.indptr.astype(np.int64), ids, values)
        X = to_numpy(X)
        check_real(X)
        dtype, pieces = working_dtype(X.dtype), np.array_split(X, 1 + X.size // BLOCK)
        return cls.concatenate([cls.of(scipy.sparse.csr_array(x.astype(dtype))) for x in pieces])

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

    def entry_rows(self, dtype: Any = np.intp) -> np.ndarray:
        """`[nnz]`, the row of each entry."""
        return np.repeat(np.arange(self.n, dtype=dtype), np.diff(self.indptr))

    def to_scipy(self, d: int) -> scipy.sparse.csr_matrix:
        indptr, ids, values = self.trimmed()
        return scipy.sparse.csr_matrix((values, ids, indptr), shape=(self.n, d))


def check_real(X: Any) -> None:
    """Refuses an array that is not a matrix of real numbers, or that has masked entries."""
    if X.ndim != 2:
        raise InputError(f"expected rows of shape [n, d], got shape {list(X.shape)}")
    result_dtype(X.dtype)
    check_unmasked(X)


def to_checked_csr(X: Any) -> Any:
    """`X.tocsr()` for a SciPy matrix of any format, or an `InputError` if it is malformed.

    SciPy's compiled code trusts a matrix's indices, and crashes on one that is out of range.
    A CSR matrix is returned as it is, and `X` is never changed.
    """
    check_real(X)
    if X.format == "dok":
        X = _dok_as_coo(X)
    if cause := find_damage(X):
        raise InputError(f"the sparse matrix is damaged: {cause}")
    X = X.tocsr()
    if (at := first_outside(X.indices[: X.indptr[-1]], X.shape[1])) is not None:
        row = X.indptr.searchsorted(at, "right") - 1
        raise InputError(f"row {row}: id {X.indices[at]} is outside the {X.shape[1]:,} features")
    return X


def _dok_as_coo(X: Any) -> Any:
    try:
        return X.tocoo()
    except (ValueError, OverflowError) as error:
        raise InputError(f"the sparse matrix is damaged: {error}") from None


def check_rows(X: Csr, d: int, *, first_row: int = 0) -> None:
    """Refuses ids outside [0, d) and non-finite values, which kernels would pass on in silence."""
    X = X.trimmed()
    if not X.nnz:
        return
    if (at := first_outside(X.ids, d)) is not None:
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

    Entry `i` adds `values[i]` at `(rows[i], ids[i])`, and is dropped if that is out of range.
    Padding has row n, id d and value 0; padding in range would make a GPU queue on one address.

    Attributes:
        rows: int32 `[capacity]`, in any order. Ascending rows save some products a sort.
        ids: int32 `[capacity]`.
        values: `[capacity]`.
        shape: `(n, d)`, static.
    """

    rows: Array
    ids: Array
    values: Array
    shape: tuple[int, int] = struct.field(pytree_node=False)

    def __post_init__(self) -> None:
        # On its way into `jit`, a NumPy array would lose its mask and its integers' high bits.
        for name in ("rows", "ids", "values"):
            if isinstance(array := getattr(self, name), np.ndarray):
                check_unmasked(array)
                if array.dtype.kind in "iu" and array.dtype not in (np.int8, np.int16, np.int32):
                    object.__setattr__(self, name, _narrowed(name, array))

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
        if getattr(X, "dtype", None) in (np.float16, jnp.bfloat16):  # SciPy holds neither.
            rows = rows._replace(values=rows.values.astype(X.dtype))
        return jax.device_put(cls.pad(rows, (rows.n, d), capacity))

    @staticmethod
    def pad(X: Csr, shape: tuple[int, int], capacity: int) -> "SparseRows":
        """Pads rows known to be valid, adding empty ones up to `shape[0]`. Keeps NumPy arrays."""
        _, ids, values = X.trimmed()
        rows = X.entry_rows(np.int32)
        leaves: Any = (
            padded(rows, capacity, shape[0]),
            padded(ids, capacity, shape[1], np.int32),
            padded(values, capacity, 0, np.float32 if values.dtype.kind in "biu" else None),
        )
        return SparseRows(leaves[0], leaves[1], leaves[2], shape)

    def todense(self) -> Array:
        """The `[n, d]` array, for sizes that fit."""
        x = self.with_clean_padding()
        return jnp.zeros(x.shape, x.dtype).at[x.rows, x.ids].add(x.values, mode="drop")

    def with_clean_padding(self) -> "SparseRows":
        """The same rows, with row n, id 0 and value 0 in each entry that is out of range."""
        (n, d), rows, ids = self.shape, self.rows, self.ids
        if not (rows.ndim == 1 and rows.shape == ids.shape == self.values.shape):
            shapes = [list(a.shape) for a in (rows, ids, self.values)]
            raise InputError(f"rows, ids and values must be vectors of one length, got {shapes}")
        rows, ids = rows.astype(jnp.int32), ids.astype(jnp.int32)
        is_inside = (rows >= 0) & (rows < n) & (ids >= 0) & (ids < d)
        values = jnp.where(is_inside, self.values, jnp.zeros((), self.dtype))
        return SparseRows(
            jnp.where(is_inside, rows, n), jnp.where(is_inside, ids, 0), values, (n, d)
        )


def _narrowed(name: str, integers: np.ndarray) -> np.ndarray:
    """A field of `SparseRows` in a dtype that JAX keeps as it is."""
    if name == "values":
        return integers.astype(np.float32)
    narrow = integers.astype(np.int32)
    if (is_cut := narrow != integers).any():
        raise InputError(
            f"{name} holds {integers[is_cut][0]:,}, which does not fit JAX's int32; "
            "use rp_jax.project"
        )
    return narrow


@struct.dataclass
class GroupedRows(SparseRows):
    """`SparseRows` that also list their distinct ids, which a lazy update needs.

    Attributes:
        distinct: int32, padded with d.
        inverse: int32 `[capacity]`, such that `ids == distinct[inverse]` except for padding.
    """

    distinct: Array
    inverse: Array

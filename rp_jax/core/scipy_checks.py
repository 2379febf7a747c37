"""Finding what is wrong with a SciPy sparse matrix before SciPy's compiled code reads it.

SciPy's own `check_format` covers three of the formats, and changes the matrix that it checks.
"""

import itertools
from typing import Any

import numpy as np


def first_outside(indices: np.ndarray, size: int) -> int | None:
    """The position of the first of the integers `indices` that is not in [0, size), if any."""
    if not indices.size:
        return None
    if indices.dtype.kind == "i":  # Read as unsigned, a negative index is a huge one.
        size = min(size, 1 << (8 * indices.itemsize - 1))
        indices = indices.view(indices.dtype.str.replace("i", "u"))
    return int(np.argmax(indices >= size)) if int(indices.max()) >= size else None


def find_damage(X: Any) -> str | None:
    """Why `X.tocsr()` is unsafe, or None. A CSR matrix's column indices are left unchecked."""
    if X.format == "coo":
        return _in_coordinates(X)
    if X.format == "lil":
        return _in_lists(X)
    if X.format == "dia":
        return _in_diagonals(X)
    return _in_compressed(X)


def _are_indices(*arrays: np.ndarray) -> bool:
    return all(array.ndim == 1 and array.dtype.kind in "iu" for array in arrays)


def _in_range(name: str, indices: np.ndarray, size: int) -> str | None:
    at = first_outside(indices, size)
    return None if at is None else f"{name} index {indices[at]} is outside its {size:,} {name}s"


def _in_coordinates(X: Any) -> str | None:
    if not _are_indices(X.row, X.col) or not X.row.shape == X.col.shape == X.data.shape:
        return "its indices do not match its values"
    return _in_range("row", X.row, X.shape[0]) or _in_range("column", X.col, X.shape[1])


def _in_lists(X: Any) -> str | None:
    if len(X.rows) != X.shape[0] or list(map(len, X.rows)) != list(map(len, X.data)):
        return "its indices do not match its values"
    columns = np.fromiter(itertools.chain.from_iterable(X.rows), np.int64)
    return _in_range("column", columns, X.shape[1])


def _in_diagonals(X: Any) -> str | None:
    if not _are_indices(X.offsets) or X.data.ndim != 2 or len(X.data) != len(X.offsets):
        return "its offsets do not match its diagonals"
    if len(np.unique(X.offsets)) < len(X.offsets):
        return "it lists a diagonal twice"
    return None


def _in_compressed(X: Any) -> str | None:
    """CSR, CSC and BSR: `indptr` delimits the entries of each row, column or row of blocks."""
    outer, inner = X.shape[::-1] if X.format == "csc" else X.shape
    outer_name, inner_name = ("column", "row") if X.format == "csc" else ("row", "column")
    if not _are_indices(X.indptr, X.indices) or X.data.ndim != (3 if X.format == "bsr" else 1):
        return "its indices do not match its values"
    if X.format == "bsr":
        height, width = X.data.shape[1:]
        if not height or not width or outer % height or inner % width:
            return "its blocks do not tile its shape"
        outer, inner, inner_name = outer // height, inner // width, "block column"
    indptr = X.indptr
    if len(indptr) != outer + 1:
        return f"it has {len(indptr):,} {outer_name} pointers in place of {outer + 1:,}"
    if indptr[0] != 0 or (indptr[1:] < indptr[:-1]).any():
        return f"its {outer_name} pointers are out of order"
    if not indptr[-1] <= len(X.indices) == len(X.data):
        return "its indices do not match its values"
    return None if X.format == "csr" else _in_range(inner_name, X.indices[: indptr[-1]], inner)

"""Rows from arrays: in memory, or in .npy, .npz and Matrix Market files."""

import contextlib
import hashlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from rp_jax.core.blocks import BLOCK
from rp_jax.core.errors import InputError
from rp_jax.core.sparse import Csr, check_real, check_rows, to_checked_csr
from rp_jax.cpu.selection import keep_entries
from rp_jax.data.blocks import NO_GROUP, Block, labels_as_text
from rp_jax.data.readers import matrix_market
from rp_jax.data.readers.opening import name_of, reading
from rp_jax.data.readers.options import MAX_LABELS, ReadOptions, Request

_ROWS, _LABELS, _GROUPS = ("X", "x"), ("y", "Y", "labels"), ("groups",)
_SUFFIX = re.compile(r"\.(npy|npz|mtx)(\.gz|\.bz2|\.xz|\.zst)?$", re.IGNORECASE)


class _Arrays(NamedTuple):
    X: Any
    y: np.ndarray | None = None
    groups: np.ndarray | None = None


def as_rows(X: Any, *, first_row: int = 0) -> Csr:
    """Checked float32 rows, without repeated ids or stored zeros, from SciPy or NumPy input."""
    if isinstance(X, Csr):
        return X
    if scipy.sparse.issparse(X) and not (X := to_checked_csr(X)).has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    indptr, ids, values = Csr.of(X).trimmed()
    with np.errstate(over="ignore"):  # What overflows is refused as infinite.
        rows = Csr(indptr, ids, values.astype(np.float32, copy=False))
    check_rows(rows, 2**63, first_row=first_row)
    return keep_entries(rows, rows.values != 0)


def as_labels(y: np.ndarray) -> np.ndarray:
    """One label for each row, with byte strings decoded."""
    if y.size != max(y.shape, default=1):
        raise InputError(f"expected one label a row, got shape {list(y.shape)}; if one-hot, argmax")
    return np.char.decode(y.ravel(), errors="replace") if y.dtype.kind == "S" else y.ravel()


def is_array_file(path: str) -> bool:
    return bool(_SUFFIX.search(path))


def files_beside(path: str) -> list[Path]:
    """NAME.labels.npy and NAME.groups.npy, which need not exist."""
    return [Path(_SUFFIX.sub(f".{kind}.npy", path)) for kind in ("labels", "groups")]


def array_names(path: str) -> list[str]:
    """Of the arrays in an .npz."""
    with reading(path), Path(path).open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
        return list(stored)


def has_test_part(path: str) -> bool:
    names = array_names(path) if _format_of(path) == "npz" else []
    return any(f"{name}_test" in names for name in _ROWS)


def dense_width(path: str, part: str) -> int | None:
    """The columns of a dense array, from the file's header. `None` for a sparse matrix."""
    with reading(path):
        if _format_of(path) == "mtx":
            return matrix_market.dense_width(path)
        stored = np.load(path, mmap_mode="r")
        if isinstance(stored, np.ndarray):
            return int(np.prod(stored.shape[1:]))
        with stored:
            name = _first_name(stored, _ROWS, _part_suffix(stored, part, path))
            if name is None or "format" in stored.files:
                return None
            with stored.zip.open(f"{name}.npy") as file:
                if np.lib.format.read_magic(file) == (1, 0):
                    return int(np.prod(np.lib.format.read_array_header_1_0(file)[0][1:]))
                return int(np.prod(np.lib.format.read_array_header_2_0(file)[0][1:]))


def stream_arrays(paths: Sequence[str], options: ReadOptions, request: Request) -> Iterator[Block]:
    """Yields the rows of array files in blocks. A .npy is mapped, and the others are loaded."""
    if options.keep:
        raise InputError(f"{name_of(paths)}: an array has no column {options.keep[0]!r} to keep")
    first_shape = None
    for path in paths:
        X, y, groups = _load(path, request)
        try:
            X = _as_matrix(X)
            y = _as_targets(y, X.shape[0], options) if request.need_labels else _if_any(y, X)
            shape = X.shape[1] if isinstance(X, np.ndarray) else None, y.shape[1:]
            first_shape = first_shape or shape
            if shape[0] != first_shape[0] or (request.need_labels and shape != first_shape):
                raise InputError(f"its columns or labels are not as many as {name_of(paths[0])}'s")
            groups = (
                _as_groups(groups, len(y)) if groups is not None and request.need_labels else None
            )
            yield from _blocks(X, y, groups, request.dense)
        except InputError as error:
            raise InputError(f"{name_of(path)}: {error}") from None


def _blocks(X: Any, y: np.ndarray, groups: np.ndarray | None, keep_dense: bool) -> Iterator[Block]:
    step = max(1, BLOCK * len(y) // max(X.size, 1))
    for start in range(0, len(y), step):
        rows = slice(start, start + step)
        stays = keep_dense and isinstance(X, np.ndarray)
        block = X[rows] if stays else as_rows(X[rows], first_row=start)
        yield Block(block, y[rows], None if groups is None else groups[rows])


def _as_matrix(X: Any) -> Any:
    if not X.shape or not X.shape[0]:
        raise InputError("the file has no rows")
    if scipy.sparse.issparse(X):
        return to_checked_csr(X)
    X = X.reshape(len(X), -1) if X.ndim > 2 else X
    check_real(X)
    return X


def _as_targets(y: Any, n: int, options: ReadOptions) -> np.ndarray:
    """`[n]` labels, or float32 `[n, labels]`."""
    has_several = y.ndim == 2 and len(y) == n and y.shape[1] > 1
    if y.dtype.kind not in ("biuf" if has_several else "biufUS"):
        raise InputError(f"labels of shape {list(y.shape)} cannot have the type {y.dtype}")
    if not has_several and y.size == max(y.shape, default=1):
        y = as_labels(y)
    if len(y) != n:
        raise InputError(f"{n:,} rows but {len(y):,} labels")
    if y.ndim > 2 or y.size > n * MAX_LABELS:
        raise InputError(
            f"expected labels of shape [n] or [n, at most {MAX_LABELS:,}], got {list(y.shape)}"
        )
    if options.label_names and y.shape[1:] != (len(options.label_names),):
        raise InputError(
            f"training had {len(options.label_names):,} labels a row, and this has {y.size // n:,}"
        )
    if has_several:
        return y.astype(np.float32)
    return labels_as_text(y) if options.text_labels else y


def _if_any(y: np.ndarray | None, X: Any) -> np.ndarray:
    """Labels that nobody needs: one for each row if the file has that, and otherwise NaN."""
    if y is not None and y.size == X.shape[0] == max(y.shape, default=1):
        return as_labels(y)
    return np.full(X.shape[0], np.nan)


def _as_groups(groups: np.ndarray, n: int) -> np.ndarray:
    """int64 `[n]`. Names are hashed, so that they mean the same in every part file."""
    if groups.size != n:
        raise InputError(f"{n:,} rows but {groups.size:,} groups; give each row its group")
    if groups.dtype.kind in "biu":
        return groups.ravel().astype(np.int64)
    names, places = np.unique(labels_as_text(as_labels(groups)), return_inverse=True)
    return np.array([_group_number(name) for name in names.tolist()], np.int64)[places]


def _group_number(name: str) -> int:
    if not name:
        return NO_GROUP
    if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name):
        return int(name)
    digest = hashlib.blake2b(name.encode(errors="backslashreplace"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _format_of(path: str) -> str:
    found = _SUFFIX.search(path)
    if found and found[2] and found[1].lower() != "mtx":
        raise InputError(f"{name_of(path)}: decompress it first, so that NumPy can seek in it")
    return found[1].lower() if found else ""


def _load(path: str, request: Request) -> _Arrays:
    labels_file, groups_file = files_beside(path)
    with reading(path), contextlib.ExitStack() as stack:
        is_text = _format_of(path) == "mtx"
        X = matrix_market.load(path) if is_text else np.load(path, mmap_mode="r")
        stored, suffix = None, ""
        if isinstance(X, np.lib.npyio.NpzFile):
            stored = stack.enter_context(X)
            suffix = _part_suffix(stored, request.part, path)
            X = _rows_in(stored, suffix, path, request.part)
        if not request.need_labels:
            with contextlib.suppress(InputError, ValueError):  # such as labels that are pickled
                return _Arrays(X, _array_for(stored, _LABELS, suffix, labels_file))
            return _Arrays(X)
        y = _array_for(stored, _LABELS, suffix, labels_file)
        groups = _array_for(stored, _GROUPS, suffix, groups_file)
        if groups is None and suffix == "_train":  # Only the training rows need groups.
            groups = _array_for(stored, _GROUPS, "", groups_file)
    if y is None:
        where = f"as y{suffix} in it" if suffix else f"in it, or as {name_of(labels_file)}"
        raise InputError(f"{name_of(path)}: no {request.part} labels; save them {where}")
    return _Arrays(X, y, groups)


def _rows_in(stored: Any, suffix: str, path: str, part: str) -> Any:
    if "format" in stored.files:
        return scipy.sparse.load_npz(path)
    if name := _first_name(stored, _ROWS, suffix):
        return stored[name]
    found = ", ".join(stored.files)
    raise InputError(f"{name_of(path)}: expected X or x_{part or 'train'}, found {found}")


def _array_for(stored: Any, names: tuple[str, ...], suffix: str, beside: Path) -> np.ndarray | None:
    """From the archive, if there is one, or else from the file beside rows of a single part."""
    if stored is not None and (name := _first_name(stored, names, suffix)):
        return stored[name]
    with reading(str(beside)):
        return np.asarray(np.load(beside)) if beside.exists() and not suffix else None


def _part_suffix(stored: Any, part: str, path: str) -> str:
    """What the names of the wanted rows and their labels end with."""
    found = [end for end in ("", "_train", "_test") if _first_name(stored, _ROWS, end)]
    if part:
        return f"_{part}" if f"_{part}" in found else ""
    if len(found) > 1:
        raise InputError(
            f"{name_of(path)} holds training and test rows; save each to a file of its own"
        )
    return found[0] if found else ""


def _first_name(stored: Any, names: tuple[str, ...], suffix: str) -> str | None:
    return next((name + suffix for name in names if name + suffix in stored.files), None)

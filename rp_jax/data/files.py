"""A user's rows, from a file in any format we read or from an array."""

import functools
import os
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from rp_jax.core.errors import InputError
from rp_jax.core.sparse import Csr, check_real, check_rows
from rp_jax.cpu.selection import keep_entries
from rp_jax.data.cache import cached
from rp_jax.data.dataset import Dataset, Examples
from rp_jax.data.readers.libsvm import Block, joined, reading, stream_libsvm
from rp_jax.data.view import View

_BLOCK_NUMBERS = 1 << 22
_ROWS, _LABELS = ("X", "x"), ("y", "Y", "labels")


def as_rows(X: Any, *, first_row: int = 0) -> Csr:
    """Checked float32 rows, without repeated ids or stored zeros, from SciPy or NumPy input."""
    if isinstance(X, Csr):
        return X
    if scipy.sparse.issparse(X) and not (X := X.tocsr()).has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    indptr, ids, values = Csr.of(X).trimmed()
    with np.errstate(over="ignore"):  # What overflows is refused as infinite.
        rows = Csr(indptr, ids, values.astype(np.float32, copy=False))
    check_rows(rows, 2**63, first_row=first_row)
    return keep_entries(rows, rows.values != 0)


def stream(
    path: str, *, need_labels: bool, part: str = "test", dense: bool = False
) -> Iterator[Block]:
    """Yields the rows of LIBSVM text, a .npy or a .npz file in blocks, with NaN for missing labels.

    A .npz holds a SciPy matrix or `X`, with `y`; or `x_train`, `y_train`, `x_test` and `y_test`, of
    which `part` picks two, or refuses to if empty.
    Without `y`, the labels are in NAME.labels.npy beside the file.
    With `dense`, blocks of a dense array stay as they are, unchecked.
    """
    if not _is_array(path):
        yield from stream_libsvm(path, need_labels=need_labels)
        return
    X, y = _arrays(Path(path), part)
    if y is None and need_labels:
        raise InputError(
            f"{path}: no {part} labels; save them in it, or as {_labels_beside(Path(path))}"
        )
    try:
        check_real(X)
        if not X.shape[0]:
            raise InputError("the file has no rows")
        y = np.full(X.shape[0], np.nan) if y is None else as_labels(y)
        if len(y) != X.shape[0]:
            raise InputError(f"{X.shape[0]:,} rows but {len(y):,} labels")
        step = max(1, _BLOCK_NUMBERS * len(y) // max(X.size, 1))
        for start in range(0, len(y), step):
            rows = X[start : start + step]
            keep = dense and isinstance(X, np.ndarray)
            yield rows if keep else as_rows(rows, first_row=start), y[start : start + step]
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def as_labels(y: np.ndarray) -> np.ndarray:
    """One label for each row, with byte strings decoded."""
    if y.size != max(y.shape, default=1):
        raise InputError(f"expected one label a row, got shape {list(y.shape)}; if one-hot, argmax")
    return np.char.decode(y.ravel(), errors="replace") if y.dtype.kind == "S" else y.ravel()


def files_read(path: str) -> list[Path]:
    """All that `stream` may open."""
    return [] if path == "-" else [Path(path), _labels_beside(Path(path))]


def _labels_beside(path: Path) -> Path:
    return path.with_suffix(".labels.npy")


def _arrays(path: Path, part: str) -> tuple[Any, np.ndarray | None]:
    X: Any
    with reading(str(path)):
        stored = np.load(path, mmap_mode="r")
        if isinstance(stored, np.ndarray):
            X, y, suffix = stored, None, ""
        else:
            with stored:
                suffix = _suffix(stored, part, path)
                X, y = (_first_of(stored, names, suffix) for names in (_ROWS, _LABELS))
                if "format" in stored:
                    X = scipy.sparse.load_npz(path).tocsr()
                elif X is None:
                    raise InputError(
                        f"{path}: expected X or x_{part or 'train'}, found {', '.join(stored)}"
                    )
        if y is None and not suffix and _labels_beside(path).exists():
            y = np.load(_labels_beside(path))
    return (X.reshape(len(X), -1) if X.ndim > 2 else X), y


def _suffix(stored: Any, part: str, path: Path) -> str:
    """What the names of the wanted rows and their labels end with."""
    found = [end for end in ("", "_train", "_test") if any(x + end in stored for x in _ROWS)]
    if not part and len(found) > 1:
        raise InputError(f"{path} holds training and test rows; save each to a file of its own")
    return f"_{part}" if f"_{part}" in found else found[0] if found and not part else ""


def _first_of(stored: Any, names: tuple[str, ...], suffix: str) -> np.ndarray | None:
    return next((stored[name + suffix] for name in names if name + suffix in stored), None)


def read(path: str | os.PathLike[str], part: str = "test") -> Examples:
    """All the labelled rows of a file, through the cache."""
    name = str(path)
    parse = functools.partial(stream, name, need_labels=True, part=part)
    X, y = cached(files_read(name), part if _is_array(name) else "", parse)
    return Examples(View(X), y, name)


def _is_array(path: str) -> bool:
    return Path(path).suffix.lower() in (".npy", ".npz")


def own_files(train: str, test: str) -> Dataset:
    """A training file and, if `test` is not empty or the first holds one, a test set."""
    examples = read(train, "train")
    if not test and Path(train).suffix.lower() == ".npz":
        with zipfile.ZipFile(train) as archive:
            test = train if {f"{x}_test.npy" for x in _ROWS} & set(archive.namelist()) else ""
    return Dataset(examples, read(test) if test else None)


def merge_small_blocks(blocks: Iterable[Block], nonzeros: int = 1 << 21) -> Iterator[Block]:
    """Small sparse blocks joined until they hold `nonzeros`, since large ones project faster."""
    held: list[Block] = []
    for block in blocks:
        held.append(block)
        if not isinstance(block[0], Csr) or sum(X.nnz + X.n for X, _ in held) >= nonzeros:
            yield held[0] if len(held) == 1 else joined(held)
            held = []
    if held:
        yield joined(held)

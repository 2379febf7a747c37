"""Finding columns that give the label away, such as one that is filled in after the outcome."""

from collections.abc import Iterator

import numpy as np
import scipy.sparse

from rp_jax.core.sparse import Csr
from rp_jax.cpu.selection import take_rows
from rp_jax.data.features.schema import PART_SHIFT, Schema

_SAMPLE_ROWS = 4_000
_SAMPLE_NONZEROS = 2_000_000
_FEWEST_ROWS = 40
_MOST_CLASSES = 200
_ERROR_LEFT = 0.05  # of the squared error of always predicting the mean
_FEWEST_EXCEPTIONS = 5  # rows outside the largest class; fewer can be told apart by luck


def find_giveaway_columns(schema: Schema, X: Csr, y: np.ndarray) -> list[str]:
    """The columns that alone predict the label almost perfectly on rows that were held out.

    Each half of a sample predicts the other: by the mean label of the same category, or by the
    label of the nearest number. Text is not examined, since predicting from it is the task.

    Args:
        schema: What made `X`.
        X: Rows of features, or a sample of them.
        y: `[n]` classes or numbers, or `[n, labels]` with NaN for unknown. With several labels, it
            is enough to give one of them away.
    """
    size = min(_SAMPLE_ROWS, max(200, _SAMPLE_NONZEROS * X.n // max(X.nnz, 1)))
    rows = np.random.default_rng(0).permutation(X.n)[:size]
    if len(rows) < _FEWEST_ROWS:
        return []
    sample = take_rows(X, rows)
    targets = list(_targets(np.asarray(y)[rows]))
    found = []
    for index, values in _single_values(schema, sample):
        name, kind = schema.parts[index]
        if name not in found and any(
            _predicts(values[known], target, by_nearest=kind == "number")
            for known, target in targets
        ):
            found.append(name)
    return found


def _targets(y: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The rows where each target is known, and its `[rows, outputs]` values there."""
    for labels in y.reshape(len(y), -1).T:
        known = np.flatnonzero(~np.isnan(labels) if labels.dtype.kind == "f" else labels != "")
        classes, codes, counts = np.unique(labels[known], return_inverse=True, return_counts=True)
        if len(known) < _FEWEST_ROWS or len(known) - counts.max() < _FEWEST_EXCEPTIONS:
            continue
        if labels.dtype.kind in "fiu" and len(classes) > 2:
            # Ranks, so that a few huge values do not decide.
            yield known, (np.cumsum(counts) - counts / 2)[codes, None]
        elif len(classes) <= _MOST_CLASSES:
            yield known, np.eye(len(classes))[codes]


def _single_values(schema: Schema, X: Csr) -> Iterator[tuple[int, np.ndarray]]:
    """The index of each part that has at most one entry a row, and that entry's id or value."""
    parts = X.ids >> PART_SHIFT
    entries = scipy.sparse.csr_array((np.arange(X.nnz), parts, X.indptr), (X.n, len(schema.parts)))
    by_part = entries.tocsc()
    for index, (_, kind) in enumerate(schema.parts):
        if kind in ("number", "bin", "missing", "category"):
            span = slice(by_part.indptr[index], by_part.indptr[index + 1])
            source = X.values if kind in ("number", "missing") else X.ids
            values = np.zeros(X.n, source.dtype)
            values[by_part.indices[span]] = source[by_part.data[span]]
            yield index, values


def _predicts(values: np.ndarray, target: np.ndarray, *, by_nearest: bool) -> bool:
    halves = slice(0, None, 2), slice(1, None, 2)
    error = 0.0
    for fitted, held_out in (halves, halves[::-1]):
        keys, which, counts = np.unique(values[fitted], return_inverse=True, return_counts=True)
        sums = scipy.sparse.csr_array((np.ones(len(which)), (which, np.arange(len(which)))))
        means = sums @ target[fitted] / counts[:, None]
        if by_nearest:
            predicted = means[np.searchsorted((keys[1:] + keys[:-1]) / 2, values[held_out])]
        else:
            at = np.minimum(np.searchsorted(keys, values[held_out]), len(keys) - 1)
            is_seen = keys[at] == values[held_out]
            predicted = np.where(is_seen[:, None], means[at], target[fitted].mean(axis=0))
        error += np.square(predicted - target[held_out]).sum()
    return bool(error <= _ERROR_LEFT * np.square(target - target.mean(axis=0)).sum())

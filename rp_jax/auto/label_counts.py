"""What the labels were for each category, and for each pair of categories, in a table.

Columns of ids often matter in pairs, such as a user and an app, and most pairs are too rare to
learn weights for. Counting their labels needs no learning. A small network then works out how far
to trust each count. A training row is described by the counts of other folds' rows, so that it
never sees its own label.
"""

import dataclasses
import functools

import numpy as np
import scipy.sparse

from rp_jax.auto.rows import Rows
from rp_jax.core.sparse import Csr
from rp_jax.data.features.schema import PART_SHIFT, Schema
from rp_jax.data.ids import Vocabulary, distinct_ids
from rp_jax.training.tasks import Number, Task

_SMOOTHING = 1.0, 10.0  # rows of the base rate that are added to every count
_FOLDS = 16
_MOST_COLUMNS = 16
_MOST_INPUTS = 1 << 27  # numbers for all training rows together
_MOST_INPUTS_A_ROW = 1024
_MANY_VALUES = 50  # Unless some column has this many, the network can learn every pair itself.


def choose_columns(
    schema: Schema | None, vocabulary: Vocabulary, task: Task, rows: int
) -> np.ndarray | None:
    """For each feature, its place among the columns to count, or -1. `None` if that would not pay.

    A column of numbers is counted by its bins. Where there are too many columns, those with the
    most values are taken.
    """
    if schema is None:
        return None
    part = vocabulary.ids >> PART_SHIFT
    values = np.bincount(part, minlength=len(schema.parts))
    by_column = {
        column: index
        for wanted in ("bin", "category")
        for index, (column, kind) in enumerate(schema.parts)
        if kind == wanted and values[index] > 1
    }
    parts = sorted(by_column.values(), key=lambda index: -values[index])[:_MOST_COLUMNS]
    most = min(_MOST_INPUTS_A_ROW, _MOST_INPUTS // rows)
    while input_width(len(parts), task.outputs) > most:
        parts.pop()
    if len(parts) < 2 or values[parts[0]] < _MANY_VALUES:
        return None
    place = np.full(len(values), -1, np.int8)
    place[parts] = np.arange(len(parts))
    return place[part]


def input_width(columns: int, outputs: int) -> int:
    """How many numbers describe a row."""
    return columns * (columns + 1) // 2 * (1 + len(_SMOOTHING) * outputs)


@dataclasses.dataclass(frozen=True, eq=False)
class LabelCounts:
    """The counts of some training rows.

    Attributes:
        columns: As `choose_columns` gives them.
        keys: One for each pair of features that was seen, a feature with itself included.
        totals: `[keys + 1, 1 + outputs]`: the rows with that key, then the sums of their labels.
            The last row is zeros, for pairs that were not seen.
        base_rate: The mean of each label.
    """

    columns: np.ndarray
    keys: np.ndarray
    totals: np.ndarray
    base_rate: np.ndarray

    @classmethod
    def fit(cls, task: Task, rows: Rows, columns: np.ndarray) -> tuple["LabelCounts", np.ndarray]:
        """The counts, and the `[n, inputs]` that describe these same rows out of fold."""
        row_keys = np.concatenate([_pair_keys(X, columns) for _, X in rows.numbered.blocks()])
        keys, places = distinct_ids(row_keys.ravel())
        places = places.reshape(row_keys.shape)
        labels = task.as_columns(rows.targets)
        is_known = ~np.isnan(labels)
        base_rate = (np.nansum(labels, axis=0) + 0.5) / (is_known.sum(axis=0) + 1)
        base_rate = base_rate.astype(np.float32)
        terms = np.c_[np.ones(len(rows), np.float32), np.where(is_known, labels, base_rate)]

        def totals_of(which: np.ndarray | slice) -> np.ndarray:
            chosen, pairs = places[which], row_keys.shape[-1]
            entries = np.ones(chosen.size, "f4"), chosen.ravel(), pairs * np.arange(len(chosen) + 1)
            has_key = scipy.sparse.csr_array(entries, (len(chosen), len(keys) + 1))
            return has_key.T @ terms[which]

        counts = cls(columns, keys, totals_of(slice(None)), base_rate)
        inputs = np.empty((len(rows), counts.width), np.float32)
        fold = np.random.default_rng(0).integers(_FOLDS, size=rows.groups.max() + 1)[rows.groups]
        for number in range(_FOLDS):
            own = np.flatnonzero(fold == number)
            others = (counts.totals - totals_of(own))[places[own]]
            inputs[own] = counts._inputs(task, others)
        return counts, inputs

    @property
    def width(self) -> int:
        return input_width(int(self.columns.max()) + 1, len(self.base_rate))

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.keys)

    def describe(self, task: Task, X: Csr) -> np.ndarray:
        """`[n, inputs]` for new rows whose ids are numbered as training's were."""
        keys = _pair_keys(X, self.columns)
        places = self._vocabulary.numbers(keys.ravel()).reshape(keys.shape)
        return self._inputs(task, self.totals[places])

    def _inputs(self, task: Task, totals: np.ndarray) -> np.ndarray:
        """From `[n, pairs, 1 + outputs]` totals to the log count and the smoothed mean labels."""
        seen, sums = totals[..., :1], totals[..., 1:]
        inputs = [np.log1p(seen) / 3 - 0.5]
        for smoothing in _SMOOTHING:
            mean = (sums + smoothing * self.base_rate) / (seen + smoothing)
            is_number = isinstance(task, Number)
            inputs.append(mean if is_number else _logit(mean) - _logit(self.base_rate))
        return np.concatenate(inputs, axis=2).reshape(len(totals), self.width)


def _logit(p: np.ndarray) -> np.ndarray:
    p = np.clip(p, 1e-4, 1 - 1e-4)
    return np.log(p / (1 - p))


def _pair_keys(X: Csr, columns: np.ndarray) -> np.ndarray:
    """int64 `[n, pairs]`. A category that training never saw has a number that no feature has."""
    X, count = X.trimmed(), int(columns.max()) + 1
    values = np.tile(len(columns) + np.arange(count), (X.n, 1))
    column = columns[X.ids]
    rows = X.entry_rows()
    values[rows[column >= 0], column[column >= 0]] = X.ids[column >= 0]
    first, second = np.triu_indices(count)
    return values[:, first] * (len(columns) + count) + values[:, second]

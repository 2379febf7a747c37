"""Finding rows that are copies of one another.

A copy on each side of a validation split rewards a model for learning rows by heart. But rows of a
few common values, such as three yes/no answers, agree by chance, and new rows will do the same.
Holding such a row out with all its like would test what the model is never asked. So rows count as
copies only if their values are too unusual for that.
"""

import hashlib
from collections.abc import Callable

import numpy as np

from rp_jax.core.sparse import Csr
from rp_jax.data.dataset import Examples
from rp_jax.data.features.schema import PART_SHIFT, Schema
from rp_jax.data.view import View

_SAMPLE_NONZEROS = 1 << 21  # from which the frequencies of values are estimated
_LONGEST_BY_CHANCE = 100  # nonzeros
_FEWEST_EXPECTED = 0.5  # times that chance must give a row, for its repeats to be put down to it
_FEW_DISTINCT, _OFTEN = 20, 10  # rows, and repeats of one
_MARGIN = 30  # Features that go together make chance seem rarer than it is.


def content_keys(examples: Examples, schema: Schema | None = None, strata: int = 1) -> np.ndarray:
    """A uint64 for each row, which its copies share. A row that agrees by chance has its own.

    Args:
        examples: The rows.
        schema: If they come from a table.
        strata: How many classes a split must keep. With no more distinct rows than that, none
            could be held out with its copies.
    """
    X = examples.X
    if examples.is_images:
        digests = (hashlib.blake2b(image.tobytes(), digest_size=8).digest() for image in X)
        return np.frombuffer(b"".join(digests), np.uint64)
    keys = np.concatenate([_row_sums(block, _entry_hashes(block)) for _, block in X.blocks()])
    _, first, which, repeats = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    # Where the same few rows come again and again, new rows will be those too.
    is_chance = (repeats >= _OFTEN) & (len(first) <= _FEW_DISTINCT) | (len(first) <= strata)
    doubtful = np.flatnonzero((repeats > 1) & ~is_chance & (X.lengths(first) <= _LONGEST_BY_CHANCE))
    if len(doubtful):
        expected = _expected_repeats(X, first[doubtful], schema)
        is_chance[doubtful] = expected > np.maximum(_FEWEST_EXPECTED, repeats[doubtful] / _MARGIN)
    return np.where(is_chance[which], keys + _mixed(np.arange(len(keys), dtype=np.uint64)), keys)


def joint_keys(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    """A uint64 for each pair of a uint64 key and an unsigned number."""
    return keys * np.uint64(0x9E3779B97F4A7C15) + others


def _expected_repeats(X: View, rows: np.ndarray, schema: Schema | None) -> np.ndarray:
    """How often chance alone would give each of `rows`."""
    sample = X[:: max(1, X.nnz // _SAMPLE_NONZEROS)]
    log_chance = _log_chance_in_table(sample, schema) if schema else _log_chance_in_matrix(sample)
    logs = [log_chance(block) for _, block in X.subset(rows).blocks()]
    return len(X) * np.exp(np.concatenate(logs))


def _log_chance_in_matrix(sample: Csr) -> Callable[[Csr], np.ndarray]:
    """From rows to the log-probability of each, if features were independent of one another."""
    share_with_entry = _shares(_entry_hashes(sample), sample.n)
    share_with_id = _shares(sample.ids, sample.n)

    def log_absent(ids: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(1 - share_with_id(ids), 1 / sample.n))

    # A row's zeros are values too. Start from a row of zeros, and swap in each nonzero.
    all_absent = log_absent(np.unique(sample.ids)).sum()
    return lambda X: (
        all_absent + _row_sums(X, np.log(share_with_entry(_entry_hashes(X))) - log_absent(X.ids))
    )


def _log_chance_in_table(sample: Csr, schema: Schema) -> Callable[[Csr], np.ndarray]:
    """The same if a table's columns were independent, and so were the pieces of a text.

    Any other cell's features all say the same, so it is as rare as the rarest of them.
    """
    share_with_entry = _shares(_entry_hashes(sample), sample.n)
    columns = schema.used_columns
    column_of_part = np.repeat(np.arange(len(columns)), [len(column.parts) for column in columns])
    is_text = np.array(["characters" in column.parts for column in columns])

    def log_chance(X: Csr) -> np.ndarray:
        rows = X.entry_rows()
        column = column_of_part[X.ids >> PART_SHIFT]
        logs = np.log(share_with_entry(_entry_hashes(X)))
        by_cell = np.zeros((X.n, len(columns)))
        np.minimum.at(by_cell, (rows, column), logs * ~is_text[column])
        return by_cell.sum(axis=1) + _row_sums(X, logs * is_text[column])

    return log_chance


def _shares(keys: np.ndarray, rows: int) -> Callable[[np.ndarray], np.ndarray]:
    """From a key to the share of a sample's `rows` that have it. An unseen key counts as once."""
    distinct, counts = np.unique(keys, return_counts=True)

    def share(wanted: np.ndarray) -> np.ndarray:
        at = distinct.searchsorted(wanted)
        is_seen = at < distinct.searchsorted(wanted, "right")
        return np.where(is_seen, np.r_[counts, 1][at], 1) / rows

    return share


def _mixed(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer, in which every bit of a uint64 affects every other."""
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)


def _entry_hashes(X: Csr) -> np.ndarray:
    return _mixed(joint_keys(X.ids.astype(np.uint64), X.values.view("u4")))


def _row_sums(X: Csr, terms: np.ndarray) -> np.ndarray:
    return np.diff(np.concatenate([np.zeros(1, terms.dtype), np.cumsum(terms)])[X.indptr])

"""Finding rows that are copies of one another.

A copy on each side of a validation split rewards a model for learning rows by heart. But rows of a
few common values, such as three yes/no answers, agree by chance, and new rows will do the same.
Holding such a row out with all its like would test what the model is never asked. So rows count as
copies only if their values are too unusual for that.
"""

import hashlib

import numpy as np

from rp_jax.core.sparse import Csr
from rp_jax.data.dataset import Examples
from rp_jax.data.features.schema import PART_SHIFT
from rp_jax.data.ids import distinct_ids

_SAMPLE_NONZEROS = 1 << 21  # from which the frequencies of values are estimated
_LONGEST_BY_CHANCE = 100  # nonzeros


def content_keys(examples: Examples) -> np.ndarray:
    """A uint64 for each row, which its copies share. A row that agrees by chance has its own."""
    X = examples.X
    if examples.is_images:
        digests = (hashlib.blake2b(image.tobytes(), digest_size=8).digest() for image in X)
        return np.frombuffer(b"".join(digests), np.uint64)
    keys = np.concatenate([_row_sums(block, _entry_hashes(block)) for _, block in X.blocks()])
    _, first, which, repeats = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    repeated = np.flatnonzero((repeats > 1) & (X.lengths(first) <= _LONGEST_BY_CHANCE))
    if not len(repeated):
        return keys
    is_chance = np.zeros(len(first), bool)
    # Features that go together make chance seem rarer than it is, hence the wide margin.
    is_chance[repeated] = _expected_repeats(examples, first[repeated]) > repeats[repeated] / 30
    return np.where(is_chance[which], keys + _mixed(np.arange(len(keys), dtype=np.uint64)), keys)


def _expected_repeats(examples: Examples, rows: np.ndarray) -> np.ndarray:
    """How often each of `rows` would occur if its features were independent of one another."""
    X = examples.X
    sample = X[:: max(1, X.nnz // _SAMPLE_NONZEROS)]
    seen, numbers = distinct_ids(_entry_hashes(sample).view(np.int64) & (2**63 - 1))
    if not len(seen):
        return np.full(len(rows), np.inf)
    order, counts = np.argsort(seen), np.bincount(numbers)
    expected = []
    for _, block in X.subset(rows).blocks():
        entries = _entry_hashes(block).view(np.int64) & (2**63 - 1)
        at = order[np.minimum(seen.searchsorted(entries, sorter=order), len(seen) - 1)]
        frequency = np.where(seen[at] == entries, counts[at], 1) / sample.n
        # A table gives a column several features that say the same. They have the same frequency
        # in the row, and count once.
        log_frequency = np.log(frequency)
        log_frequency[1:][(np.diff(frequency) == 0) & (np.diff(block.ids >> PART_SHIFT) == 1)] = 0
        expected.append(len(X) * np.exp(_row_sums(block, log_frequency)))
    return np.concatenate(expected)


def _mixed(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer, in which every bit of a uint64 affects every other."""
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)


def _entry_hashes(X: Csr) -> np.ndarray:
    return _mixed(X.ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + X.values.view("u4"))


def _row_sums(X: Csr, terms: np.ndarray) -> np.ndarray:
    return np.diff(np.concatenate([np.zeros(1, terms.dtype), np.cumsum(terms)])[X.indptr])

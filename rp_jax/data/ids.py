"""Numbering the distinct ids of sparse rows, with a hash table. Memory follows the ids seen."""

import functools
from collections.abc import Iterable

import numpy as np

from rp_jax.core.sparse import Csr, padded
from rp_jax.cpu.lanes import inline
from rp_jax.cpu.runtime import cpu_kernel
from rp_jax.cpu.selection import keep_entries

_NO_IDS = np.zeros(0, np.int64)
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ divided by the golden ratio


@inline
def _slot(table: np.ndarray, distinct: np.ndarray, feature: int) -> np.intp:
    """Where `feature` is in the table, or the empty slot where it would go."""
    # A product carries bits only upward, so fold the high half down and multiply again. Otherwise
    # ids that differ only in their high bits would all start from a few slots.
    mixed = np.uint64(feature) * _ODD_MULTIPLIER
    mixed = (mixed ^ (mixed >> np.uint64(32))) * _ODD_MULTIPLIER
    at = np.intp(mixed >> np.uint64(32)) & (len(table) - 1)
    while table[at] >= 0 and distinct[table[at]] != feature:
        at = (at + 1) & (len(table) - 1)
    return at


@cpu_kernel
def _new_table(distinct: np.ndarray, capacity: int) -> np.ndarray:
    """Slots that hold places in `distinct`, or -1. With `capacity` ids, at most half are full."""
    size = 16
    while size < 2 * capacity:
        size *= 2
    table = np.full(size, -1, np.int32)
    for number in range(len(distinct)):
        table[_slot(table, distinct, distinct[number])] = number
    return table


@cpu_kernel
def _extend(
    table: np.ndarray, distinct: np.ndarray, count: int, ids: np.ndarray
) -> tuple[np.ndarray, int, np.ndarray]:
    """Appends new `ids` to the first `count` of `distinct`, which must have room for them all.

    Returns the table, the count, and each id's number.
    """
    numbers = np.empty(len(ids), np.int32)
    for i, feature in enumerate(ids):
        at = _slot(table, distinct, feature)
        numbers[i] = table[at]
        if table[at] < 0:
            numbers[i] = table[at] = count
            distinct[count] = feature
            count += 1
            if 2 * count > len(table):
                table = _new_table(distinct[:count], 2 * count)
    return table, count, numbers


def distinct_ids(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique(ids, return_inverse=True)`, but in order of first appearance."""
    distinct = np.empty(len(ids), np.int64)
    _, count, numbers = _extend(_new_table(_NO_IDS, min(len(ids), 1 << 16)), distinct, 0, ids)
    return distinct[:count].copy(), numbers


@cpu_kernel
def _numbers(table: np.ndarray, distinct: np.ndarray, ids: np.ndarray) -> np.ndarray:
    numbers = np.empty(len(ids), np.int32)
    for i, feature in enumerate(ids):
        numbers[i] = table[_slot(table, distinct, feature)]
    return numbers


class Vocabulary:
    """The ids that training saw. `ids[j]` is the id of feature j."""

    def __init__(self, ids: np.ndarray) -> None:
        self.ids = ids

    @classmethod
    def of(cls, blocks: Iterable[Csr]) -> "Vocabulary":
        table, distinct, count = _new_table(_NO_IDS, 0), _NO_IDS, 0
        for X in blocks:
            if count + X.nnz > len(distinct):
                distinct = padded(distinct[:count], 2 * count + X.nnz, 0)
            table, count, _ = _extend(table, distinct, count, X.trimmed().ids)
        return cls(distinct[:count].copy())

    def __len__(self) -> int:
        return len(self.ids)

    @functools.cached_property
    def _table(self) -> np.ndarray:
        return _new_table(self.ids, len(self.ids))

    def numbers(self, ids: np.ndarray) -> np.ndarray:
        """Each id's place in `self.ids`, or -1."""
        return _numbers(self._table, self.ids, ids)

    def encode(self, X: Csr) -> Csr:
        """X with ids numbered from zero. Unseen ids add only noise, so they are dropped."""
        indptr, ids, values = X.trimmed()
        numbers = self.numbers(ids)
        return keep_entries(Csr(indptr, numbers, values), numbers >= 0)

"""The blocks of rows that readers yield, and joining them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rp_jax.core.sparse import Csr

NO_GROUP = -(2**63)
"""In a block's `groups`, a row that belongs to no group."""


class Block(NamedTuple):
    """Consecutive rows of a file.

    Attributes:
        X: Sparse rows as a `Csr`, or a dense array whose first axis is the rows.
        y: `[n]` labels, where NaN or "" is no label, or `[n, labels]` with NaN for unknown.
        groups: int64 `[n]`. The rows of one group must stay on one side of a split.
        kept: For each column that the user asked to keep, every row's text.
    """

    X: Any
    y: np.ndarray
    groups: np.ndarray | None = None
    kept: Mapping[str, Sequence[str]] | None = None


def joined(blocks: Sequence[Block]) -> Block:
    """Blocks of sparse rows as one."""
    if len(blocks) == 1:
        return blocks[0]
    kept = {
        column: [text for block in blocks for text in (block.kept or {})[column]]
        for column in blocks[0].kept or ()
    }
    X = Csr.concatenate([block.X for block in blocks])
    return Block(X, joined_labels(blocks), joined_groups(blocks), kept or None)


def joined_labels(blocks: Sequence[Block]) -> np.ndarray:
    """The blocks' labels. If any are text, all become text."""
    labels = [block.y for block in blocks]
    if any(is_text(y) for y in labels):
        labels = [labels_as_text(y) for y in labels]
    return np.concatenate(labels)


def joined_groups(blocks: Sequence[Block]) -> np.ndarray | None:
    if all(block.groups is None for block in blocks):
        return None
    return np.concatenate(
        [np.full(len(b.y), NO_GROUP) if b.groups is None else b.groups for b in blocks]
    )


def is_text(y: np.ndarray) -> bool:
    return y.dtype.kind in "UO"


def labels_as_text(y: np.ndarray) -> np.ndarray:
    """`[n]` labels as strings. A whole number has no point, and NaN becomes ""."""
    if is_text(y):
        return y
    distinct, places = np.unique(y, return_inverse=True)
    return np.array([_as_text(label) for label in distinct.tolist()], str)[places]


def _as_text(label: object) -> str:
    if not isinstance(label, float):
        return str(label)
    return "" if np.isnan(label) else str(label + 0.0).removesuffix(".0")  # The sum turns -0 to 0.


def merge_small_blocks(blocks: Iterable[Block], nonzeros: int = 1 << 21) -> Iterator[Block]:
    """Small sparse blocks joined until they hold `nonzeros`, since large ones project faster."""
    held: list[Block] = []
    size = 0
    for block in blocks:
        is_sparse = isinstance(block.X, Csr)
        if is_sparse:
            held.append(block)
            size += block.X.nnz + block.y.size
        if held and (size >= nonzeros or not is_sparse):
            yield joined(held)
            held, size = [], 0
        if not is_sparse:
            yield block
    if held:
        yield joined(held)

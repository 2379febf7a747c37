"""Sparse rows that are read, and transformed, only as they are needed."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rp_jax.core.blocks import BLOCK_NONZEROS
from rp_jax.core.sparse import Csr
from rp_jax.cpu.runtime import prefetch_map
from rp_jax.cpu.selection import take_rows
from rp_jax.data import cache, disk
from rp_jax.data.blocks import Block

MOST_IN_MEMORY = 1 << 24
"""Nonzeros of which training makes whole copies."""


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """Some rows of `source`, which may be memory-mapped, after some transforms.

    Attributes:
        source: All the rows.
        rows: Which of them, in what order. `None` is all.
        transforms: Each treats every row alone. `lengths` and `nnz` leave them out.
    """

    source: Csr
    rows: np.ndarray | None = None
    transforms: tuple[Callable[[Csr], Csr], ...] = ()

    def __len__(self) -> int:
        return self.source.n if self.rows is None else len(self.rows)

    def __getitem__(self, rows: np.ndarray | slice) -> Csr:
        """A copy of these rows."""
        X = take_rows(self.source, self._in_source(rows))
        for transform in self.transforms:
            X = transform(X)
        return X

    def lengths(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The nonzeros in each row before any transform, found without reading them."""
        rows = self._in_source(rows)
        return self.source.indptr[1:][rows] - self.source.indptr[rows]

    @functools.cached_property
    def nnz(self) -> int:
        return self.source.nnz if self.rows is None else int(self.lengths().sum())

    @property
    def is_large(self) -> bool:
        return self.nnz > MOST_IN_MEMORY

    def whole(self) -> Csr:
        """All rows, copied only if need be."""
        return self.source if self.rows is None and not self.transforms else self[:]

    def subset(self, rows: np.ndarray | slice) -> "View":
        return dataclasses.replace(self, rows=self._in_source(rows))

    def mapped(self, transform: Callable[[Csr], Csr]) -> "View":
        return dataclasses.replace(self, transforms=(*self.transforms, transform))

    def stored(self, *, on_disk: bool = False) -> "View":
        """The same rows, transformed once and for all if memory or, with `on_disk`, a disk fits."""
        if not self.is_large:
            return View(self[:])
        if on_disk and cache.has_room_for(8 * (self.nnz + len(self))):
            return self.written_to_disk()
        return self

    def written_to_disk(self) -> "View":
        """The same rows, transformed once and for all into temporary files."""
        blocks = (Block(X, np.zeros(0)) for _, X in self.blocks())
        return View(disk.write_to_temporary_files(blocks).X)

    def blocks(self, order: np.ndarray | None = None) -> Iterator[tuple[np.ndarray, Csr]]:
        """All rows, or those in `order`, a few megabytes at a time, each block with its places."""
        n = len(self if order is None else order)
        step = max(1, BLOCK_NONZEROS * len(self) // (self.nnz + len(self) + 1))
        places = (
            np.arange(i, min(i + step, n)) if order is None else order[i : i + step]
            for i in range(0, n, step)
        )
        each: Any = prefetch_map if self.is_large else map
        return each(lambda rows: (rows, self[rows]), places)

    def _in_source(self, rows: np.ndarray | slice) -> np.ndarray:
        if self.rows is not None:
            return self.rows[rows]
        return np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows

"""A fixed projection's output, for more rows than memory holds."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from rp_jax.core.blocks import BLOCK
from rp_jax.cpu.moments import Moments, moments_of
from rp_jax.data import cache
from rp_jax.data.view import View
from rp_jax.layers import FixedProjection
from rp_jax.projections.forms import Scattered
from rp_jax.projections.project import project


class Projected:
    """The rows of `X` through `layer`: kept if they are costly and fit, else made when asked for.

    Without `keep` they are never kept.

    Attributes:
        moments: Those that standardise the rows; at first, the layer's.
    """

    def __init__(self, layer: FixedProjection, X: View, *, keep: bool = True) -> None:
        # Training donates the layer's arrays, so these are copies.
        self._p = jax.tree.map(np.array, layer.projection.get_value())
        self.moments = layer.moments()
        self._X, self._kept = X, None
        shape, keep = (len(X), self._p.k), keep and not isinstance(self._p, Scattered)
        # Each of several hosts would keep every row, to use only its share.
        if keep and jax.process_count() == 1 and cache.has_room_for(4 * len(X) * self._p.k):
            kept = cache.scratch(shape)
            for rows in self._spans():
                kept[rows] = self._raw(rows)
            self._kept = kept

    def __len__(self) -> int:
        return len(self._X)

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        return self.moments.standardise(self._raw(rows))

    def measure(self) -> Moments:
        """These rows' own moments."""
        return moments_of(map(self._raw, self._spans()))

    def _raw(self, rows: Any) -> np.ndarray:
        return project(self._p, self._X[rows]) if self._kept is None else self._kept[rows]

    def _spans(self) -> Iterator[slice]:
        size = max(1, min(4 * BLOCK // self._p.k, BLOCK * len(self) // (self._X.nnz + 1)))
        return (slice(start, start + size) for start in range(0, len(self), size))

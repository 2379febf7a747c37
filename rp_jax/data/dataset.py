"""What every loader returns."""

import dataclasses
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from rp_jax.core.errors import InputError
from rp_jax.core.sparse import Csr
from rp_jax.data.view import View


class Examples(NamedTuple):
    """Rows, their labels as the user wrote them, and a name for error messages."""

    X: View
    y: np.ndarray
    name: str

    def subset(self, rows: np.ndarray | slice) -> "Examples":
        return Examples(self.X.subset(rows), self.y[rows], self.name)

    def blocks(self) -> Iterator[tuple[Csr, np.ndarray]]:
        return ((X, self.y[rows]) for rows, X in self.X.blocks())

    def arrays(self) -> Iterator[np.ndarray]:
        """The row pointers, ids, values and labels, one after another in pieces."""
        yield np.cumsum(np.r_[0, self.X.lengths()])
        yield from (X.ids for X, _ in self.blocks())
        yield from (X.values for X, _ in self.blocks())
        yield self.y


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Training rows, test rows if there are any, and the width if the source states one."""

    train: Examples
    test: Examples | None = None
    d: int | None = None

    def fingerprint(self) -> str:
        """Changes when the contents do."""
        parts = filter(None, (self.train, self.test))
        return f"{checksum(array for part in parts for array in part.arrays()):08x}"


class Images(NamedTuple):
    """As `Examples`, for `[n, ..., channels]` images as they were stored."""

    x: np.ndarray
    y: np.ndarray
    name: str

    def blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        yield self.x, self.y

    @classmethod
    def checked(cls, x: np.ndarray, y: np.ndarray, name: str) -> "Images":
        """Adds the axis of channels where it is missing."""
        if not 2 <= x.ndim <= 4 or x.dtype.kind not in "biuf":
            raise InputError(f"{name}: expected images, got {x.dtype} of shape {list(x.shape)}")
        if len(x) != y.size:
            raise InputError(f"{name}: {len(x):,} images but {y.size:,} labels")
        if x.dtype.kind == "f" and not np.isfinite(x).all():
            row = np.argwhere(~np.isfinite(x))[0, 0]
            raise InputError(f"{name}: image {row}: NaN and infinity are not allowed")
        return cls(x if x.ndim == 4 else x[..., None], y.ravel(), name)


@dataclasses.dataclass(frozen=True)
class ImageSet:
    """Training images, and any that the source sets aside."""

    train: Images
    test: Images | None = None
    validation: Images | None = None

    def fingerprint(self) -> str:
        """Changes when the contents do."""
        parts = filter(None, (self.train, self.test))
        return f"{checksum(array for part in parts for array in part[:2]):08x}"


def checksum(arrays: Iterable[np.ndarray]) -> int:
    """The CRC-32 of the arrays' bytes."""
    crc = 0
    for array in arrays:
        crc = zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data, crc)
    return crc

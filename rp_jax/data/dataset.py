"""What every loader returns."""

import dataclasses
import zlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rp_jax.errors import InputError
from rp_jax.sparse import Csr


class Examples(NamedTuple):
    """Rows, their labels as the user wrote them, and a name for error messages."""

    X: Csr
    y: np.ndarray
    name: str


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Training rows, test rows if there are any, and the width if the source states one."""

    train: Examples
    test: Examples | None = None
    d: int | None = None

    def fingerprint(self) -> str:
        """Changes when the contents do."""
        parts = filter(None, (self.train, self.test))
        return _checksum(array for X, y, _ in parts for array in (*X.trimmed(), y))


class Images(NamedTuple):
    """As `Examples`, for `[n, ..., channels]` images as they were stored."""

    x: np.ndarray
    y: np.ndarray
    name: str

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
        return _checksum(array for part in (self.train, self.test) if part for array in part[:2])


def _checksum(arrays: Iterable[np.ndarray]) -> str:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data, checksum)
    return f"{checksum:08x}"

"""What every loader returns: a `Dataset` of `Examples`, which can be read in blocks."""

import dataclasses
import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from rp_jax.core.errors import InputError
from rp_jax.data.blocks import Block
from rp_jax.data.features.schema import Schema
from rp_jax.system.terminal import printable


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """Labelled sparse rows or images.

    Attributes:
        X: A `View` of sparse rows, or `[n, ..., channels]` images as they were stored.
        y: `[n]` labels as the user wrote them, or `[n, labels]` with NaN for unknown.
        name: What error messages call these rows.
        groups: int64 `[n]`. The rows of one group must stay on one side of a split.
        width: The number of columns, if the source is a dense array and so states it.
        label_names: The names of the columns of an `[n, labels]` target.
    """

    X: Any
    y: np.ndarray
    name: str
    groups: np.ndarray | None = None
    width: int | None = None
    label_names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", printable(self.name))

    @classmethod
    def of_images(cls, images: np.ndarray, y: np.ndarray, name: str) -> "Examples":
        """Checks images and their labels, and adds the axis of channels where it is missing."""
        if not 2 <= images.ndim <= 4 or images.dtype.kind not in "biuf":
            raise InputError(
                f"{name}: expected images, got {images.dtype} of shape {list(images.shape)}"
            )
        if len(images) != y.size:
            raise InputError(f"{name}: {len(images):,} images but {y.size:,} labels")
        if images.dtype.kind == "f" and not np.isfinite(images).all():
            row = np.argwhere(~np.isfinite(images))[0, 0]
            raise InputError(f"{name}: image {row}: NaN and infinity are not allowed")
        return cls(images if images.ndim == 4 else images[..., None], y.ravel(), name)

    @property
    def is_images(self) -> bool:
        return isinstance(self.X, np.ndarray)

    def subset(self, rows: np.ndarray | slice) -> "Examples":
        X = self.X[rows] if self.is_images else self.X.subset(rows)
        return dataclasses.replace(self, X=X, y=self.y[rows], groups=self._groups_of(rows))

    def renamed(self, name: str) -> "Examples":
        return dataclasses.replace(self, name=name)

    def blocks(self) -> Iterator[Block]:
        """All rows in order: images at once, and sparse rows a few megabytes at a time."""
        pieces = [(slice(None), self.X)] if self.is_images else self.X.blocks()
        return (Block(X, self.y[rows], self._groups_of(rows)) for rows, X in pieces)

    def arrays(self) -> Iterator[np.ndarray]:
        """The images, or the row pointers, ids and values, and then the labels, in pieces."""
        if self.is_images:
            yield self.X
        else:
            yield np.cumsum(np.r_[0, self.X.lengths()])
            yield from (X.ids for _, X in self.X.blocks())
            yield from (X.values for _, X in self.X.blocks())
        yield self.y

    def _groups_of(self, rows: np.ndarray | slice) -> np.ndarray | None:
        return None if self.groups is None else self.groups[rows]


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Training examples, and whatever else the source provides.

    Attributes:
        train: The examples to learn from.
        test: The examples to report on.
        d: The number of features, if the source states one.
        validation: The examples to choose a model by, in place of a share of `train`.
        schema: How a table's columns became features.
    """

    train: Examples
    test: Examples | None = None
    d: int | None = None
    validation: Examples | None = None
    schema: Schema | None = None

    def fingerprint(self) -> str:
        """Changes when the rows or their labels do. Workdirs store it, so it must stay stable."""
        validation = self.validation
        if validation and self.train.is_images and validation.name == self.train.name:
            validation = None  # Stored fingerprints leave out images held out of the training set.
        parts = filter(None, (self.train, self.test, validation))
        arrays = (array for part in parts for array in part.arrays())
        # Stored fingerprints of LIBSVM text and arrays leave out the groups, too.
        groups = [self.train.groups] if self.schema and self.train.groups is not None else []
        return f"{checksum(itertools.chain(arrays, groups)):08x}"


def checksum(arrays: Iterable[np.ndarray]) -> int:
    """The CRC-32 of the arrays' bytes."""
    crc = 0
    for array in arrays:
        crc = zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data, crc)
    return crc

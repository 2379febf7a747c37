"""What every loader returns."""

import dataclasses
import zlib
from typing import NamedTuple

import numpy as np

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
        checksum = 0
        for X, y, _ in filter(None, (self.train, self.test)):
            for array in (*X.trimmed(), y):
                checksum = zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data, checksum)
        return f"{checksum:08x}"

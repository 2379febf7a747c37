"""Checking the arrays that a user trains on, and making `Batches` of them."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import scipy.sparse

from rp_jax.core.errors import InputError, check_count
from rp_jax.core.sparse import MAX_DEVICE_FEATURES, Csr, check_rows
from rp_jax.data.batching import Batches
from rp_jax.data.dataset import checksum
from rp_jax.data.view import View


@dataclasses.dataclass(frozen=True)
class _Densified:
    """Sparse rows that are written out a few batches at a time."""

    X: View
    d: int

    def __len__(self) -> int:
        return len(self.X)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.X[rows].to_scipy(self.d).toarray()


@dataclasses.dataclass(frozen=True)
class UserData:
    """Checked inputs, each input's width if it is sparse, targets, and weights of mean one."""

    X: Any
    d: Any
    y: Any
    weight: np.ndarray

    @classmethod
    def checked(cls, X: Any, y: Any, sample_weight: Any = None, *, name: str = "") -> "UserData":
        """`name` starts each argument's name in errors."""
        d = _each(lambda x: x.shape[-1] if scipy.sparse.issparse(x) else 0, X)
        X = _each(lambda x: _input(x, f"{name}X"), X)
        y = _each(lambda part: _numbers(part, f"{name}y"), y)
        lengths = [len(x) for x in jax.tree.leaves(X)]
        if not lengths or not lengths[0]:
            raise InputError(f"{name}X has no rows")
        n = lengths[0]
        weight = np.ones(n) if sample_weight is None else _numbers(sample_weight, "sample_weight")
        for what, parts in {"another input": X, "y": y, "sample_weight": weight}.items():
            for part in jax.tree.leaves(parts):
                if len(part) != n:
                    raise InputError(f"{name}X has {n:,} rows but {what} has {len(part):,}")
        if weight.ndim != 1 or not (np.isfinite(weight) & (weight >= 0)).all() or not weight.any():
            raise InputError("sample_weight must be one number a row, none negative, not all zero")
        return cls(X, d, y, (weight / weight.mean(dtype=np.float64)).astype(np.float32))

    def densified(self) -> "UserData":
        """The same data, for a model that takes no `SparseRows`."""
        X = jax.tree.map(lambda x, d: _Densified(x, d) if d else x, self.X, self.d)
        return dataclasses.replace(self, X=X)

    def batches(self, size: int, seed: int) -> Batches:
        size = check_count("batch_size", size, most=2**31 - 1)
        seed = check_count("seed", seed, least=0, most=2**32 - 1)
        return Batches(self.X, self.y, self.weight, d=self.d, size=size, seed=seed)

    def fingerprint(self) -> str:
        """Changes when the contents do."""
        arrays = [np.array(jax.tree.leaves(self.d))]
        for part in jax.tree.leaves((self.X, self.y, self.weight)):
            arrays += part.source.trimmed() if isinstance(part, View) else [part]
        return f"{checksum(x for array in arrays for x in (np.array(array.shape), array)):08x}"


def _each(function: Any, parts: Any) -> Any:
    """Maps over one array, or over a dict or tuple of them. A list is an array."""
    return jax.tree.map(function, parts, is_leaf=lambda node: isinstance(node, list))


def _numbers(values: Any, name: str) -> np.ndarray:
    if np.ma.is_masked(values):
        raise InputError(f"{name} has masked entries; fill them first")
    array = values.toarray() if scipy.sparse.issparse(values) else np.asarray(values)
    if not array.ndim or (array.dtype.kind not in "biufc" and array.dtype != jax.numpy.bfloat16):
        raise InputError(f"{name} must be rows of numbers, got {array.dtype}{list(array.shape)}")
    return array


def _input(x: Any, name: str) -> View | np.ndarray:
    if not scipy.sparse.issparse(x):
        array = _numbers(x, name)
        is_finite = np.isfinite(array).all(axis=tuple(range(1, array.ndim)))
        if not is_finite.all():
            raise InputError(f"{name}: row {is_finite.argmin()}: NaN and infinity are not allowed")
        return array
    if x.shape[-1] > MAX_DEVICE_FEATURES:
        raise InputError(f"{name}: {x.shape[-1]:,} features do not fit JAX's int32 ids")
    rows = Csr.of(x)
    with np.errstate(over="ignore"):  # What overflows is refused next.
        rows = rows._replace(values=rows.values.astype(np.float32, copy=False))
    try:
        check_rows(rows, x.shape[1])
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    return View(rows)


def batches(
    X: Any, y: Any = None, *, batch_size: int = 128, epochs: int = 1, seed: int = 0
) -> Iterator[tuple[Any, Any]]:
    """Shuffled `(x, y)` batches of one size, prepared in the background, for a loop of your own.

    Sparse rows come as `SparseRows` of a few fixed shapes, so a jitted step rarely compiles again.
    The few rows that do not fill a batch sit that epoch out.

    Args:
        X: SciPy or NumPy rows, or a dict or tuple of such inputs.
        y: Targets of any shape, a dict or tuple of them, or `None`.
        batch_size: Rows in a batch, if there are that many.
        epochs: Passes over the rows, each in a new order.
        seed: Fixes the orders.
    """
    source = UserData.checked(X, y).batches(batch_size, seed)
    epochs = check_count("epochs", epochs, most=2**31 - 1)
    return ((batch.x, batch.y) for batch in source.epochs(range(1, epochs + 1)))

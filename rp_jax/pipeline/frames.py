"""Passing between data frames and matrices."""

import sys
from typing import Any

import numpy as np
import scipy.sparse

from rp_jax.core.errors import InputError

_MOST_COLUMNS_WITH_IDS = 50  # More whole numbers than this are pixels, counts or measurements.


def is_plain_matrix(X: Any) -> bool:
    """Whether `X` is a pandas frame of numbers that would gain nothing from being read as a table.

    A table allows missing values, and offers whole numbers as categories too. But it has several
    features for each column, which makes a wide one slower to learn from and less accurate.
    """
    if not _is_pandas(X) or any(dtype.kind not in "biuf" for dtype in X.dtypes):
        return False
    if X.isna().to_numpy().any():
        return False
    if X.shape[1] > _MOST_COLUMNS_WITH_IDS:
        return True
    columns = (np.asarray(column, float) for _, column in X.items())
    return not any((x == np.floor(x)).all() and len(np.unique(x)) > 2 for x in columns)


def column_names(X: Any) -> list[str]:
    """Of a frame from pandas, Polars or Arrow. Anything else has none."""
    names = getattr(X, "column_names", None) if not _is_pandas(X) else None
    return [str(name) for name in names or getattr(X, "columns", ())]


def with_column_names(X: Any, names: list[str]) -> Any:
    """A matrix as a table, for a model that was trained on a frame with these columns."""
    import pyarrow as pa  # Work on matrices alone never loads it.

    if not names:
        raise InputError("the model was trained on text, so X must be a list of strings")
    if scipy.sparse.issparse(X):
        X = X.toarray()
    X = np.asarray(X, object if isinstance(X, list) else None)  # or NumPy would make NaN a word
    if X.shape[1:] != (len(names),):
        raise InputError(f"X has shape {list(X.shape)}, but training had {len(names):,} columns")
    return pa.table([pa.array(column, from_pandas=True) for column in X.T], names=names)


def columns_in_order(X: Any, names: list[str], source: str = "X") -> Any:
    """These columns of a frame, whatever their order or letter case. A matrix stays as it is."""
    found = column_names(X)
    if not _is_pandas(X) or found == names or not _has_named_columns(X):
        return X
    from rp_jax.data.features.batches import ColumnIndex  # It loads Arrow.

    chosen = [found.index(name) for name in ColumnIndex(found, source).require(names)]
    return X.iloc[:, chosen].set_axis(names, axis=1)


def labels_in_order(y: Any, names: list[str], source: str) -> Any:
    """A frame of several labels with its columns as training had them, which were `names`."""
    return columns_in_order(y, names, source) if len(names) > 1 else y


def with_missing_filled(X: Any, values: np.ndarray) -> Any:
    """A frame with each column's entry of `values` where it has none. A matrix stays as it is."""
    if not _is_pandas(X) or X.shape[1] != len(values) or not X.isna().to_numpy().any():
        return X
    return X.astype("Float64").fillna(dict(zip(X.columns, values.tolist(), strict=True)))


def _has_named_columns(X: Any) -> bool:
    return any(isinstance(name, str) for name in X.columns)


def _is_pandas(X: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(X, pandas.DataFrame)

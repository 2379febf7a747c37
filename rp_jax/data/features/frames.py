"""Features of data frames and of lists of strings, as the estimators take them."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from rp_jax.core.errors import InputError
from rp_jax.core.sparse import Csr
from rp_jax.data.features.batches import (
    Batch,
    Table,
    arrow_batch,
    batch_rows,
    check_width,
    checked_batches,
)
from rp_jax.data.features.cells import TEXT, plain_text
from rp_jax.data.features.encoding import featurize
from rp_jax.data.features.inference import infer
from rp_jax.data.features.naming import name_features
from rp_jax.data.features.quantities import QuantityReader
from rp_jax.data.features.schema import Schema

_NAME = "X"
_TEXT_COLUMN = "text"


def infer_frame_schema(X: Any, *, kinds: Mapping[str, str] | None = None) -> Schema:
    """Decides how to take each column of `X`.

    Args:
        X: A pandas DataFrame or any table that Arrow can import. A sequence of strings counts as
            one column of text, called "text".
        kinds: "text", "category", "number" or "ignore", for the columns that are named.
    """
    kinds = {str(name): kind for name, kind in (kinds or {}).items()}
    if _is_one_column(X):
        kinds = {_TEXT_COLUMN: "text", **kinds}
    return infer([_as_table(X, _TEXT_COLUMN)], labels=(), group="", kinds=kinds)


def featurize_frame(X: Any, schema: Schema) -> Csr:
    """The rows of `X` as int64 ids and float32 values."""
    table = _table_for(X, schema)
    reader = QuantityReader(table, schema.used_columns)
    batches = checked_batches(table, [column.name for column in schema.used_columns])
    blocks = [rows for batch in batches for _, rows in featurize(batch, schema, reader)]
    no_rows = Csr(np.zeros(1, np.int64), np.empty(0, np.int64), np.empty(0, np.float32))
    return Csr.concatenate(blocks or [no_rows])


def frame_feature_names(X: Any, schema: Schema, ids: Iterable[int]) -> dict[int, str]:
    """Features in words, such as `text: "claim"`. Those that `X` lacks are left out."""
    return name_features([_table_for(X, schema)], schema, ids)


def _is_one_column(X: Any) -> bool:
    return (
        isinstance(X, list | tuple | pa.Array | pa.ChunkedArray)
        or len(getattr(X, "shape", "..")) == 1
    )


def _table_for(X: Any, schema: Schema) -> Table:
    """Bare strings stand for a model's only column, whatever its name."""
    used = schema.used_columns
    if len(used) > 1 and _is_one_column(X):
        raise InputError(
            f"X is one column, but the model needs {len(used):,}; for one row of a frame, "
            "pass a frame of one row, such as frame.iloc[[0]]"
        )
    return _as_table(X, used[0].name if len(used) == 1 else _TEXT_COLUMN)


def _as_table(X: Any, only_name: str) -> Table:
    pandas = sys.modules.get("pandas")
    if _is_one_column(X):
        table = pa.table([_as_array(X)], names=[only_name])
    elif pandas and isinstance(X, pandas.DataFrame):
        # Column by column, because Arrow refuses a whole frame for one column of mixed types.
        check_width(X.shape[1], _NAME)
        table = pa.table([_as_array(x) for _, x in X.items()], names=[str(x) for x in X.columns])
    elif hasattr(X, "__arrow_c_stream__") or hasattr(X, "__arrow_c_array__"):
        table = pa.table(X)
    else:
        raise InputError(f"expected a data frame or a list of strings, got {type(X).__name__}")

    def batches() -> Iterator[Batch]:
        step = batch_rows(table.num_columns)
        for start in range(0, len(table), step):
            yield arrow_batch(_NAME, table.slice(start, step), first_row=start)

    return Table(_NAME, batches)


def _as_array(values: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    try:
        array = pa.array(values, from_pandas=True)
        if "pandas." not in str(array.type):  # Its periods and intervals print better as text.
            return array
    except (pa.ArrowException, OverflowError, TypeError, UnicodeError):
        pass
    return pa.array([plain_text(value) for value in values], TEXT)

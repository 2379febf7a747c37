"""The data that a config names."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.sparse
from ml_collections import ConfigDict

from rp_jax.core.errors import InputError
from rp_jax.data import features, sets
from rp_jax.data.dataset import Dataset, Examples
from rp_jax.data.features.schema import KINDS, Schema, is_frame
from rp_jax.data.files import ReadOptions, as_rows, own_files
from rp_jax.data.view import View
from rp_jax.pipeline import frames

_PARTS = "train", "test", "validation"


def load_data(config: ConfigDict) -> Dataset:
    data, as_images = config.data, config.model.kind != "projection"
    if data.source:
        source = getattr(data.source, "__name__", "data.source")
        return _from_source(data.source(), source, as_images, column_kinds(config))
    if data.name != "file" or as_images:
        names = "path", "mirror", "train_days", "test_path", "validation_path"
        options = {name: data[name] for name in names}
        return sets.load(data.name, **options, synthetic=config.synthetic, as_images=as_images)
    if not data.path:
        raise InputError("data.path must name a training file")
    kinds = column_kinds(config)
    if data.task == "regression" and data.labels:
        if len(data.labels) > 1:
            raise InputError("regression takes one --label column; train one model for each")
        kinds[data.labels[0]] = "number"
    reading = ReadOptions(labels=data.labels, group=data.group, kinds=kinds)
    return own_files(data.path, data.test_path, data.validation_path, reading)


def column_kinds(config: ConfigDict) -> dict[str, str]:
    """How the user asked for some columns to be taken."""
    kinds: dict[str, str] = {}
    for kind in KINDS:
        for column in config.data[kind]:
            if kinds.setdefault(column, kind) != kind:
                raise InputError(f"column {column!r} cannot be both {kinds[column]} and {kind}")
    return kinds


def examples_of(
    X: Any, y: Any, name: str, *, groups: Any = None, schema: Schema | None = None
) -> Examples:
    """Rows that are in memory: a SciPy matrix or an array, or with a `schema`, a table."""
    rows, y = features.featurize_frame(X, schema) if schema else as_rows(X), np.asarray(y)
    if groups is not None:
        groups = np.unique(np.asarray(groups).astype(str), return_inverse=True)[1].ravel()
    for what, values in (("labels", y), ("groups", groups)):
        if values is not None and (values.ndim not in (1, 2) or len(values) != rows.n):
            raise InputError(f"{name}: {rows.n:,} rows, but {what} of shape {list(values.shape)}")
    width = None if schema or scipy.sparse.issparse(X) else np.shape(X)[1]
    return Examples(View(rows), y, name, groups, width)


def _from_source(parts: Any, source: str, as_images: bool, kinds: dict[str, str]) -> Dataset:
    """`parts` is `(X, y)`, or a mapping from "train", "test" and "validation" to such pairs."""
    parts = parts if isinstance(parts, Mapping) else {"train": parts}
    is_pairs = all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in parts.values())
    if not is_pairs or "train" not in parts or set(parts) - set(_PARTS):
        raise InputError(
            'data.source must return (X, y), or a dict of such pairs with the key "train" and '
            'optionally "test" and "validation"'
        )
    X = parts["train"][0]
    schema = features.infer_frame_schema(X, kinds=kinds) if is_frame(X) else None
    if kinds and not schema:
        kind = next(iter(kinds.values()))
        raise InputError(f"data.{kind} names columns, and data.source gives no data frame")

    def read(part: str) -> Any:
        if part not in parts:
            return None
        (X, y), name = parts[part], f"{source} ({part})"
        if as_images:
            return Examples.of_images(np.asarray(X), np.asarray(y), name)
        y = frames.labels_in_order(y, frames.column_names(parts["train"][1]), name)
        return examples_of(X, y, name, schema=schema)

    train, test, validation = map(read, _PARTS)
    d = None if schema or as_images else np.shape(X)[1]
    return Dataset(train, test, d, validation, schema)

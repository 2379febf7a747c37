"""A table's label and group columns."""

import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rp_jax.data.features.batches import Batch
from rp_jax.data.features.cells import TEXT, category_keys, map_non_ascii
from rp_jax.data.features.ngrams import hash_cells
from rp_jax.data.features.quantities import QuantityReader, is_missing
from rp_jax.data.features.schema import MAX_LABEL_LENGTH, Column, Quantity, Schema

_NO = pa.array(["0", "0,0", "false", "f", "no", "n"], TEXT)
_YES = pa.array(["1", "1,0", "true", "t", "yes", "y"], TEXT)


def numeric_label_columns(schema: Schema) -> list[Column]:
    """The label as `QuantityReader` takes it, if it is a number."""
    if schema.label_kind != "number":
        return []
    return [Column(schema.labels[0], quantity=Quantity("number"), notation=schema.label_notation)]


def unknown_labels(n: int, schema: Schema) -> np.ndarray:
    """What `read_labels` gives for rows without labels."""
    if schema.label_kind == "flags":
        return np.full((n, len(schema.labels)), np.nan, np.float32)
    return np.full(n, "" if schema.label_kind == "text" else np.nan)


def read_labels(batch: Batch, schema: Schema, reader: QuantityReader) -> np.ndarray:
    """float64 or str `[n]`, or float32 `[n, labels]` with NaN where a label is unknown."""
    if schema.label_kind == "flags":
        return np.stack([_read_flags(batch, name) for name in schema.labels], axis=1)
    [name] = schema.labels
    cells = batch.text(name)
    if schema.label_kind == "number":
        labels = reader.read(batch, numeric_label_columns(schema)[0])
        _refuse(batch, name, cells, np.isinf(labels), "the label {} is infinite")
        is_absent = np.isnan(labels)
    else:
        too_long = pc.utf8_length(cells).to_numpy() > MAX_LABEL_LENGTH
        cause = f"the label {{}} is longer than {MAX_LABEL_LENGTH:,} characters"
        _refuse(batch, name, cells, too_long, cause)
        labels = _class_names(cells, schema)
        is_absent = labels == ""
    _refuse(
        batch, name, cells, is_absent, "the label is missing ({}); fill it in or remove the row"
    )
    return labels


def read_groups(batch: Batch, name: str) -> np.ndarray:
    """int64 `[n]`. A group has the same number in every file."""
    return hash_cells(category_keys(batch.text(name), case_sensitive=False))


def _class_names(cells: pa.Array, schema: Schema) -> np.ndarray:
    encoded = map_non_ascii(cells, lambda x: unicodedata.normalize("NFC", x)).dictionary_encode()
    spellings = {name.lower(): name for name in schema.boolean_labels}
    names = [spellings.get(name.lower(), name) for name in encoded.dictionary.to_pylist()]
    return np.array(names, str)[encoded.indices.to_numpy()]


def _read_flags(batch: Batch, name: str) -> np.ndarray:
    cells = batch.text(name)
    keys = category_keys(cells, case_sensitive=False)
    flags = np.full(batch.n, np.nan, np.float32)
    for value, spellings in enumerate((_NO, _YES)):
        flags[pc.is_in(keys, spellings).to_numpy(zero_copy_only=False)] = value
    is_other = np.isnan(flags) & ~is_missing(cells).to_numpy(zero_copy_only=False)
    cause = "with several --label columns, each must be 0 or 1, true or false, or yes or no; got {}"
    _refuse(batch, name, cells, is_other, cause)
    return flags


def _refuse(batch: Batch, name: str, cells: pa.Array, is_bad: np.ndarray, cause: str) -> None:
    if is_bad.any():
        row = int(is_bad.argmax())
        raise batch.error(row, name, cause.format(repr(cells[row].as_py()[:40])))

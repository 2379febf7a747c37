"""From feature ids back to words that a person can read."""

import datetime
from collections.abc import Iterable, Iterator

import numpy as np

from rp_jax.data.features import calendar, ngrams
from rp_jax.data.features.batches import Table
from rp_jax.data.features.encoding import MISSING_BIN, ColumnCells, read_columns, row_spans
from rp_jax.data.features.quantities import QuantityReader
from rp_jax.data.features.schema import PART_SHIFT, Column, Quantity, Schema

_HASH_MASK = (1 << PART_SHIFT) - 1


def name_features(tables: Iterable[Table], schema: Schema, ids: Iterable[int]) -> dict[int, str]:
    """Features in words. Hashes cannot be undone, so rows are read until all have turned up."""
    columns = {column.name: column for column in schema.columns}
    names: dict[int, str] = {}
    unnamed: dict[int, set[int]] = {}  # hashes, by the index of their part
    for feature in map(int, ids):
        index, found = feature >> PART_SHIFT, feature & _HASH_MASK
        if not 0 <= index < len(schema.parts):
            continue
        name, kind = schema.parts[index]
        if kind in ("number", "missing", "bin"):
            names[feature] = _name_numeric(columns[name], kind, found)
        elif kind == "calendar":
            names[feature] = f"{name} is {calendar.NAMES[found]}"
        else:
            unnamed.setdefault(index, set()).add(found)
    if not unnamed:
        return names
    for columns_by_name in _row_ranges(tables, schema):
        for index, hashes in unnamed.items():
            name, kind = schema.parts[index]
            for found, text in _name_hashes(columns_by_name[name], kind, hashes).items():
                names[index << PART_SHIFT | found] = text
                hashes.remove(found)
        if not any(unnamed.values()):
            break
    return names


def _row_ranges(tables: Iterable[Table], schema: Schema) -> Iterator[dict[str, ColumnCells]]:
    for table in tables:
        reader = QuantityReader(table, schema.used_columns)
        for batch in table.batches():
            columns = read_columns(batch, schema, reader)
            for rows in row_spans(columns, batch.n):
                yield {cells.column.name: cells.between(rows) for cells in columns}


def _name_hashes(cells: ColumnCells, kind: str, hashes: set[int]) -> dict[int, str]:
    if not hashes:
        return {}
    name, wanted = cells.column.name, np.array(list(hashes))
    if kind == "category":
        keys = cells.categories()
        found, rows = np.unique(ngrams.hash_cells(keys), return_index=True)
        is_wanted = np.isin(found, wanted)
        shown = (keys if cells.column.quantity else cells.text).take(rows[is_wanted])
        return {
            int(one): f"{name} = {text}" if text else f"{name} is empty"
            for one, text in zip(found[is_wanted], shown.to_pylist(), strict=True)
        }
    template = '{}: "{}"' if kind == "words" else '{}: characters "{}"'
    texts = ngrams.name_ngrams(ngrams.prepare(cells.text), kind, wanted)
    return {one: template.format(name, text) for one, text in texts.items()}


def _name_numeric(column: Column, kind: str, bin_number: int) -> str:
    if kind == "number":
        return column.name
    if kind == "missing" or bin_number == MISSING_BIN:
        return f"{column.name} is missing"
    assert column.quantity
    edges = [_written(edge, column.quantity) for edge in column.edges]
    if not edges:
        return f"{column.name} is present"
    if bin_number > len(edges):
        return f"{column.name} > {edges[-1]}"
    above = f"{edges[bin_number - 2]} < " if bin_number > 1 else ""
    return f"{above}{column.name} ≤ {edges[bin_number - 1]}"


def _written(value: float, quantity: Quantity) -> str:
    if quantity.kind == "date":
        return str(np.datetime64(int(value), "s")).replace("T", " ").removesuffix(" 00:00:00")
    if quantity.kind == "time":
        return str(datetime.timedelta(seconds=int(value)))
    return f"{value:.12g} {quantity.unit}".rstrip()

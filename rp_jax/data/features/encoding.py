"""From a table's cells to sparse rows, and from feature ids back to words."""

import datetime
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rp_jax.core.sparse import Csr
from rp_jax.cpu.runtime import cpu_kernel, prefetch_map
from rp_jax.data.features import ngrams
from rp_jax.data.features.cells import (
    Batch,
    ColumnIndex,
    Table,
    buffers,
    category_keys,
    with_plain_integers,
)
from rp_jax.data.features.quantities import QuantityReader, is_missing
from rp_jax.data.features.schema import PART_SHIFT, Column, Schema

_LINEAR_UP_TO = 3.0  # scales from the center; beyond that a number grows as a logarithm
_LARGEST_VALUE = 6.0
_MISSING_BIN = 0
_SPAN_TEXT_BYTES = 1 << 18  # A byte of text can give six features of 12 bytes each.
_HASH_MASK = (1 << PART_SHIFT) - 1


class _Cells(NamedTuple):
    """One column of a batch, checked. `numbers` is empty unless it holds a quantity."""

    column: Column
    text: pa.Array
    numbers: np.ndarray

    def between(self, rows: slice) -> "_Cells":
        return _Cells(self.column, self.text[rows], self.numbers[rows])


def checked_batches(
    table: Table, required: Sequence[str], also: Sequence[str] = ()
) -> Iterator[Batch]:
    """The table's batches, if it has the `required` columns, each its own, and those in `also`."""
    unseen, names = {*required, *also}, {}
    for batch in table.batches():
        if unseen and not batch.omits_empty:
            batch.index.require(required)
            batch.index.require(also)
        unseen = {name for name in unseen if batch.index.find(name) is None}
        names.update(dict.fromkeys(batch.names))
        yield batch
    if names:  # Only the end of a JSON file shows that no row has a key.
        ColumnIndex(list(names), table.name).require(sorted(unseen))


def featurize(batch: Batch, schema: Schema, reader: QuantityReader) -> Iterator[tuple[slice, Csr]]:
    """The features of consecutive ranges of a batch's rows, each small enough for memory."""
    columns = _read_columns(batch, schema, reader)

    def encode(rows: slice) -> tuple[slice, Csr]:
        parts = [part for cells in columns for part in _parts(cells.between(rows))]
        return rows, _side_by_side(parts)

    spans = _spans(columns, batch.n)
    return prefetch_map(encode, spans) if len(spans) > 1 else map(encode, spans)


def _read_columns(batch: Batch, schema: Schema, reader: QuantityReader) -> list[_Cells]:
    columns = []
    for column in schema.used_columns:
        text = batch.text(column.name)
        numbers = reader.read(batch, column, text) if column.quantity else np.empty(0)
        columns.append(_Cells(column, text, numbers))
    return columns


def _spans(columns: list[_Cells], n: int) -> list[slice]:
    text_bytes = np.zeros(n + 1, np.int64)
    for cells in columns:
        if "words" in cells.column.parts:
            text_bytes += buffers(cells.text)[0]
    # Each span costs a few calls for every column, so a wide table takes larger ones.
    most = _SPAN_TEXT_BYTES * min(16, 1 + len(columns) // 16)
    return list(Csr(text_bytes, np.empty(0), np.empty(0)).spans(n, most))


def _parts(cells: _Cells) -> Iterator[Csr]:
    """Each of a column's parts, with hashes for ids."""
    column, text, numbers = cells
    folded = ngrams.fold_cells(text) if "words" in column.parts else text
    for kind in column.parts:
        if kind in ("words", "characters"):
            yield ngrams.count_ngrams(folded, kind)
        elif kind == "category":
            yield _one_each(ngrams.hash_cells(_category_keys(cells)))
        elif kind == "bin":
            bins = np.searchsorted(column.edges, numbers) + 1
            yield _one_each(np.where(np.isnan(numbers), _MISSING_BIN, bins))
        else:
            values = _scaled(numbers, column) if kind == "number" else np.isnan(numbers)
            is_stored = values != 0
            stored = values[is_stored].astype(np.float32)
            indptr = np.concatenate([[0], np.cumsum(is_stored)])
            yield Csr(indptr, np.zeros(len(stored), np.int64), stored)


def _one_each(ids: np.ndarray) -> Csr:
    return Csr(np.arange(len(ids) + 1), ids, np.ones(len(ids), np.float32))


def _category_keys(cells: _Cells) -> pa.Array:
    column, text, numbers = cells
    if column.quantity:
        text = with_plain_integers(pc.if_else(is_missing(text), "", text), numbers)
    return category_keys(text, case_sensitive=column.case_sensitive)


def _scaled(numbers: np.ndarray, column: Column) -> np.ndarray:
    """Standard scores with compressed tails, and zero where a number is missing."""
    with np.errstate(over="ignore"):
        scores = np.nan_to_num((numbers - column.center) / column.scale)
    linear = np.minimum(np.abs(scores), _LINEAR_UP_TO)
    size = np.minimum(linear + np.log1p(np.abs(scores) - linear), _LARGEST_VALUE)
    return np.copysign(size, scores).astype(np.float32)


def _side_by_side(parts: list[Csr]) -> Csr:
    """Rows that hold every part's entries, with the part's index in the top bits of each id."""
    indptr = np.zeros_like(parts[0].indptr)
    for part in parts:
        indptr += part.indptr
    rows = Csr(indptr, np.empty(indptr[-1], np.int64), np.empty(indptr[-1], np.float32))
    ends = indptr[:-1].copy()
    for index, part in enumerate(parts):
        _append_part(part, index << PART_SHIFT, ends, rows)
    return rows


@cpu_kernel
def _append_part(part: Csr, first_id: int, ends: np.ndarray, rows: Csr) -> None:
    for row in range(len(ends)):
        start, count = part.indptr[row], part.indptr[row + 1] - part.indptr[row]
        for entry in range(count):
            source, target = np.uint64(start + entry), np.uint64(ends[row] + entry)
            rows.ids[target] = first_id + part.ids[source]
            rows.values[target] = part.values[source]
        ends[row] += count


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
        else:
            unnamed.setdefault(index, set()).add(found)
    for table in tables if unnamed else ():
        reader = QuantityReader(table, schema.used_columns)
        for batch in table.batches():
            read = _read_columns(batch, schema, reader)
            by_name = {cells.column.name: cells for cells in read}
            for rows in _spans(read, batch.n):
                for index, hashes in unnamed.items():
                    name, kind = schema.parts[index]
                    found_names = _name_hashes(by_name[name].between(rows), kind, hashes)
                    names.update({index << PART_SHIFT | h: x for h, x in found_names.items()})
                    hashes.difference_update(found_names)
                if not any(unnamed.values()):
                    return names
    return names


def _name_hashes(cells: _Cells, kind: str, hashes: set[int]) -> dict[int, str]:
    if not hashes:
        return {}
    name, wanted = cells.column.name, np.array(list(hashes))
    if kind == "category":
        found, rows = np.unique(ngrams.hash_cells(_category_keys(cells)), return_index=True)
        is_wanted = np.isin(found, wanted)
        shown = (_category_keys(cells) if cells.column.quantity else cells.text).take(
            rows[is_wanted]
        )
        return {
            int(one): f"{name} = {text}" if text else f"{name} is empty"
            for one, text in zip(found[is_wanted], shown.to_pylist(), strict=True)
        }
    template = '{}: "{}"' if kind == "words" else '{}: characters "{}"'
    texts = ngrams.name_ngrams(ngrams.fold_cells(cells.text), kind, wanted)
    return {one: template.format(name, text) for one, text in texts.items()}


def _name_numeric(column: Column, kind: str, bin_number: int) -> str:
    if kind == "number":
        return column.name
    if kind == "missing" or bin_number == _MISSING_BIN:
        return f"{column.name} is missing"
    edges = [_written(edge, column.quantity) for edge in column.edges]
    if not edges:
        return f"{column.name} is present"
    if bin_number > len(edges):
        return f"{column.name} > {edges[-1]}"
    above = f"{edges[bin_number - 2]} < " if bin_number > 1 else ""
    return f"{above}{column.name} ≤ {edges[bin_number - 1]}"


def _written(value: float, quantity: str) -> str:
    if quantity == "date":
        return str(np.datetime64(int(value), "s")).replace("T", " ").removesuffix(" 00:00:00")
    if quantity == "time":
        return str(datetime.timedelta(seconds=int(value)))
    return f"{value:.12g}{'%' if quantity == 'percentage' else ''}"

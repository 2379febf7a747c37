"""From a table's cells to sparse rows."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rp_jax.core.sparse import Csr
from rp_jax.cpu.runtime import cpu_kernel, prefetch_map
from rp_jax.data.features import calendar, ngrams
from rp_jax.data.features.batches import Batch
from rp_jax.data.features.cells import TEXT, buffers, category_keys, with_plain_integers
from rp_jax.data.features.quantities import QuantityReader, is_missing
from rp_jax.data.features.schema import PART_SHIFT, Column, Schema

_LINEAR_UP_TO = 3.0  # scales from the center; beyond that a number grows as a logarithm
_LARGEST_VALUE = 6.0
MISSING_BIN = 0
_NO_TEXT = pa.array([], TEXT)
_SPAN_TEXT_BYTES = 1 << 18  # A byte of text can give six features of 12 bytes each.


class ColumnCells(NamedTuple):
    """One column of a batch, checked. `text` and `numbers` are empty if no part needs them."""

    column: Column
    text: pa.Array
    numbers: np.ndarray

    def between(self, rows: slice) -> "ColumnCells":
        return ColumnCells(self.column, self.text[rows], self.numbers[rows])

    def categories(self) -> pa.Array:
        """The text that identifies each cell's category."""
        text = self.text
        if self.column.quantity:
            text = with_plain_integers(pc.if_else(is_missing(text), "", text), self.numbers)
        return category_keys(text, case_sensitive=self.column.case_sensitive)


def featurize(batch: Batch, schema: Schema, reader: QuantityReader) -> Iterator[tuple[slice, Csr]]:
    """The features of consecutive ranges of a batch's rows, each small enough for memory."""
    columns = read_columns(batch, schema, reader)

    def encode(rows: slice) -> tuple[slice, Csr]:
        parts = [part for cells in columns for part in _parts(cells.between(rows))]
        return rows, _side_by_side(parts)

    spans = row_spans(columns, batch.n)
    return prefetch_map(encode, spans) if len(spans) > 1 else map(encode, spans)


def read_columns(batch: Batch, schema: Schema, reader: QuantityReader) -> list[ColumnCells]:
    """The columns that give features."""
    columns = []
    for column in schema.used_columns:
        needs_text = "category" in column.parts or not column.quantity
        text = batch.text(column.name) if needs_text else _NO_TEXT
        numbers = reader.read(batch, column) if column.quantity else np.empty(0)
        columns.append(ColumnCells(column, text, numbers))
    return columns


def row_spans(columns: list[ColumnCells], n: int) -> list[slice]:
    """Ranges of rows whose features fit in memory together."""
    text_bytes = np.zeros(n + 1, np.int64)
    for cells in columns:
        if "words" in cells.column.parts:
            text_bytes += buffers(cells.text)[0]
    # Each span costs a few calls for every column, so a wide table takes larger ones.
    most = _SPAN_TEXT_BYTES * min(16, 1 + len(columns) // 16)
    return list(Csr(text_bytes, np.empty(0), np.empty(0)).spans(n, most))


def _parts(cells: ColumnCells) -> Iterator[Csr]:
    """Each of a column's parts, with hashes for ids."""
    column, text, numbers = cells
    prepared = ngrams.prepare(text) if "words" in column.parts else text
    for kind in column.parts:
        if kind in ("words", "characters"):
            yield ngrams.count_ngrams(prepared, kind)
        elif kind == "category":
            yield _one_each(ngrams.hash_cells(cells.categories()))
        elif kind == "bin":
            bins = np.searchsorted(column.edges, numbers) + 1
            yield _one_each(np.where(np.isnan(numbers), MISSING_BIN, bins))
        elif kind == "calendar":
            yield calendar.features(numbers)
        else:
            values = _scaled(numbers, column) if kind == "number" else np.isnan(numbers)
            is_stored = values != 0
            stored = values[is_stored].astype(np.float32)
            indptr = np.concatenate([[0], np.cumsum(is_stored)])
            yield Csr(indptr, np.zeros(len(stored), np.int64), stored)


def _one_each(ids: np.ndarray) -> Csr:
    return Csr(np.arange(len(ids) + 1), ids, np.ones(len(ids), np.float32))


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

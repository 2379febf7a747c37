"""One pass over the training table, which gathers what is needed to decide each column's kind."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rp_jax.data.features.batches import Batch, ColumnIndex, check_width, name_key
from rp_jax.data.features.cells import as_text, matches
from rp_jax.data.features.quantities import Parsed, is_missing
from rp_jax.data.features.schema import Quantity
from rp_jax.data.features.spellings import quantity_of

_SAMPLE_ROWS = 50_000
_SAMPLE_CELLS = 10_000_000
_SAMPLE_CELL_LENGTH = 200

# What float64 would not give back as written: 007, +1, true, and integers of many digits.
_NOT_A_PLAIN_NUMBER = r"(?i)^(-?0\d|\+|true$|false$|-?\d{17,}$|-?9\d{15}$)"


@dataclasses.dataclass
class ColumnSample:
    """Cells from all over one column, and the rare ones that a sample could miss.

    Attributes:
        values: The sampled cells, cut to their first characters, or a float64 column's numbers.
        share: The share of the table's rows that were sampled.
        first_quantity: What the first filled cell is.
        odd_cell: The first cell that shows that the column is not all of one quantity.
        has_codes: Whether any cell is spelled like 007 or +1. Only labels are searched for them.
        file_notations: The notations seen in the numeric columns of a CSV file, shared by all.
    """

    values: pa.Array
    file_notations: set[str]
    share: float = 1.0
    first_quantity: Quantity | None = None
    odd_cell: str = ""
    has_codes: bool = False

    @functools.cached_property
    def cells(self) -> pa.Array:
        """The finished sample as text."""
        return as_text(self.values)

    def add(self, batch: Batch, name: str, *, is_label: bool) -> None:
        """Appends a batch's rows."""
        floats = batch.floats(name)
        if floats is not None and self.values.type == floats.type and not is_label:
            self.values = pa.concat_arrays([self.values, floats])
            if not np.isnan(floats.to_numpy(zero_copy_only=False)).all():
                self.first_quantity = Quantity("number")
            return
        cells = batch.text(name)
        self._search(cells, is_label=is_label, is_delimited=bool(batch.separator))
        shortened = pc.utf8_slice_codeunits(cells, 0, _SAMPLE_CELL_LENGTH)
        self.values = pa.concat_arrays([as_text(self.values), shortened])

    def _search(self, cells: pa.Array, *, is_label: bool, is_delimited: bool) -> None:
        """Looks through all of a batch's cells for the rare ones."""
        if is_label and not self.has_codes:
            self.has_codes = bool(matches(cells, _NOT_A_PLAIN_NUMBER).any())
        if self.odd_cell or not len(filled := cells.filter(pc.invert(is_missing(cells)))):
            return
        self.first_quantity = self.first_quantity or quantity_of(filled[0].as_py())
        if not self.first_quantity:
            self.odd_cell = filled[0].as_py()[:40]
            return
        parsed = Parsed(filled, self.first_quantity)
        if parsed.unreadable.any():
            self.odd_cell = filled[int(parsed.unreadable.argmax())].as_py()[:40]
        elif is_delimited:
            self.file_notations |= parsed.notations


def sample_columns(
    batches: Iterable[Batch], *, labels: Iterable[str], kinds: Mapping[str, str]
) -> dict[str, ColumnSample]:
    """Samples of the same rows of every column. They depend on no batch's size."""
    samples: dict[str, ColumnSample] = {}
    label_keys = {name_key(name) for name in labels}
    ignored = [name for name, kind in kinds.items() if kind == "ignore"]
    # The sample is the rows with the lowest random priorities. Evenly spaced rows would hide that
    # an id repeats in a file that is sorted by it.
    random, priorities, rows = np.random.default_rng(0), np.empty(0), 0
    notations: set[str] = set()
    for batch in batches:
        known = ColumnIndex(list(samples), batch.source)
        for name in batch.names:
            if name not in samples and known.find(name) is None:
                samples[name] = ColumnSample(pa.nulls(len(priorities), pa.float64()), notations)
        check_width(len(samples), batch.source)
        priorities, rows = np.concatenate([priorities, random.random(batch.n)]), rows + batch.n
        size = min(_SAMPLE_ROWS, _SAMPLE_CELLS // max(len(samples), 1))
        chosen = np.sort(np.argsort(priorities)[:size])
        priorities = priorities[chosen]
        unread = {batch.index.find(name) for name in ignored} - {None}
        for name, sample in samples.items():
            if batch.index.find(name) not in unread:
                sample.add(batch, name, is_label=name_key(name) in label_keys)
                sample.values, sample.share = sample.values.take(chosen), len(chosen) / rows
    return samples

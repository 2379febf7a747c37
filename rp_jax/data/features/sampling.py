"""One pass over the training table, which gathers what is needed to decide each column's kind."""

import dataclasses
from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rp_jax.data.features.batches import Batch, ColumnIndex, check_width, name_key
from rp_jax.data.features.cells import TEXT, matches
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
        cells: The sampled cells, cut to their first characters.
        share: The share of the table's rows that were sampled.
        first_quantity: What the first filled cell is.
        odd_cell: The first cell that shows that the column is not all of one quantity.
        has_codes: Whether any cell is spelled like 007 or +1. Only labels are searched for them.
        file_notations: The notations seen in the numeric columns of a CSV file, shared by all.
    """

    cells: pa.Array
    file_notations: set[str]
    share: float = 1.0
    first_quantity: Quantity | None = None
    odd_cell: str = ""
    has_codes: bool = False

    def search(self, cells: pa.Array, *, is_label: bool, is_delimited: bool) -> None:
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
                samples[name] = ColumnSample(
                    pa.repeat(pa.scalar("", TEXT), len(priorities)), notations
                )
        check_width(len(samples), batch.source)
        priorities, rows = np.concatenate([priorities, random.random(batch.n)]), rows + batch.n
        size = min(_SAMPLE_ROWS, _SAMPLE_CELLS // max(len(samples), 1))
        chosen = np.sort(np.argsort(priorities)[:size])
        priorities = priorities[chosen]
        unread = {batch.index.find(name) for name in ignored} - {None}
        for name, sample in samples.items():
            if batch.index.find(name) in unread:
                continue
            cells = batch.text(name)
            sample.search(
                cells, is_label=name_key(name) in label_keys, is_delimited=bool(batch.separator)
            )
            shortened = pc.utf8_slice_codeunits(cells, 0, _SAMPLE_CELL_LENGTH)
            sample.cells = pa.concat_arrays([sample.cells, shortened]).take(chosen)
            sample.share = len(chosen) / rows
    return samples

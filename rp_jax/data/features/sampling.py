"""One pass over the training table, which gathers what is needed to decide each column's kind."""

from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rp_jax.data.features.cells import TEXT, Batch, ColumnIndex, check_width, matches, name_key
from rp_jax.data.features.quantities import QUANTITIES, Parsed, is_missing, readings_of

_SAMPLE_ROWS = 50_000
_SAMPLE_CELLS = 10_000_000
_SAMPLE_CELL_LENGTH = 200
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ / φ: its multiples spread evenly, with no period

# What float64 would not give back as written: 007, +1, true, and integers of many digits.
_NOT_A_PLAIN_NUMBER = r"(?i)^(-?0\d|\+|true$|false$|-?\d{17,}$|-?9\d{15}$)"


class ColumnSample:
    """Cells from all over one column, and the rare ones that a sample could miss.

    Attributes:
        cells: The sampled cells, cut to their first characters.
        odd_cell: The first cell that shows that the column is not all of one quantity.
        has_codes: Whether any cell is spelled like 007 or +1. Only labels are searched for them.
    """

    def __init__(self, earlier_rows: int) -> None:
        self.cells = pa.repeat(pa.scalar("", TEXT), earlier_rows)
        self.odd_cell = ""
        self.has_codes = False
        self._quantity = ""

    def search(self, cells: pa.Array, *, is_label: bool) -> None:
        """Looks through all of a batch's cells for the rare ones."""
        if is_label and not self.has_codes:
            self.has_codes = bool(matches(cells, _NOT_A_PLAIN_NUMBER).any())
        if self.odd_cell or not len(filled := cells.filter(pc.invert(is_missing(cells)))):
            return
        if not self._quantity:
            first = filled[0].as_py()
            self._quantity = next((q for q in QUANTITIES if readings_of(first, q)), "")
        unreadable = Parsed(filled, self._quantity).unreadable if self._quantity else np.ones(1)
        if unreadable.any():
            self.odd_cell = filled[int(unreadable.argmax())].as_py()[:40]


def sample_columns(
    batches: Iterable[Batch], *, labels: Iterable[str], kinds: Mapping[str, str]
) -> dict[str, ColumnSample]:
    """Samples of the same rows of every named column. They depend on no batch's size."""
    samples: dict[str, ColumnSample] = {}
    label_keys = {name_key(name) for name in labels}
    ignored = [name for name, kind in kinds.items() if kind == "ignore"]
    priorities, rows = np.empty(0, np.uint64), 0
    for batch in batches:
        known = ColumnIndex(list(samples), batch.source)
        for name in batch.names:
            if name and name not in samples and known.find(name) is None:
                samples[name] = ColumnSample(len(priorities))
        check_width(len(samples), batch.source)
        new = np.arange(rows, rows + batch.n, dtype=np.uint64) * _GOLDEN
        priorities, rows = np.concatenate([priorities, new]), rows + batch.n
        size = min(_SAMPLE_ROWS, _SAMPLE_CELLS // max(len(samples), 1))
        chosen = np.sort(np.argsort(priorities)[:size])
        priorities = priorities[chosen]
        unread = {batch.index.find(name) for name in ignored} - {None}
        for name, sample in samples.items():
            if batch.index.find(name) in unread:
                continue
            cells = batch.text(name)
            sample.search(cells, is_label=name_key(name) in label_keys)
            shortened = pc.utf8_slice_codeunits(cells, 0, _SAMPLE_CELL_LENGTH)
            sample.cells = pa.concat_arrays([sample.cells, shortened]).take(chosen)
    return samples

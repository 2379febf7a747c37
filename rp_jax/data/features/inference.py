"""Deciding from the training table how each column becomes features."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rp_jax.core.errors import InputError
from rp_jax.data.features.cells import Batch, ColumnIndex, Table, category_keys, matches, name_key
from rp_jax.data.features.quantities import QUANTITIES, Parsed, is_missing, readings_of
from rp_jax.data.features.sampling import ColumnSample, sample_columns
from rp_jax.data.features.schema import KINDS, MAX_LABEL_COLUMNS, Column, Schema

_BINS = 16
_NORMAL_QUARTILE_RANGE = 1.349  # in standard deviations
_MOSTLY = 0.8  # of the cells
_NEARLY_ALL_DISTINCT = 0.7
_FEW_VALUES = 20
_ROW_ID = "a different code in each row"

_CODE = r"^[\w:#-]{1,40}$"
_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|index|idx|key)|row\W?(number)?|unnamed: \d+)"
    r"|.*[a-z](Id|ID)|__index_level_\d+__"
)


def infer(
    tables: Sequence[Table], *, labels: Sequence[str], group: str, kinds: Mapping[str, str]
) -> Schema:
    """Reads the tables once, as the parts of one table, and decides how to take each column."""
    source = tables[0].name
    for name, kind in kinds.items():
        if kind not in KINDS:
            raise InputError(f"column {name!r}: the kind {kind!r} is not one of {', '.join(KINDS)}")
    if len(labels) > MAX_LABEL_COLUMNS:
        raise InputError(f"{len(labels):,} labels are more than the limit of {MAX_LABEL_COLUMNS:,}")
    roles = [*labels, *filter(None, [group])]
    samples = sample_columns(_batches(tables, [*roles, *kinds]), labels=labels, kinds=kinds)
    if not samples:
        raise InputError(f"{source}: the table has no rows")
    index = ColumnIndex(list(samples), source)
    roles = index.require(roles)
    if len(set(roles)) < len(roles):
        twice = max(roles, key=roles.count)
        raise InputError(f"column {twice!r} is given twice as a label or the group")
    asked = dict(zip(index.require(list(kinds)), kinds.values(), strict=True))
    names = sorted(samples.keys() - set(roles), key=lambda name: (name_key(name), name))
    columns = tuple(_infer_column(name, samples[name], asked.get(name, "")) for name in names)
    schema = Schema(columns, tuple(roles[: len(labels)]), group=roles[-1] if group else "")
    if not schema.parts:
        taken = schema.describe().replace("\n", "; ")
        raise InputError(f"{source}: no column is left to learn from ({taken})")
    if len(labels) == 1:
        return _with_label_kind(schema, samples[roles[0]], asked.get(roles[0], ""))
    return dataclasses.replace(schema, label_kind="flags" if labels else "")


def _batches(tables: Iterable[Table], required: list[str]) -> Iterator[Batch]:
    """Every table's batches. A mistyped name is refused before the whole file has been read."""
    for table in tables:
        for number, batch in enumerate(table.batches()):
            if number == 0 and not batch.omits_empty:
                batch.index.require(required)
            yield batch


def _with_label_kind(schema: Schema, sample: ColumnSample, asked: str) -> Schema:
    parsed = Parsed(sample.cells, "number")
    notation, values = _likely_values(parsed)
    is_plain = len(values) > 0 and not (sample.has_codes or sample.odd_cell)
    # Among measurements a stray word is a mistake to point out, not a reason for a class each.
    is_measured = (
        len(np.unique(values)) > _FEW_VALUES
        and (values != np.floor(values)).any()
        and parsed.unreadable.mean() < 1 - _MOSTLY
    )
    if asked == "number" or (
        not asked and (is_plain or is_measured) and not parsed.unreadable.all()
    ):
        return dataclasses.replace(schema, label_kind="number", label_notation=notation)
    spellings = {name.lower(): name for name in sorted(sample.cells.unique().to_pylist())}
    booleans = tuple(spellings.values()) if spellings.keys() <= {"true", "false"} else ()
    return dataclasses.replace(schema, label_kind="text", boolean_labels=booleans)


def _infer_column(name: str, sample: ColumnSample, asked: str) -> Column:
    if asked == "ignore":
        return Column(name, why_ignored="as asked")
    if asked == "text":
        return Column(name, ("words", "characters"))
    if asked == "category":
        return _category(name, sample.cells)
    filled = sample.cells.filter(pc.invert(is_missing(sample.cells)))
    quantity = _quantity_of(filled)
    if asked == "number":
        return _numeric(name, filled, quantity or "number")
    if not len(filled) and not sample.odd_cell and len(sample.cells.unique()) == 1:
        return Column(name, why_ignored="no values")
    if (
        quantity == "number"
        and matches(filled, r"^0\d+$").any()
        and not matches(filled, r"\d[.,]\d*[1-9]").any()
    ):
        return _infer_words(name, sample.cells, is_code=True)
    if quantity:
        return _infer_numeric(name, filled, quantity, sample.odd_cell)
    is_code = len(filled) > 0 and matches(filled, _CODE).all()
    return _infer_words(name, sample.cells, is_code and matches(filled, r"\d").mean() > _MOSTLY)


def _quantity_of(filled: pa.Array) -> str:
    """The quantity that most cells are, if there is one."""
    probes = filled.take(np.linspace(0, len(filled) - 1, min(len(filled), 100), dtype=int))
    for quantity in QUANTITIES:
        if not any(readings_of(cell, quantity) for cell in probes.to_pylist()):
            continue
        unreadable = Parsed(filled, quantity).unreadable
        words, numbers = (len(filled.filter(rows).unique()) for rows in (unreadable, ~unreadable))
        # A word such as "unknown" may fill most of a column of measurements.
        if 1 - unreadable.mean() >= _MOSTLY or (words <= 2 and numbers > _FEW_VALUES):
            return quantity
    return ""


def _likely_values(parsed: Parsed) -> tuple[str, np.ndarray]:
    """The column's notation if its cells show one, and its finite values.

    A guess is harmless here, because ambiguous cells are refused when their rows are read.
    """
    notation = next(iter(parsed.notations)) if len(parsed.notations) == 1 else ""
    values = parsed.values_in(notation or next(iter(parsed.ambiguous), ""))
    return notation, values[np.isfinite(values)]


def _numeric(name: str, filled: pa.Array, quantity: str) -> Column:
    notation, values = _likely_values(Parsed(filled, quantity))
    column = Column(name, ("number", "bin", "missing"), quantity=quantity, notation=notation)
    if not len(values):
        return column
    values = np.clip(values, -1e300, 1e300)  # so that differences stay finite
    low, center, high = np.quantile(values, [0.25, 0.5, 0.75], method="inverted_cdf")
    scale = (high - low) / _NORMAL_QUARTILE_RANGE
    if not scale:  # Most cells are equal, as in a column of rare counts.
        distances = np.abs(values[values != center] - center)
        scale = np.quantile(distances, 0.5, method="lower") if len(distances) > 1 else 1.0
    distinct = np.unique(values)
    if len(distinct) <= _BINS:
        edges = distinct[:-1]
    else:
        edges = np.unique(np.quantile(values, np.arange(1, _BINS) / _BINS, method="inverted_cdf"))
    return dataclasses.replace(
        column, center=float(center), scale=float(scale), edges=tuple(edges.tolist())
    )


def _infer_numeric(name: str, filled: pa.Array, quantity: str, odd_cell: str) -> Column:
    parsed = Parsed(filled, quantity)
    _, values = _likely_values(parsed)
    if parsed.unreadable.any():
        odd_cell = filled[int(parsed.unreadable.argmax())].as_py()[:40]
    column = dataclasses.replace(_numeric(name, filled, quantity), odd_cell=odd_cell)
    is_whole = quantity == "number" and (values == np.floor(values)).all()
    # Long ids that differ in their last digits are one float64, so those are counted as text.
    is_long = np.abs(values).max(initial=0) >= 2**53
    distinct = len(filled.unique()) if is_long else len(np.unique(values))
    if is_whole and distinct == len(filled) >= _FEW_VALUES and _ID_NAME.fullmatch(name):
        return Column(name, why_ignored=_ROW_ID)
    repeats = distinct <= max(_NEARLY_ALL_DISTINCT * len(values), _FEW_VALUES // 2)
    may_be_codes = is_whole or len(filled.filter(parsed.unreadable).unique()) > 2
    if may_be_codes and repeats:
        return dataclasses.replace(column, parts=(*column.parts, "category"))
    return column


def _infer_words(name: str, cells: pa.Array, is_code: bool) -> Column:
    """Text, a category or a row id."""
    filled = cells.filter(pc.not_equal(cells, ""))
    distinct = len(filled.unique())
    if is_code or not distinct:
        is_row_id = distinct == len(cells) and (distinct >= _FEW_VALUES or _ID_NAME.fullmatch(name))
        return Column(name, why_ignored=_ROW_ID) if is_row_id else _category(name, cells)
    words = 1 + pc.mean(pc.count_substring_regex(filled, r"[^|;,]\s+")).as_py()
    length = pc.mean(pc.binary_length(filled)).as_py()
    is_list = matches(filled, r"\||\S[;,] ?\S").mean() > 0.1
    repeats = distinct <= len(filled) / 2 or (distinct <= _FEW_VALUES and words < 2 and length < 16)
    if words >= 4 or length > 60 or not (repeats or matches(filled, r"\S\|\S").mean() > 0.5):
        return Column(name, ("words", "characters"))
    column = _category(name, cells)
    if is_list or (words > 1.5 and distinct > _FEW_VALUES) or words >= 2:
        return dataclasses.replace(column, parts=("category", "words"))
    return column


def _category(name: str, cells: pa.Array) -> Column:
    """A category, whose letter case matters only if training has both "k" and "K"."""
    distinct = cells.unique()
    distinct = distinct.filter(~matches(distinct, "(?i)^(true|false)$"))
    cased, folded = (category_keys(distinct, case_sensitive=x).unique() for x in (True, False))
    return Column(name, ("category",), case_sensitive=len(cased) > len(folded))

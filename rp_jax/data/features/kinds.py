"""Deciding from a sample of its cells how one column becomes features."""

import collections
import dataclasses
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rp_jax.core.errors import InputError
from rp_jax.data.features.cells import category_keys, matches
from rp_jax.data.features.quantities import Parsed, is_missing
from rp_jax.data.features.sampling import ColumnSample
from rp_jax.data.features.schema import Column, Quantity
from rp_jax.data.features.spellings import quantity_of, readings_of

MOSTLY = 0.8  # of the cells
FEW_VALUES = 20

_BINS = 16
_NORMAL_QUARTILE_RANGE = 1.349  # in standard deviations
_FEWEST_REPEATS = 0.3  # for each row, or else nearly all values are distinct
_TEXT_WORDS, _TEXT_BYTES = 4, 60  # Cells that are this long on average are text, repeated or not.
_TEXT_PARTS = ("words", "characters")
_NUMBER_PARTS = ("number", "bin", "missing")
_ROW_ID = "a different code in each row"

_CODE = r"^[\w:#-]{1,64}$"
_PLAIN_NUMBER = r"^-?\d+(\.\d+)?(e[-+]?\d+)?$"
_VECTOR = r"^(-?\d+(\.\d+)?(e-?\d+)?\|)*-?\d+\.\d+(e-?\d+)?\|-?\d"
_WORD_BREAK = r"[^|;,]\s+|[\p{Han}\p{Hiragana}\p{Katakana}]{2}|\p{Thai}{4}"
_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|index|idx|key)|row\W?(number)?|unnamed: \d+)"
    r"|.*[a-z](Id|ID)|__index_level_\d+__"
)


def infer_column(name: str, sample: ColumnSample, asked: str) -> Column:
    """How to take a column: as the kind that was asked for, or else as its cells suggest."""
    if asked == "ignore":
        return Column(name, why_ignored="as asked")
    if asked == "text":
        return Column(name, _TEXT_PARTS)
    if asked == "category":
        return _category(name, sample.cells)
    if sample.values.type == pa.float64():  # Fractions need none of the checks on text below.
        values = sample.values.to_numpy(zero_copy_only=False)
        values = values[np.isfinite(values)]
        if (values != np.floor(values)).any():
            return _numeric(name, Quantity("number"), ".", values)
    filled = sample.cells.filter(pc.invert(is_missing(sample.cells)))
    quantity, parsed = _likeliest_quantity(filled)
    if asked == "number":
        return _numeric(name, quantity, *likely_values(parsed, sample))
    if not len(filled):
        is_empty = len(sample.cells.unique()) == 1 and not (
            sample.odd_cell or sample.first_quantity
        )
        return Column(name, why_ignored="no values") if is_empty else _category(name, sample.cells)
    if _is_numeric(filled, parsed):
        is_padded = matches(filled, r"^0\d+$").any() and matches(filled, _CODE).all()
        if is_padded:  # such as postal codes
            return _infer_code(name, sample.cells)
        return _infer_numeric(name, sample, filled, quantity, parsed)
    if matches(filled, _VECTOR).mean() > MOSTLY:
        raise InputError(
            f"column {name!r} holds lists of measurements; give each its own column, "
            "or leave this one out with --ignore"
        )
    may_be_code = matches(filled, r"\d").mean() > 0.5 or _ID_NAME.fullmatch(name)
    if may_be_code and matches(filled, _CODE).all():
        return _infer_code(name, sample.cells)
    return _infer_words(name, filled, sample)


def likely_values(parsed: Parsed, sample: ColumnSample) -> tuple[str, np.ndarray]:
    """The column's notation if the table shows one, and the sample's finite values.

    A guess is harmless here, because ambiguous cells are refused when their rows are read.
    """
    notations = parsed.notations or sample.file_notations.intersection(parsed.ambiguous)
    notation = next(iter(notations)) if len(notations) == 1 else ""
    values = parsed.values_in(notation or next(iter(parsed.ambiguous), ""))
    return notation, values[np.isfinite(values)]


def _likeliest_quantity(filled: pa.Array) -> tuple[Quantity, Parsed]:
    """What most of a few cells are, and the cells read as that. Plain text is not read at all."""
    probes = filled.take(np.linspace(0, len(filled) - 1, min(len(filled), 50), dtype=int))
    if matches(probes, _PLAIN_NUMBER).all():  # the usual case, which a wide table has many times
        return Quantity("number"), Parsed(filled, Quantity("number"))
    votes = collections.Counter(filter(None, map(quantity_of, probes.unique().to_pylist())))
    quantity = votes.most_common(1)[0][0] if votes else Quantity("number")
    return quantity, Parsed(filled if votes else filled[:0], quantity)


def _is_numeric(filled: pa.Array, parsed: Parsed) -> bool:
    if not len(parsed.values):
        return False
    if 1 - parsed.unreadable.mean() >= MOSTLY:
        return True
    # A word such as "unknown" may fill most of a column of measurements.
    words = filled.filter(parsed.unreadable).unique()
    return len(words) <= 2 and len(filled.unique()) - len(words) > FEW_VALUES


def _numeric(name: str, quantity: Quantity, notation: str, values: np.ndarray) -> Column:
    """A column of numbers. Its center, scale and bins are quantiles, which no single row moves."""
    parts = (*_NUMBER_PARTS, "calendar") if quantity.kind == "date" else _NUMBER_PARTS
    column = Column(name, parts, quantity=quantity, notation=notation)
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


def _infer_numeric(
    name: str, sample: ColumnSample, filled: pa.Array, quantity: Quantity, parsed: Parsed
) -> Column:
    """A number, which may also be a category, or a row id."""
    notation, values = likely_values(parsed, sample)
    odd_cells = filled.filter(parsed.unreadable).unique()
    odd_cell = odd_cells[0].as_py()[:40] if len(odd_cells) else ""
    if not odd_cell and sample.odd_cell and not readings_of(sample.odd_cell, quantity):
        odd_cell = sample.odd_cell
    column = dataclasses.replace(_numeric(name, quantity, notation, values), odd_cell=odd_cell)
    is_whole = quantity.kind == "number" and (values == np.floor(values)).all()
    # Long ids that differ in their last digits are one float64, so those are counted as text.
    is_long = np.abs(values).max(initial=0) >= 2**53
    distinct = len(filled.unique()) if is_long else len(np.unique(values))
    if is_whole and distinct == len(sample.cells) > 2 and _ID_NAME.fullmatch(name):
        return Column(name, why_ignored=_ROW_ID)
    # A sampled row's twin is itself sampled with probability `share`, so the sample shows too few.
    repeats = (len(values) - distinct) / max(len(values), 1) / sample.share
    may_be_codes = is_whole or len(odd_cells) > 2
    if may_be_codes and (repeats >= _FEWEST_REPEATS or distinct <= FEW_VALUES // 2):
        return dataclasses.replace(column, parts=(*_NUMBER_PARTS, "category"))
    return column


def _infer_code(name: str, cells: pa.Array) -> Column:
    """A category, or a row id."""
    fewest = 3 if _ID_NAME.fullmatch(name) else FEW_VALUES
    if len(cells.unique()) == len(cells) >= fewest:
        return Column(name, why_ignored=_ROW_ID)
    return _category(name, cells)


def _infer_words(name: str, filled: pa.Array, sample: ColumnSample) -> Column:
    """Text, a category, or a category whose values are made of words."""
    distinct = len(filled.unique())
    words = 1 + pc.mean(pc.count_substring_regex(filled, _WORD_BREAK)).as_py()
    length = pc.mean(pc.binary_length(filled)).as_py()
    repeats = distinct <= len(filled) / 2 or (distinct <= FEW_VALUES and words < 2 and length < 16)
    is_barred_list = matches(filled, r"\S\|\S").mean() > 0.1
    if words >= _TEXT_WORDS or length > _TEXT_BYTES or not (repeats or is_barred_list):
        return Column(name, _TEXT_PARTS)
    column = _category(name, sample.cells)
    is_list = matches(filled, r"\S ?[|;,] ?\S").mean() > 0.1
    has_pieces = matches(filled, r"[\pL\pN][^\pL\pN\pM]+[\pL\pN]").mean() > 0.5
    if is_list or words >= 2 or (has_pieces and distinct > FEW_VALUES):
        return dataclasses.replace(column, parts=("category", "words"))
    return column


def _category(name: str, cells: pa.Array) -> Column:
    """A category. Letter case matters only if it tells codes apart, such as "k" and "K"."""
    distinct = cells.unique()
    codes = distinct.filter(matches(distinct, r"^..?$|^\S*\d\S*$"))
    cased, folded = (category_keys(codes, case_sensitive=x).unique() for x in (True, False))
    return Column(name, ("category",), case_sensitive=len(cased) > len(folded))

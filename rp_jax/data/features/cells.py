"""A table's cells as text, which is what every format has in common.

Typed values are written out as a CSV file would hold them. All later steps see only that text, so
the same data gives the same features wherever it comes from.
"""

import re
import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

TEXT = pa.large_string()

_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u2060\ufe0e\ufe0f\ufeff]")


def as_text(array: pa.Array) -> pa.Array:
    """Values of any plain type as text. A list's items are joined by "|"."""
    if pa.types.is_dictionary(array.type):
        return as_text(array.dictionary_decode())
    if pa.types.is_floating(array.type):
        values = array.to_numpy(zero_copy_only=False).astype(np.float64)
        return pc.if_else(np.isnan(values), "", with_plain_integers(array.cast(TEXT), values))
    if pa.types.is_duration(array.type):
        return as_text(pa.array(array.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s")))
    if hasattr(array.type, "value_type"):
        lists = array.cast(pa.large_list(array.type.value_type))
        items = pa.LargeListArray.from_arrays(lists.offsets, as_text(lists.values))
        return pc.if_else(lists.is_null(), "", pc.binary_join(items, pa.scalar("|", TEXT)))
    if isinstance(array.type, pa.UuidType):
        return pa.array([str(item or "") for item in array.to_pylist()], TEXT)
    return array.cast(TEXT).fill_null("")


def with_plain_integers(cells: pa.Array, values: np.ndarray) -> pa.Array:
    """`cells`, with those whose value is a whole number spelled like "3", not "3.0" or "3e0"."""
    is_exact = (np.abs(values) < 2**53) & (values == np.floor(values))
    integers = pa.array(np.where(is_exact, values, 0).astype(np.int64))
    return pc.if_else(is_exact, integers.cast(TEXT), cells)


def buffers(cells: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Views of Arrow's int64 `[n + 1]` offsets and of the UTF-8 bytes that they point into."""
    _, offsets, data = cells.buffers()
    start = cells.offset
    offsets = np.frombuffer(offsets or bytes(8), np.int64)[start : start + len(cells) + 1]
    data = np.frombuffer(data or b"", np.uint8)
    offsets.flags.writeable = data.flags.writeable = False  # so that kernels compile only once
    return offsets, data


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    """`[n]`, true where a cell contains the regular expression."""
    return pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False)


def normalize(text: str) -> str:
    """One spelling for text that looks the same, such as full-width and ordinary letters."""
    if text.isascii():
        return text
    return unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).replace("’", "'")


def fold(text: str) -> str:
    return normalize(text).casefold()


def map_non_ascii(cells: pa.Array, function: Callable[[str], str]) -> pa.Array:
    """Applies `function` to the cells that are not plain ASCII, which are often few."""
    is_other = pc.invert(pc.string_is_ascii(cells))
    if not is_other.true_count:
        return cells
    changed = [function(cell) for cell in cells.filter(is_other).to_pylist()]
    return pc.replace_with_mask(cells, is_other, pa.array(changed, TEXT))


def category_keys(cells: pa.Array, *, case_sensitive: bool) -> pa.Array:
    """The text that identifies each cell's category."""
    if case_sensitive:
        cells = map_non_ascii(cells, normalize)
    else:
        cells = pc.ascii_lower(map_non_ascii(cells, fold))
    # A data frame turns 3 into 3.0 as soon as the column has a gap.
    if pc.match_substring(cells, ".0").true_count:
        cells = pc.replace_substring_regex(cells, r"^(-?\d+)\.0+$", r"\1")
    return cells


def plain_text(value: Any) -> str:
    """A Python value as `as_text` writes it."""
    if isinstance(value, str):  # Arrow refuses half of a surrogate pair.
        return value if value.isascii() else value.encode(errors="replace").decode()
    if isinstance(value, list | tuple | np.ndarray):
        return "|".join(map(plain_text, value))
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if str(value) in ("None", "nan", "NaT", "<NA>") else str(value)

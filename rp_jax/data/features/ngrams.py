"""Hashing cells, and counting their word and character n-grams, on Arrow's buffers."""

import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rp_jax.core.sparse import Csr
from rp_jax.data.features import ngram_kernels
from rp_jax.data.features.cells import buffers, fold, map_non_ascii

_WRITTEN_WITHOUT_SPACES = ("CJK", "HIRAGANA", "KATAKANA")


def _class_of(character: str) -> int:
    category = unicodedata.category(character)
    if character.isspace() or character == "|" or category == "Cc":
        return ngram_kernels.SPACE
    if unicodedata.name(character, "").startswith(_WRITTEN_WITHOUT_SPACES):
        return ngram_kernels.SYMBOL
    return (
        ngram_kernels.LETTER if category[0] in "LMN" or character == "_" else ngram_kernels.SYMBOL
    )


# Classing all of Unicode takes a second, so characters are filled in when they are first met.
_CLASSES = np.zeros(0x110000, np.uint8)
_CLASSES[:128] = [_class_of(chr(code)) for code in range(128)]


def fold_cells(cells: pa.Array) -> pa.Array:
    """Normalized and case-folded text, as `count_ngrams` takes it."""
    cells = pc.ascii_lower(map_non_ascii(cells, fold))
    for code in ngram_kernels.unknown_characters(*buffers(cells), _CLASSES):
        _CLASSES[code] = _class_of(chr(code))
    return cells


def hash_cells(cells: pa.Array) -> np.ndarray:
    """int64 `[n]`, a hash of each cell's bytes below 2⁴⁷."""
    return ngram_kernels.hash_cells(*buffers(cells))


def count_ngrams(folded: pa.Array, kind: str) -> Csr:
    """The hashes and counts of each cell's "words" or "characters", in order of appearance."""
    return _count(folded, kind, with_spans=False)[0]


def name_ngrams(folded: pa.Array, kind: str, wanted: np.ndarray) -> dict[int, str]:
    """The text of the n-grams in `folded` whose hashes are wanted."""
    rows, spans = _count(folded, kind, with_spans=True)
    positions = np.flatnonzero(np.isin(rows.ids, wanted))
    hashes, firsts = np.unique(rows.ids[positions], return_index=True)
    names = {}
    for found, position in zip(hashes.tolist(), positions[firsts], strict=True):
        padded = f" {folded[rows.row_of(position)].as_py()} "
        text = "".join(
            " " if _CLASSES[ord(character)] == ngram_kernels.SPACE else character
            for character in padded[slice(*spans[position])]
        )
        names[found] = " ".join(text.split()) if kind == "words" else text
    return names


def _count(folded: pa.Array, kind: str, *, with_spans: bool) -> tuple[Csr, np.ndarray]:
    offsets, data = buffers(folded)
    of_words = kind == "words"
    per_byte = 2 if of_words else ngram_kernels.NGRAMS_PER_CHARACTER
    lengths = np.diff(offsets) + 2  # with a space at each end
    most, longest = per_byte * int(lengths.sum()), int(lengths.max(initial=0))
    rows = Csr(np.zeros(len(offsets), np.int64), np.empty(most, np.int64), np.empty(most, "f4"))
    spans = np.empty((most if with_spans else 0, 2), np.int32)
    slots = np.zeros(ngram_kernels.slot_count(per_byte * longest), np.uint32)
    codes = np.empty(longest, np.uint32)
    kernel = ngram_kernels.count_words if of_words else ngram_kernels.count_characters
    kernel(offsets, data, _CLASSES, codes, slots, *rows, spans)
    return rows.trimmed(), spans

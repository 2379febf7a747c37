"""Hashing cells, and counting their word and character n-grams, on Arrow's buffers."""

import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rp_jax.core.sparse import Csr
from rp_jax.data.features import ngram_kernels
from rp_jax.data.features.cells import TEXT, buffers, fold, normalize

_WRITTEN_WITHOUT_SPACES = ("CJK", "HIRAGANA", "KATAKANA")
_JOINED_TO_A_SYLLABLE = ("HANGUL JUNGSEONG", "HANGUL JONGSEONG")

# Going through all of Unicode takes seconds, so characters are filled in when they are first met.
_CLASSES = np.zeros(0x110000, np.uint8)
_FOLDED = np.zeros(0x110000, np.uint32)  # in lower case, and every space as a blank
_FOLDS_ALONE = np.zeros(0x110000, bool)  # whether `_FOLDED` is right whatever the neighbours


def _class_of(character: str) -> int:
    category = unicodedata.category(character)
    if character.isspace() or character == "|" or category == "Cc":
        return ngram_kernels.SPACE
    if unicodedata.name(character, "").startswith(_WRITTEN_WITHOUT_SPACES):
        return ngram_kernels.SYMBOL
    return (
        ngram_kernels.LETTER if category[0] in "LMN" or character == "_" else ngram_kernels.SYMBOL
    )


def _learn(code: int) -> None:
    """Fills in the tables, in an order that lets other threads read them meanwhile."""
    character = chr(code)
    folded, kind = character.casefold(), _class_of(character)
    if len(folded) == 1 and folded != character:
        _learn(ord(folded))
    _FOLDED[code] = ord(" " if kind == ngram_kernels.SPACE else folded[0])
    _CLASSES[code] = kind
    _FOLDS_ALONE[code] = (
        len(folded) == 1
        and normalize(2 * character) == 2 * character
        and not unicodedata.category(character).startswith("M")
        and not unicodedata.name(character, "").startswith(_JOINED_TO_A_SYLLABLE)
    )


for _code in range(128):
    _learn(_code)


def prepare(cells: pa.Array) -> pa.Array:
    """Text as `count_ngrams` takes it: Python folds the cells that the kernels' table cannot."""
    is_hard = pa.array(ngram_kernels.has_other_characters(*buffers(cells), _FOLDS_ALONE))
    if not is_hard.true_count:
        return cells
    hard = cells.filter(is_hard).to_pylist()
    folded = [fold(cell) for cell in hard]
    codes = np.frombuffer("".join(hard + folded).encode("utf-32-le"), "<u4")
    for code in np.unique(codes[_CLASSES[codes] == ngram_kernels.UNKNOWN]).tolist():
        _learn(code)
    return pc.replace_with_mask(cells, is_hard, pa.array(folded, TEXT))


def hash_cells(cells: pa.Array) -> np.ndarray:
    """int64 `[n]`, a hash of each cell's bytes below 2⁴⁷."""
    return ngram_kernels.hash_cells(*buffers(cells))


def count_ngrams(cells: pa.Array, kind: str) -> Csr:
    """The hashes and counts of each cell's "words" or "characters", in order of appearance."""
    return _count(cells, kind, with_spans=False)[0]


def name_ngrams(cells: pa.Array, kind: str, wanted: np.ndarray) -> dict[int, str]:
    """The text of the n-grams in `cells` whose hashes are wanted."""
    rows, spans = _count(cells, kind, with_spans=True)
    positions = np.flatnonzero(np.isin(rows.ids, wanted))
    hashes, firsts = np.unique(rows.ids[positions], return_index=True)
    names = {}
    for found, position in zip(hashes.tolist(), positions[firsts], strict=True):
        padded = f" {cells[rows.row_of(position)].as_py()} "
        text = "".join(chr(_FOLDED[ord(one)]) for one in padded[slice(*spans[position])])
        names[found] = " ".join(text.split()) if kind == "words" else text
    return names


def _count(cells: pa.Array, kind: str, *, with_spans: bool) -> tuple[Csr, np.ndarray]:
    offsets, data = buffers(cells)
    of_words = kind == "words"
    per_byte = 2 if of_words else ngram_kernels.NGRAMS_PER_CHARACTER
    lengths = np.diff(offsets) + 2  # with a space at each end
    most, longest = per_byte * int(lengths.sum()), int(lengths.max(initial=0))
    rows = Csr(np.zeros(len(offsets), np.int64), np.empty(most, np.int64), np.empty(most, "f4"))
    spans = np.empty((most if with_spans else 0, 2), np.int32)
    slots = np.zeros(ngram_kernels.slot_count(per_byte * longest), np.uint32)
    codes = np.empty(longest, np.uint32)
    kernel = ngram_kernels.count_words if of_words else ngram_kernels.count_characters
    kernel(offsets, data, _FOLDED, _CLASSES, codes, slots, rows, spans)
    return rows.trimmed(), spans

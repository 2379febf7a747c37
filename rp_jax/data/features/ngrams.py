"""Hashing cells, and counting their word and character n-grams, straight from Arrow's buffers.

Saved models depend on these hashes, so they must never change. A hash starts at `_SEED`, takes in
one value at a time with `_absorb`, and keeps its top 47 bits after a last multiplication.
"""

import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba.extending import register_jitable

from rp_jax.core.sparse import Csr
from rp_jax.cpu.runtime import cpu_kernel
from rp_jax.data.features.cells import buffers, fold, map_non_ascii
from rp_jax.data.features.schema import PART_SHIFT

_SEED = np.uint64(0x9E3779B97F4A7C15)
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)  # SplitMix64's
_SHORTEST, _LONGEST = 2, 5  # characters in an n-gram
_BLANK, _APOSTROPHE = ord(" "), ord("'")

# What a character is to the tokenizer. A symbol is a token by itself.
_UNKNOWN, _SPACE, _LETTER, _SYMBOL = range(4)
_WRITTEN_WITHOUT_SPACES = ("CJK", "HIRAGANA", "KATAKANA")


def _class_of(character: str) -> int:
    category = unicodedata.category(character)
    if character.isspace() or character == "|" or category == "Cc":
        return _SPACE
    if unicodedata.name(character, "").startswith(_WRITTEN_WITHOUT_SPACES):
        return _SYMBOL
    return _LETTER if category[0] in "LMN" or character == "_" else _SYMBOL


# Classing all of Unicode takes a second, so characters are filled in when they are first met.
_CLASSES = np.zeros(0x110000, np.uint8)
_CLASSES[:128] = [_class_of(chr(code)) for code in range(128)]


def fold_cells(cells: pa.Array) -> pa.Array:
    """Normalized and case-folded text, as `count_ngrams` takes it."""
    cells = pc.ascii_lower(map_non_ascii(cells, fold))
    for code in _unknown_characters(*buffers(cells), _CLASSES):
        _CLASSES[code] = _class_of(chr(code))
    return cells


def hash_cells(cells: pa.Array) -> np.ndarray:
    """int64 `[n]`, a hash of each cell's bytes below 2⁴⁷."""
    return _hash_cells(*buffers(cells))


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
        cell = folded[rows.row_of(position)].as_py()
        spaced = "".join(" " if _CLASSES[ord(c)] == _SPACE else c for c in f" {cell} ")
        text = spaced[slice(*spans[position])]
        names[found] = " ".join(text.split()) if kind == "words" else text
    return names


def _count(folded: pa.Array, kind: str, *, with_spans: bool) -> tuple[Csr, np.ndarray]:
    offsets, data = buffers(folded)
    of_words = kind == "words"
    per_byte = 2 if of_words else _LONGEST - _SHORTEST + 1
    lengths = np.diff(offsets) + 2  # with a space at each end
    most, longest = per_byte * int(lengths.sum()), int(lengths.max(initial=0))
    rows = Csr(np.zeros(len(offsets), np.int64), np.empty(most, np.int64), np.empty(most, "f4"))
    spans = np.empty((most if with_spans else 0, 2), np.int32)
    slots = np.zeros(_slot_count(per_byte * longest), np.uint32)
    codes = np.empty(longest, np.uint32)
    kernel = _count_words if of_words else _count_characters
    kernel(offsets, data, _CLASSES, codes, slots, *rows, spans)
    return rows.trimmed(), spans


@register_jitable
def _absorb(state: np.uint64, value: int | np.uint64) -> np.uint64:
    state = (state ^ np.uint64(value)) * _MULTIPLIERS[0]
    return state ^ (state >> np.uint64(32))


@register_jitable
def _finish(state: np.uint64) -> np.int64:
    return np.int64((state * _MULTIPLIERS[1]) >> np.uint64(64 - PART_SHIFT))


@register_jitable
def _slot_count(entries: int) -> int:
    """A power of two that leaves a hash table at least half empty, and a small one far emptier."""
    size = 4096
    while size < 2 * entries:
        size *= 2
    return size


@register_jitable(inline="always")
def _next_character(data: np.ndarray, at: int) -> tuple[int, int]:
    """The code point that starts at a byte of valid UTF-8, and where the next one starts."""
    code, length = np.int64(data[np.uint64(at)]), 1
    if code >= 0x80:
        length = 2 if code < 0xE0 else 3 if code < 0xF0 else 4
        code &= 0x7F >> length
        for following in range(at + 1, at + length):
            code = code << 6 | data[np.uint64(following)] & 0x3F
    return code, at + length


@register_jitable
def _decode(data: np.ndarray, at: int, stop: int, classes: np.ndarray, codes: np.ndarray) -> int:
    """Writes a cell's code points between two blanks, with every space as a blank. Counts them."""
    codes[0], length = _BLANK, 1
    while at < stop:
        code, at = _next_character(data, at)
        codes[np.uint64(length)] = _BLANK if classes[np.uint64(code)] == _SPACE else code
        length += 1
    codes[length] = _BLANK
    return length + 1


@register_jitable(inline="always")
def _tally(
    found: np.int64,
    row_start: int,
    end: int,
    mask: int,
    slots: np.ndarray,
    ids: np.ndarray,
    counts: np.ndarray,
) -> int:
    """Counts a hash in the row `ids[row_start:end]`, and returns the row's new end.

    A slot holds a position in `ids` plus one. Positions before `row_start` mean that the slot is
    free, so the table needs no clearing between rows. Unsigned indices spare Numba's check for
    negative ones.
    """
    slot = np.uint64(found & mask)
    while slots[slot] > row_start and ids[np.uint64(slots[slot] - 1)] != found:
        slot = np.uint64((np.int64(slot) + 1) & mask)
    if slots[slot] > row_start:
        counts[np.uint64(slots[slot] - 1)] += 1
    else:
        ids[np.uint64(end)], counts[np.uint64(end)] = found, 1
        end += 1
        slots[slot] = end
    return end


@cpu_kernel
def _count_words(
    offsets: np.ndarray,
    data: np.ndarray,
    classes: np.ndarray,
    codes: np.ndarray,
    slots: np.ndarray,
    indptr: np.ndarray,
    ids: np.ndarray,
    counts: np.ndarray,
    spans: np.ndarray,
) -> None:
    end = 0
    for row in range(len(offsets) - 1):
        length = _decode(data, offsets[row], offsets[row + 1], classes, codes)
        row_start, mask = end, _slot_count(2 * length) - 1
        at, previous_start, previous = 1, 0, _SEED
        while at < length:
            start, code = at, codes[np.uint64(at)]
            at += 1
            if code == _BLANK:
                continue
            state = _absorb(_SEED, code)
            while classes[code] == _LETTER:
                following = codes[np.uint64(at)]
                if classes[following] != _LETTER and not (
                    following == _APOSTROPHE and classes[codes[at + 1]] == _LETTER
                ):
                    break
                state = _absorb(state, following)
                at += 1
            pair = _absorb(_absorb(previous, _BLANK), state)
            for is_pair in range(2 if previous_start else 1):
                if len(spans):
                    spans[end, 0], spans[end, 1] = previous_start if is_pair else start, at
                found = _finish(pair if is_pair else state)
                end = _tally(found, row_start, end, mask, slots, ids, counts)
            previous_start, previous = start, state
        indptr[row + 1] = end


@cpu_kernel
def _count_characters(
    offsets: np.ndarray,
    data: np.ndarray,
    classes: np.ndarray,
    codes: np.ndarray,
    slots: np.ndarray,
    indptr: np.ndarray,
    ids: np.ndarray,
    counts: np.ndarray,
    spans: np.ndarray,
) -> None:
    end = 0
    for row in range(len(offsets) - 1):
        length = _decode(data, offsets[row], offsets[row + 1], classes, codes)
        row_start, mask = end, _slot_count((_LONGEST - _SHORTEST + 1) * length) - 1
        for start in range(length - 1):
            if codes[start] == _BLANK and codes[start + 1] == _BLANK:
                continue
            state = _absorb(_SEED, codes[start])
            for last in range(start + 1, start + _LONGEST):
                code = codes[np.uint64(last)]
                state = _absorb(state, code)
                if len(spans):
                    spans[end, 0], spans[end, 1] = start, last + 1
                end = _tally(_finish(state), row_start, end, mask, slots, ids, counts)
                if code == _BLANK:
                    break
        indptr[row + 1] = end


@cpu_kernel
def _hash_cells(offsets: np.ndarray, data: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(offsets) - 1, np.int64)
    for row in range(len(hashes)):
        state = _SEED
        for byte in data[offsets[row] : offsets[row + 1]]:
            state = _absorb(state, byte)
        hashes[row] = _finish(state)
    return hashes


@cpu_kernel
def _unknown_characters(offsets: np.ndarray, data: np.ndarray, classes: np.ndarray) -> list[int]:
    unknown = set()
    at = offsets[0]
    while at < offsets[-1]:
        code, at = _next_character(data, at)
        if code >= 0x80 and classes[code] == _UNKNOWN:
            unknown.add(code)
    return list(unknown)

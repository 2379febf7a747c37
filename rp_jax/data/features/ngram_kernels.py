"""The Numba kernels that hash text.

Saved models depend on these hashes, so they must never change. A hash starts at `_SEED`, takes in
one value at a time with `_absorb`, and keeps its top 47 bits after a last multiplication.
"""

import numpy as np
from numba.extending import register_jitable

from rp_jax.core.sparse import Csr
from rp_jax.cpu.runtime import cpu_kernel
from rp_jax.data.features.schema import PART_SHIFT

_SEED = np.uint64(0x9E3779B97F4A7C15)
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)  # SplitMix64's
_LONGEST = 5  # characters in an n-gram; the shortest has two
NGRAMS_PER_CHARACTER = _LONGEST - 1
_BLANK, _APOSTROPHE = ord(" "), ord("'")

# What a character is to the tokenizer. A symbol is a token by itself.
UNKNOWN, SPACE, LETTER, SYMBOL = range(4)


@register_jitable
def _absorb(state: np.uint64, value: int | np.uint64) -> np.uint64:
    state = (state ^ np.uint64(value)) * _MULTIPLIERS[0]
    return state ^ (state >> np.uint64(32))


@register_jitable
def _finish(state: np.uint64) -> np.int64:
    return np.int64((state * _MULTIPLIERS[1]) >> np.uint64(64 - PART_SHIFT))


@register_jitable
def slot_count(entries: int) -> int:
    """A power of two that leaves a hash table at least half empty, and a small one far emptier."""
    size = 4096
    while size < 2 * entries:
        size *= 2
    return size


@register_jitable(inline="always")
def _next_character(data: np.ndarray, at: int) -> tuple[np.int64, int]:
    """The code point that starts at a byte of valid UTF-8, and where the next one starts."""
    code, length = np.int64(data[np.uint64(at)]), 1
    if 0x80 <= code < 0xE0:  # as in most alphabets, and much quicker without the loop
        return (code & 0x1F) << 6 | data[np.uint64(at + 1)] & 0x3F, at + 2
    if code >= 0xE0:
        length = 3 if code < 0xF0 else 4
        code &= 0x7F >> length
        for following in range(at + 1, at + length):
            code = code << 6 | data[np.uint64(following)] & 0x3F
    return code, at + length


@register_jitable
def _decode(data: np.ndarray, at: int, stop: int, folded: np.ndarray, codes: np.ndarray) -> int:
    """Writes a cell's folded code points between two blanks, and counts them."""
    codes[0], length = _BLANK, 1
    while at < stop:
        code, at = _next_character(data, at)
        codes[np.uint64(length)] = folded[np.uint64(code)]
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


@register_jitable
def _continues_word(codes: np.ndarray, at: int, classes: np.ndarray) -> bool:
    """Whether a letter comes next, or an apostrophe and then a letter, as in "don't"."""
    code = codes[np.uint64(at)]
    return classes[codes[at + 1] if code == _APOSTROPHE else code] == LETTER


@cpu_kernel
def count_words(
    offsets: np.ndarray,
    data: np.ndarray,
    folded: np.ndarray,
    classes: np.ndarray,
    codes: np.ndarray,
    slots: np.ndarray,
    rows: Csr,
    spans: np.ndarray,
) -> None:
    """Counts each cell's tokens, and its pairs of neighbouring tokens, into sparse rows.

    Args:
        offsets: `[n + 1]`, where each cell starts in `data`.
        data: UTF-8 bytes.
        folded: What each code point counts as.
        classes: The class of each code point.
        codes: Working space for the longest cell's code points.
        slots: Zeros, for the hash table of the longest cell.
        rows: Filled in with hashes and their counts.
        spans: `[entries, 2]`, filled in with each entry's range in `codes`, unless it is empty.
    """
    indptr, ids, counts = rows
    end = 0
    for row in range(len(offsets) - 1):
        length = _decode(data, offsets[row], offsets[row + 1], folded, codes)
        row_start, mask = end, slot_count(2 * length) - 1
        at, previous_start, previous = 1, 0, _SEED
        while at < length:
            start, code = at, codes[np.uint64(at)]
            at += 1
            if code == _BLANK:
                continue
            state = _absorb(_SEED, code)
            while classes[code] == LETTER and _continues_word(codes, at, classes):
                state = _absorb(state, codes[np.uint64(at)])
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
def count_characters(
    offsets: np.ndarray,
    data: np.ndarray,
    folded: np.ndarray,
    classes: np.ndarray,
    codes: np.ndarray,
    slots: np.ndarray,
    rows: Csr,
    spans: np.ndarray,
) -> None:
    """As `count_words`, for runs of characters within a word that has a blank at each end."""
    indptr, ids, counts = rows
    end = 0
    for row in range(len(offsets) - 1):
        length = _decode(data, offsets[row], offsets[row + 1], folded, codes)
        row_start, mask = end, slot_count(NGRAMS_PER_CHARACTER * length) - 1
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
def hash_cells(offsets: np.ndarray, data: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(offsets) - 1, np.int64)
    for row in range(len(hashes)):
        state = _SEED
        for byte in data[offsets[row] : offsets[row + 1]]:
            state = _absorb(state, byte)
        hashes[row] = _finish(state)
    return hashes


@cpu_kernel
def has_other_characters(offsets: np.ndarray, data: np.ndarray, known: np.ndarray) -> np.ndarray:
    """`[n]`, true where a cell has a code point beyond ASCII that is not `known`."""
    found = np.zeros(len(offsets) - 1, np.bool_)
    for row in range(len(found)):
        at, stop, all_known = offsets[row], offsets[row + 1], True
        while at < stop:
            code, at = _next_character(data, at)
            if code >= 0x80:
                all_known &= known[np.uint64(code)]
        found[row] = not all_known
    return found

"""The first field of a LIBSVM row: a number, a word, several labels such as `1,5`, or nothing."""

import re
import sys
from collections.abc import Callable, Iterable

import numpy as np

from rp_jax.core.errors import InputError
from rp_jax.data.blocks import is_text, labels_as_text
from rp_jax.data.readers import libsvm_faults as faults
from rp_jax.data.readers.libsvm_faults import NUMBER, quoted
from rp_jax.data.readers.options import MAX_LABELS, ReadOptions, Request
from rp_jax.data.readers.scanner import Chunk
from rp_jax.system import resources

MAX_LABEL_LENGTH = 256

_MISSING = re.compile(r"[+-]?(nan|inf|infinity)|na|n/a|null|none|[-.?]", re.IGNORECASE)
_BROKEN_NUMBER = re.compile(f"[−–]?{NUMBER}")  # It overflows, or has a typographic minus.
_WHOLE_NUMBER = re.compile(r"[+-]?[0-9]{1,18}")
_PLAIN_WORD = re.compile(r"[^\0-\x1f\",;:|]*")
_DECIMAL_COMMA = re.compile(r"[+-][0-9]+,[0-9]+|[0-9]+,0[0-9]+|[+-]?[0-9]+,[0-9]+[eE][+-]?[0-9]+")


class LabelReader:
    """Reads the labels of one file or one set of part files, chunk by chunk.

    Some fields are right in one kind of file and wrong in another: `NA` is a class among words and
    a missing value among numbers. Such a field leaves a doubt, on which `finish` rules.
    """

    def __init__(self, options: ReadOptions, request: Request) -> None:
        self._options, self._request = options, request
        self._doubts: dict[str, str] = {}  # for each kind of doubt, the first one's error
        self._names: set[str] = set()  # the labels in fields such as 1,5
        self._has_words = options.text_labels
        self._has_lists = bool(options.label_names)
        self._has_features = self._has_fractions = False
        self._longest_list, self._all_end_in_zero = 0, True

    def read(self, chunk: Chunk, place_of: Callable[[int], str]) -> np.ndarray:
        """The chunk's labels. `place_of` gives a row's `file:line`.

        Returns:
            `[n, labels]` if the options name the labels. Otherwise `[n]` floats if the chunk has
            only numbers, and else strings, in which a number is written in its shortest form.
        """
        y = chunk.numbers
        is_number = np.isfinite(y)
        self._has_fractions = self._has_fractions or bool((y[is_number] % 1).any())
        to_read = ~is_number if self._request.need_labels else ~is_number & chunk.has_field
        if to_read.any():
            y = self._as_text(chunk, np.flatnonzero(to_read), place_of)
        self._has_features = self._has_features or chunk.X.nnz > 0
        if not self._request.need_labels:
            return y if is_text(y) and any(y[to_read]) else chunk.numbers
        if self._options.label_names:
            y = labels_as_text(y)
            self._names.update(names_in(y))
            return label_matrix(y, self._options.label_names)
        if self._options.text_labels:
            y = labels_as_text(y)
        return y.astype(str) if is_text(y) and not self._request.whole else y

    def finish(self, name: str) -> None:
        """Refuses what the rest of the rows have not explained."""
        is_refused = {
            "missing": not self._has_words,
            "lone word": not (self._has_words or self._has_lists),
            "no label": not self._longest_list,
            "decimal": self._longest_list == 2,
            "ends in zero": self._longest_list == 2 and self._all_end_in_zero,
            "not a number": self._has_fractions and not self._options.text_labels,
        }
        for kind, error in self._doubts.items():
            if is_refused[kind]:
                raise InputError(error)
        if self._options.label_names and (new := self._names - set(self._options.label_names)):
            print(
                f"{name}: labels that training did not have are not scored: {len(new):,}, "
                f"such as {quoted(min(new))}.",
                file=sys.stderr,
            )

    def _as_text(
        self, chunk: Chunk, rows: np.ndarray, place_of: Callable[[int], str]
    ) -> np.ndarray:
        y = labels_as_text(chunk.numbers).astype(object)
        has_features = (np.diff(chunk.X.indptr)[rows] > 0).tolist()
        labels: dict[tuple[bytes, bool], str] = {}
        for row, field, is_full in zip(
            rows.tolist(), chunk.fields(rows), has_features, strict=True
        ):
            if (label := labels.get((field, is_full))) is None:
                label = labels[field, is_full] = self._checked(chunk, row, field, place_of)
            y[row] = label
        return y

    def _checked(self, chunk: Chunk, row: int, field: bytes, place_of: Callable[[int], str]) -> str:
        def doubt(kind: str, cause: str) -> None:
            if kind not in self._doubts:
                self._doubts[kind] = f"{place_of(row)}: {cause}"

        word = field.decode(errors="backslashreplace")
        try:
            if not _PLAIN_WORD.fullmatch(word):
                self._refuse_other_formats(word, chunk, row)
            if _MISSING.fullmatch(word) or _BROKEN_NUMBER.fullmatch(word):
                if not self._request.need_labels:
                    return ""
                doubt("missing", f"label {faults.explain_number(word)}")
            elif chunk.X.indptr[row] < chunk.X.indptr[row + 1]:
                if re.fullmatch(r"[0-9]+(,[0-9]+)+", word):
                    self._has_lists = True
                elif word:
                    self._has_words = True
            elif word:  # A title or a last line of text would pass for a row without features.
                doubt("lone word", f"expected 'label id:value ...', got only {quoted(word)}")
            if not self._request.need_labels:
                return word
            if not word:
                return self._no_label(chunk.line(row), doubt)
            if word.encode() != field:
                raise InputError(f"label {quoted(word)} is not UTF-8; save the file as UTF-8")
            doubt("not a number", f"label {faults.explain_number(word)}")
            return self._several(word, doubt) if "," in word else _one_label(word)
        except InputError as error:
            raise InputError(f"{place_of(row)}: {error}") from None

    def _refuse_other_formats(self, word: str, chunk: Chunk, row: int) -> None:
        """What is refused even where labels are not needed, since it would read as wrong rows."""
        if re.search(r"[\0-\x1f]", word):
            raise InputError(faults.other_format(chunk.text) or "binary data, not LIBSVM text")
        if re.search(r"[,;\"][0-9]+:", word):
            raise InputError(faults.CSV)
        if re.fullmatch(f"{NUMBER}:{NUMBER}", word):
            raise InputError(
                f"{quoted(word)} is no label and no id:value; if it is label:weight, remove the "
                "weights, which are not read"
            )
        if not (self._has_features or chunk.X.indptr[row + 1]):
            parts = word.split(",")
            if len(set(parts)) < len(parts) or not all(map(_WHOLE_NUMBER.fullmatch, parts)):
                is_csv = re.search('[,;"]', word)
                cause = faults.CSV if is_csv else f"expected id:value, got {quoted(word)}"
                raise InputError(faults.other_format(chunk.text) or cause)

    def _no_label(self, line: bytes, doubt: Callable[[str, str], None]) -> str:
        """Among rows with several labels, this is a row to which none applies."""
        first = faults.tokens_of(line)[0]
        cause = f"the row has no label before {quoted(first)}"
        if not first.startswith("qid"):
            cause += " (if that is label:weight, remove the weights)"
        if not self._options.label_names:
            if not self._request.whole:
                raise InputError(cause)
            doubt("no label", cause)
        return ""

    def _several(self, word: str, doubt: Callable[[str, str], None]) -> str:
        decimal = f"label {quoted(word)} seems to have a decimal comma; use a point"
        if _DECIMAL_COMMA.fullmatch(word):
            raise InputError(decimal)
        if not (self._request.whole or self._options.label_names):
            raise InputError(f"{quoted(word)} is several labels, but training had one a row")
        names = [_one_label(name) for name in word.split(",")]
        self._longest_list = max(self._longest_list, len(names))
        self._all_end_in_zero = self._all_end_in_zero and names[-1] == "0"
        if not self._options.label_names:
            if names[0] == names[1] and names[0].isdigit():
                doubt("decimal", decimal)
            doubt("ends in zero", decimal)
            self._names.update(names)
            _check_label_count(len(self._names))
        return ",".join(names)


def _one_label(word: str) -> str:
    if _WHOLE_NUMBER.fullmatch(word):
        return str(int(word))
    if word in ("", "?"):
        raise InputError(f"label {word!r} is no number and no word")
    if re.match(rf"({NUMBER})?\|", word):
        raise InputError(faults.VOWPAL_WABBIT)
    if re.search('[;"]', word):
        raise InputError(f"label {quoted(word)}: write it without quotes, and several as 1,5")
    if re.search(f":{NUMBER}$", word):
        raise InputError(f"{quoted(word)} looks like label:weight; remove the weights")
    if len(word) > MAX_LABEL_LENGTH:
        raise InputError(f"label {quoted(word)} is longer than {MAX_LABEL_LENGTH} characters")
    return word


def _check_label_count(count: int) -> None:
    if count > MAX_LABELS:
        raise InputError(f"the rows have more than {MAX_LABELS:,} labels; keep the commonest")


def finished_labels(y: np.ndarray) -> tuple[np.ndarray, tuple[str, ...]]:
    """A whole file's labels as `[n]`, or if any row has several, as `[n, labels]` with names."""
    if not is_text(y):
        return y, ()
    if not any("," in field for field in set(y.tolist())):
        return y.astype(str), ()
    # Numbers come first and in their order, so that 2 is before 10.
    names = sorted(names_in(y), key=lambda x: (0, int(x)) if _WHOLE_NUMBER.fullmatch(x) else (1, x))
    return label_matrix(y, tuple(names)), tuple(names)


def names_in(fields: Iterable[str]) -> set[str]:
    return {str(name) for field in set(fields) for name in field.split(",") if name}


def label_matrix(fields: np.ndarray, names: tuple[str, ...]) -> np.ndarray:
    """float32 `[n, labels]`, with a one where a row's field has the label's name."""
    _check_label_count(len(names))
    resources.check_memory("the labels", 4 * len(fields) * len(names), "keep fewer of them")
    column_of = {name: column for column, name in enumerate(names)}
    matrix = np.zeros((len(fields), len(names)), np.float32)
    for row, field in enumerate(fields.tolist()):
        for name in field.split(","):
            if name in column_of:
                matrix[row, column_of[name]] = 1
    return matrix

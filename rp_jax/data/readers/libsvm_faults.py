"""Saying what is wrong with LIBSVM text, and what other format it may be."""

import itertools
import math
import re
from collections.abc import Sequence

CSV = "this looks like CSV; name it .csv, or write rows as 'label id:value id:value ...'"
VOWPAL_WABBIT = (
    "this looks like Vowpal Wabbit's format; remove each |namespace and write 'label id:value ...'"
)
NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,18})?"

ROWS_JUDGED = 200
"""How many of a file's first rows `looks_weighted` should be given."""

_FEWEST_ROWS_JUDGED = 10
_OTHER_FORMATS = {
    rb"\xff\xfe|\xfe\xff|(\0[^\0]|[^\0]\0){3}": "the file is UTF-16; save it as UTF-8",
    rb"PK\x03\x04": "this is a zip archive or a spreadsheet; unpack it, or save it as CSV",
    rb"\x93NUMPY": "this is a NumPy array; save it in a file named .npy",
    rb"PAR1\x15": "this is Parquet; save it in a file named .parquet",
    rb"\x89HDF|MATLAB \d": "this is HDF5 or MATLAB data; save it with scipy.sparse.save_npz",
    rb"\x80[\x02-\x05]": "this is a pickle, which is unsafe to load; use scipy.sparse.save_npz",
    rb"%%MatrixMarket": "this is Matrix Market; save it in a file named .mtx",
    rb"(?i)(%.*\s+)*@relation": "this is Weka's ARFF; save it as CSV",
    rb"\s*<[!?a-zA-Z]": "this is HTML or XML, not LIBSVM text",
    rb'\s*(\[\s*)?\{\s*"': "this is JSON; write one object a line, in a file named .jsonl",
    rb"version https://git-lfs": "this is a Git LFS pointer; run git lfs pull",
}


def other_format(text: bytes) -> str | None:
    """The format that `text` starts in, if it is a known one that is not LIBSVM's."""
    start = text[:1000].removeprefix(b"\xef\xbb\xbf")
    return next((cause for sign, cause in _OTHER_FORMATS.items() if re.match(sign, start)), None)


def line_at(text: bytes, start: int) -> bytes:
    """From `start` to the end of the line or to its comment."""
    found = re.compile(rb"[^\r\n#]*").match(text, start)
    return found[0] if found else b""


def tokens_of(line: bytes) -> list[str]:
    return [token.decode(errors="replace") for token in line.replace(b"\xc2\xa0", b" ").split()]


def explain_entry(text: bytes, row_start: int, at: int) -> str:
    """Why the token at offset `at`, in the row that starts at `row_start`, is no `id:value`."""
    line = line_at(text, row_start)
    if cause := other_format(text) or other_format(line):
        return cause
    if re.search(rb"[\0-\x08]", line):
        return "binary data, not LIBSVM text"
    row, rest = tokens_of(line), tokens_of(line_at(text, at))
    token = rest[0] if rest else repr(line)
    if any("|" in word for word in row[1:]):
        return VOWPAL_WABBIT
    if row and row[0].startswith("__label__"):
        return "this looks like fastText's format; save the labels and the texts as a CSV file"
    if re.match(r'"|\d+:[^,;]*[,;]\d+:', token) or (b":" not in line and re.search(b"[,;]", line)):
        return CSV
    if row and row[0].endswith(","):
        return "write several labels without spaces, as in 1,5"
    if all(re.fullmatch("[0-9]+", word) for word in row[1:]) and len(row) > 1 and ":" not in row[0]:
        return (
            f"{quoted(token)} is an id without a value, or a cell of a dense table; write "
            "each id as id:1, or name a table .tsv"
        )
    return _explain_token(token)


def _explain_token(token: str) -> str:
    feature, colon, value = token.partition(":")
    if not colon:
        return f"expected id:value, got {quoted(token)} (a table, or a file cut short?)"
    if feature == "qid":
        return f"qid {explain_number(value)}"
    if not re.fullmatch(r"\+?[0-9]+", feature):
        cause = "is negative" if re.fullmatch(r"-[0-9]+", feature) else "is not an integer"
        return f"id {quoted(feature)} {cause}"
    if len(digits := feature.lstrip("+0")) > 19 or int(digits or 0) >= 2**63:
        return f"id {quoted(feature)} is above the limit of 2^63 - 1"
    if re.fullmatch(f"[0-9]+:{NUMBER}", value):
        return f"{quoted(token)} looks like libffm's field:id:value; remove the fields"
    return f"id {feature}: value {explain_number(value)}" if value else f"id {feature} has no value"


def explain_number(text: str) -> str:
    if re.fullmatch(r"[+-]?\d*,\d+([eE][+-]?\d+)?", text):
        return f"{quoted(text)} has a decimal comma; use a point"
    if re.fullmatch(r"[+-]?(nan|inf|infinity)", text, re.IGNORECASE | re.ASCII):
        return f"is {'NaN' if math.isnan(float(text)) else 'infinite'}"
    if re.fullmatch(NUMBER, text):
        return f"{quoted(text)} overflows float32"
    return f"{quoted(text)} is not a number"


def quoted(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:40] + "...")


def looks_weighted(lines: Sequence[bytes]) -> bool:
    """Whether rows that have no label really start with XGBoost's `label:weight`.

    One such row cannot be told from `id:value`. Many can: their first "ids" are a few classes,
    and they break a pattern, in order or in value, that all the other entries keep.
    """
    rows = [_entries(line) for line in lines]
    if len(rows) < _FEWEST_ROWS_JUDGED or not all(rows):
        return False
    classes, weights = zip(*(row[0] for row in rows), strict=True)
    if not 2 <= len(set(classes)) <= len(rows) // 3 or min(weights) < 0:
        return False
    steps = [after[0] - before[0] for row in rows for before, after in itertools.pairwise(row[1:])]
    others_are_sorted = len(steps) >= len(rows) and min(steps) > 0
    if others_are_sorted and any(row[0][0] >= row[1][0] for row in rows if len(row) > 1):
        return True
    values = {value for row in rows for _, value in row[1:]}
    if values == {1}:
        return sum(weight != 1 for weight in weights) >= len(rows) / 4
    return bool(values) and min(weights) > max(values)


def _entries(line: bytes) -> list[tuple[int, float]]:
    pairs = (token.partition(":") for token in tokens_of(line) if not token.startswith("qid:"))
    return [(int(feature.lstrip("+0") or 0), float(value)) for feature, _, value in pairs]

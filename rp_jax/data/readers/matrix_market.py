"""Matrix Market files, checked and then read by SciPy.

SciPy's reader ignores what follows a number, so that 0,75 reads as 0, and it crashes on a zero byte
or an empty array. It also aborts if a seek in a file fails, so it gets the bytes in memory.
"""

import io
import re
from typing import Any

import scipy.io

from rp_jax.core.errors import InputError
from rp_jax.data.readers.libsvm_faults import NUMBER, line_at, quoted
from rp_jax.data.readers.opening import name_of, open_decompressed

_HEADER = re.compile(rb"(?:[ \t\r]*(?:%.*)?\n)*.*")  # the banner, comments, and the line of sizes
_HEADER_BYTES = 1 << 20


def load(path: str) -> Any:
    """A SciPy matrix, or an array if the file is dense. The file's column 1 is column 0."""
    text, name = _text_of(path), name_of(path)
    rows, columns, _, layout, field, _ = scipy.io.mminfo(io.BytesIO(text))
    if not rows or not columns:
        raise InputError(f"{name}: the matrix is empty")
    if field == "complex":
        raise InputError(f"{name}: expected real numbers, got complex ones")
    parts = {"row": "[0-9]+", "column": "[0-9]+"} if layout == "coordinate" else {}
    if field != "pattern":
        parts[f"{field}-value"] = "-?[0-9]+" if "integer" in field else NUMBER
    entry = r"[ \t]+".join(parts.values())
    start_of_bad_line = re.compile(rf"\n(?![ \t]*(?:{entry})?[ \t\r]*(?:\n|\Z))".encode())
    header = _HEADER.match(text)
    if header and (found := start_of_bad_line.search(text, header.end())):
        number = text.count(b"\n", 0, found.end()) + 1
        line = line_at(text, found.end()).decode(errors="replace")
        raise InputError(f"{name}:{number}: expected '{' '.join(parts)}', got {quoted(line)}")
    return scipy.io.mmread(io.BytesIO(text), spmatrix=False)


def dense_width(path: str) -> int | None:
    _, columns, _, layout, *_ = scipy.io.mminfo(io.BytesIO(_text_of(path, _HEADER_BYTES)))
    return columns if layout == "array" else None


def _text_of(path: str, size: int = -1) -> bytes:
    with open_decompressed(path) as file:
        return file.read(size).removeprefix(b"\xef\xbb\xbf") + b"\n"

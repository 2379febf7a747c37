"""LIBSVM text: `label id:value id:value ...`, one row a line."""

import collections
import functools
import math
import os
import re
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

import numpy as np
import scipy.sparse

from rp_jax.core.errors import InputError
from rp_jax.core.sparse import Csr
from rp_jax.cpu.runtime import prefetch_map
from rp_jax.data.readers import scanner
from rp_jax.data.readers.opening import open_decompressed, reading  # noqa: F401

MAX_LINE_BYTES = 1 << 27

_CHUNK_BYTES = 1 << 20
_CSV = "this looks like CSV; LIBSVM rows are 'label id:value id:value ...'"
_NO_LABEL = r"has no label|label '\?'"

Block = tuple[Csr, np.ndarray]
"""Rows and their labels."""


class _Scanned(NamedTuple):
    block: Block
    lines: int
    fault: str | None


def read_libsvm(
    path: str | os.PathLike[str], *, need_labels: bool = True
) -> tuple[scipy.sparse.csr_matrix, np.ndarray]:
    """Reads a LIBSVM file, plain or compressed with gzip, bzip2 or xz.

    Without `need_labels`, a label may be missing or "?", and is then NaN.

    Returns:
        Rows as float32 CSR, and labels as float64. A feature's column is its id as written, so a
        file that counts from one has an empty first column.

    Raises:
        InputError: With `file:line: cause`.
    """
    try:
        X, y = joined(list(stream_libsvm(path, need_labels=need_labels)))
    except InputError as error:
        hint = "; for unlabelled rows, pass need_labels=False"
        raise InputError(f"{error}{hint * bool(re.search(_NO_LABEL, str(error)))}") from None
    d = int(X.ids.max(initial=0)) + 1
    if d == 2**63:
        raise InputError(f"{path}: id {d - 1} is one more than a SciPy matrix can hold")
    return X.to_scipy(d), y


def joined(blocks: list[Block]) -> Block:
    """The blocks as one."""
    return Csr.concatenate([X for X, _ in blocks]), np.concatenate([y for _, y in blocks])


def stream_libsvm(path: str | os.PathLike[str], *, need_labels: bool = True) -> Iterator[Block]:
    """Yields a file, or standard input for "-", in blocks. A missing label is NaN, if allowed."""
    piped = str(path) == "-"
    name = "<stdin>" if piped else str(path)
    with open_decompressed(path) as file:
        yield from parse(file, name, need_labels=need_labels, eager=piped)


def parse(
    file: IO[bytes], name: str, *, need_labels: bool = True, eager: bool = False
) -> Iterator[Block]:
    """Yields the blocks of an open file, scanning on all cores, or if `eager` as bytes arrive."""
    scan = functools.partial(_scan, need_labels=need_labels)
    results: Iterator[_Scanned]
    if eager:
        results = map(scan, _chunks(getattr(file, "read1", file.read)))
    else:
        results = prefetch_map(scan, _chunks(file.read))
    lines = rows = 0
    for block, lines_read, fault in results:
        lines, rows = lines + lines_read, rows + block[0].n
        if fault:
            raise InputError(f"{name}:{lines + 1}: {fault}")
        if block[0].n:
            yield block
    if not rows:
        raise InputError(f"{name}: the file has no rows")


def _chunks(read: Callable[[int], bytes]) -> Iterator[bytes | None]:
    """Whole lines, about a megabyte at a time, ending in a line feed. `None` if too long."""
    held: list[bytes | memoryview] = []
    size = 0
    while data := read(_CHUNK_BYTES):
        if end := data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1:
            yield b"".join([*held, memoryview(data)[:end], b"\n" * (data[end - 1] != ord("\n"))])
            held, size = [], 0
        held.append(data[end:])
        if (size := size + len(data) - end) > MAX_LINE_BYTES:
            yield None
            return
    if size:
        yield b"".join([*held, b"\n"])


def _scan(text: bytes | None, *, need_labels: bool) -> _Scanned:
    size = len(text or b"")
    labels, indptr = np.empty(size // 2 + 1), np.zeros(size // 2 + 2, np.int64)
    ids, values = np.empty(size // 4 + 1, np.int64), np.empty(size // 4 + 1, np.float32)
    fault: str | None
    if text is None:
        rows, lines, fault = 0, 0, f"the line is longer than {MAX_LINE_BYTES >> 20} MiB"
    else:
        array = np.frombuffer(text, np.uint8)
        status, at, rows, lines = scanner.scan(array, need_labels, labels, indptr, ids, values)
        fault = None if status == scanner.OK else _explain(status, text, at)
    nnz = indptr[rows]
    ids = ids[:nnz].astype(np.int32 if ids[:nnz].max(initial=0) < 2**31 else np.int64)
    X = Csr(indptr[: rows + 1].copy(), ids, values[:nnz].copy())
    return _Scanned((X, labels[:rows].copy()), lines, fault)


def _explain(status: int, text: bytes, at: int) -> str:
    """Why the scanner stopped at offset `at`."""
    line = re.split(rb"[\r\n#]", text[at:], maxsplit=1)[0]
    tokens = [token.decode(errors="replace") for token in line.replace(b"\xc2\xa0", b" ").split()]
    token = tokens[0] if tokens else repr(line)
    if text.startswith((b"\xff\xfe", b"\xfe\xff")) or re.match(rb"(\0[^\0]|[^\0]\0){3}", line):
        return "the file is UTF-16; save it as UTF-8"
    if text.startswith(b"PK\x03\x04"):
        return "this is a zip archive or a spreadsheet; unpack it, or save it as LIBSVM text"
    if re.search(rb"[\0-\x08]", line):
        return "binary data, not LIBSVM text"
    if status == scanner.REPEATED_ID:
        names = (t.partition(":")[0] for t in tokens if ":" in t and not t.startswith("qid"))
        [(feature, _)] = collections.Counter(n.lstrip("+0") or "0" for n in names).most_common(1)
        return f"id {feature} occurs twice in the row"
    if re.match(r'"|\d+:[^,;]*[,;]\d+:', token):
        return _CSV
    return _explain_label(token, line) if status == scanner.BAD_LABEL else _explain_entry(token)


def _explain_label(token: str, line: bytes) -> str:
    if token.startswith("<"):
        return "this is HTML or XML, not LIBSVM text"
    if re.fullmatch(r"(qid|\d+):[^,;]*", token):
        return f"the row has no label before {_quoted(token)}"
    if re.search("[,;]", token):
        if b":" not in line or ":" in token:
            return _CSV
        return f"label {_quoted(token)}: multi-label rows and decimal commas are not supported"
    return f"label {_explain_number(token)}"


def _explain_entry(token: str) -> str:
    feature, colon, value = token.partition(":")
    if not colon:
        return f"expected id:value, got {_quoted(token)} (a dense table, or a file cut short?)"
    if feature == "qid":
        return f"qid {_explain_number(value)}"
    if not re.fullmatch(r"\+?[0-9]+", feature):
        cause = "is negative" if re.fullmatch(r"-[0-9]+", feature) else "is not an integer"
        return f"id {_quoted(feature)} {cause}"
    if len(digits := feature.lstrip("+0")) > 19 or int(digits or 0) >= 2**63:
        return f"id {_quoted(feature)} is above the limit of 2^63 - 1"
    return (
        f"id {feature}: value {_explain_number(value)}" if value else f"id {feature} has no value"
    )


def _explain_number(text: str) -> str:
    if re.fullmatch(r"[+-]?\d*,\d+([eE][+-]?\d+)?", text):
        return f"{_quoted(text)} has a decimal comma; use a point"
    if re.fullmatch(r"[+-]?(nan|inf|infinity)", text, re.IGNORECASE):
        return f"is {'NaN' if math.isnan(float(text)) else 'infinite'}"
    if re.fullmatch(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,18})?", text):
        return f"{_quoted(text)} overflows float32"
    return f"{_quoted(text)} is not a number"


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:40] + "...")

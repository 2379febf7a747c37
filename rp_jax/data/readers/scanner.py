"""Scanning a chunk of LIBSVM text into rows, and finding each row's text again."""

import re
from typing import NamedTuple

import numpy as np

from rp_jax.core.sparse import Csr
from rp_jax.data.blocks import NO_GROUP
from rp_jax.data.readers import libsvm_faults as faults
from rp_jax.data.readers import libsvm_kernel as kernel

_UP_TO_COMMENT = re.compile(rb"[^\r\n#]*#?([^\r\n]*)")


class Chunk(NamedTuple):
    """Whole lines of text and the rows in them, up to the first fault.

    Attributes:
        text: The lines.
        X: The rows.
        numbers: float64 `[n]`. A row's first field if that is a finite number, and else NaN.
        spans: `[n, 2]` offsets of each row's first field, which is empty if it has no label.
        groups: int64 `[n]` from `qid:` fields, if there are any.
        lines: How many lines were read whole.
        first_blank: For the first blank line, the lines and the rows before it.
        fault: What is wrong with the line after those that were read.
    """

    text: bytes
    X: Csr
    numbers: np.ndarray
    spans: np.ndarray
    groups: np.ndarray | None
    lines: int
    first_blank: tuple[int, int] | None
    fault: str | None

    @property
    def has_field(self) -> np.ndarray:
        return self.spans[:, 0] < self.spans[:, 1]

    def fields(self, rows: np.ndarray | slice) -> list[bytes]:
        starts, ends = self.spans[rows].T.tolist()
        return [self.text[start:end] for start, end in zip(starts, ends, strict=True)]

    def first_fields(self) -> list[str]:
        return [field.decode(errors="backslashreplace") for field in self.fields(slice(None))]

    def comments(self) -> list[str]:
        """What follows each row's `#`, without the blanks around it."""
        found = (_UP_TO_COMMENT.match(self.text, start) for start in self.spans[:, 0].tolist())
        return [match[1].strip().decode(errors="backslashreplace") for match in found if match]

    def line(self, row: int) -> bytes:
        return faults.line_at(self.text, int(self.spans[row, 0]))

    def lines_before(self, row: int) -> int:
        before = self.text[: self.spans[row, 0]]
        return before.count(b"\n") + before.count(b"\r") - before.count(b"\r\n")


def scan(text: bytes) -> Chunk:
    """Scans text that ends with a line feed."""
    most_rows, most_entries = len(text) // 2 + 1, len(text) // 4 + 1
    table = np.empty((most_rows + 1, kernel.COLUMNS), np.int64)
    ids, values = np.empty(most_entries, np.int64), np.empty(most_entries, np.float32)
    status, row_start, at, n, lines, blank_line, rows_before_blank = kernel.scan(
        np.frombuffer(text, np.uint8), table, table.view(np.float64), ids, values
    )
    table = table[:n]
    indptr = np.concatenate([[0], table[:, kernel.ROW_END]])
    ids = ids[: indptr[-1]]
    ids = ids.astype(np.int32 if ids.max(initial=0) < 2**31 else np.int64)
    groups = table[:, kernel.GROUP]
    fault = None
    if status == kernel.BAD_ENTRY:
        fault = faults.explain_entry(text, row_start, at)
    elif status == kernel.SUM_OVERFLOWS:
        fault = "the values of a repeated id add up to more than float32 holds"
    return Chunk(
        text,
        Csr(indptr, ids, values[: indptr[-1]].copy()),
        numbers=table.view(np.float64)[:, kernel.LABEL].copy(),
        spans=table[:, [kernel.FIELD_START, kernel.FIELD_END]],
        groups=groups.copy() if (groups != NO_GROUP).any() else None,
        lines=lines,
        first_blank=(blank_line, rows_before_blank) if blank_line >= 0 else None,
        fault=fault,
    )

"""LIBSVM text: `label id:value id:value ...`, one row a line."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import numpy as np
import scipy.sparse

from rp_jax.core.errors import InputError, check_count
from rp_jax.core.sparse import check_rows
from rp_jax.cpu.runtime import prefetch_map
from rp_jax.data.blocks import Block, is_text, joined
from rp_jax.data.readers import libsvm_faults as faults
from rp_jax.data.readers.libsvm_labels import LabelReader, finished_labels, label_matrix
from rp_jax.data.readers.opening import (
    Paths,
    can_reread,
    name_of,
    open_decompressed,
    part_files,
)
from rp_jax.data.readers.options import MAX_LABELS, NO_OPTIONS, ReadOptions, Request
from rp_jax.data.readers.scanner import Chunk, scan

MAX_LINE_BYTES = 1 << 27

_CHUNK_BYTES = 1 << 20
_COUNTS = re.compile(rb"(?:\xef\xbb\xbf)?[ \t]*(\d{1,18})[ \t]+\d+[ \t]+\d+[ \t]*(?=[\r\n])")
_LABELLED_ROW = re.compile(rb"[^\s\"{]+[ \t]+(qid:\S+[ \t]+)?\d+:[-+.\deE]+(\s|$)")
_KEPT = {"label": Chunk.first_fields, "comment": Chunk.comments}
_LABELLED = Request()


def read_libsvm(
    path: Paths, *, need_labels: bool = True, d: int | None = None
) -> tuple[scipy.sparse.csr_matrix, np.ndarray]:
    """Reads LIBSVM text, plain or compressed with gzip, bzip2, xz or Zstandard.

    Args:
        path: A file, a folder of part files, or a list of them.
        need_labels: If false, anything may stand in a label's place, and all but numbers are NaN.
        d: The number of columns, such as the training matrix's. By default the largest id plus one.

    Returns:
        Rows as float32 CSR `[n, d]`, and labels. A feature's column is its id as written, so a
        file that counts from one has an empty first column. The labels are float64 `[n]`, or
        strings if any is a word. If rows have several, as in `1,5`, they are `[n, labels]` zeros
        and ones, in which a label's column is its number.

    Raises:
        InputError: With `file:line: cause`.
    """
    name, request = name_of(path), Request(need_labels, whole=True)
    try:
        blocks = list(stream_libsvm(path, NO_OPTIONS, request))
    except InputError as error:
        if re.search(r"has no label|label '\?'", str(error)):
            raise InputError(f"{error}; for unlabelled rows, pass need_labels=False") from None
        raise
    if not need_labels:
        blocks = [block._replace(y=_only_numbers(block.y)) for block in blocks]
    X, fields, *_ = joined(blocks)
    if d is None:
        d = int(X.ids.max(initial=0)) + 1
        if d == 2**63:
            raise InputError(f"{name}: id {d - 1} is one more than a SciPy matrix can hold")
    else:
        d = check_count("d", d, most=2**63 - 1)
        try:
            check_rows(X, d)
        except InputError as error:
            raise InputError(
                f"{name}: {error}; leave d out, and take X[:, :d] to drop it"
            ) from None
    y, names = finished_labels(fields)
    if names:
        if not all(re.fullmatch("[0-9]+", x) and int(x) < MAX_LABELS for x in names):
            raise InputError(f"{name}: to be columns, labels must be from 0 to {MAX_LABELS - 1:,}")
        y = label_matrix(fields, tuple(map(str, range(int(names[-1]) + 1))))
    return X.to_scipy(d), y


def _only_numbers(y: np.ndarray) -> np.ndarray:
    if not is_text(y):
        return y
    return np.array([float(x) if re.fullmatch(faults.NUMBER, x) else np.nan for x in y])


def starts_as_libsvm(path: str) -> bool:
    """Whether a file's first line is a labelled row, whatever the file's name says."""
    if not can_reread(path):
        return False
    with open_decompressed(path) as file:
        return bool(_LABELLED_ROW.match(file.read(100)))


def stream_libsvm(
    paths: Paths, options: ReadOptions = NO_OPTIONS, request: Request = _LABELLED
) -> Iterator[Block]:
    """Yields files in blocks. Standard input, "-", and pipes yield each line as it arrives."""
    if unknown := [column for column in options.keep if column.lower() not in _KEPT]:
        raise InputError(
            f"{name_of(paths)}: LIBSVM text has no column {unknown[0]!r}; keep label or comment"
        )
    labels, has_rows = LabelReader(options, request), False
    for path in part_files(paths):
        is_pipe = not can_reread(path)
        with open_decompressed(path) as file:
            reader = _FileReader(name_of(path), labels, options.keep, request.need_labels)
            for block in reader.blocks(file, eager=is_pipe and not request.whole):
                has_rows = True
                yield block
    if not has_rows:
        raise InputError(f"{name_of(paths)}: the file has no rows")
    labels.finish(name_of(paths))


def parse(file: IO[bytes], name: str, request: Request = _LABELLED) -> Iterator[Block]:
    """Yields the blocks of an open file, such as a member of an archive."""
    labels = LabelReader(NO_OPTIONS, request)
    reader = _FileReader(name, labels, (), request.need_labels)
    yield from reader.blocks(file, eager=False)
    if not reader.rows:
        raise InputError(f"{name}: the file has no rows")
    labels.finish(name)


class _FileReader:
    """One pass over one file, which counts lines and makes the checks that span chunks."""

    def __init__(
        self, name: str, labels: LabelReader, keep: Sequence[str], need_labels: bool
    ) -> None:
        self._name, self._labels, self._keep, self._need_labels = name, labels, keep, need_labels
        self.rows = self._lines = 0
        self._stated_rows: int | None = None
        self._has_unlabelled_row = False
        self._first_blank: tuple[int, int] | None = None  # its line, and the rows before it
        self._first_lines: list[bytes] | None = []  # `None` once they need no judging

    def blocks(self, file: Any, *, eager: bool) -> Iterator[Block]:
        """Scans on all cores, or if `eager`, as bytes arrive."""
        texts = self._without_counts(_whole_lines(file.read1 if eager else file.read))
        each: Any = map if eager else prefetch_map
        for chunk in each(lambda text: text and scan(text), texts):
            if chunk is None:
                raise self._error(
                    self._lines, f"the line is longer than {MAX_LINE_BYTES >> 20} MiB"
                )
            block = self._block(chunk)
            self.rows, self._lines = self.rows + chunk.X.n, self._lines + chunk.lines
            if chunk.X.n:
                yield block
        self._judge_first_lines()
        if self._stated_rows not in (None, self.rows):
            raise self._error(
                0,
                f"as a line of counts this promises {self._stated_rows:,} rows, but {self.rows:,} "
                "follow; if none is missing, remove the line",
            )

    def _without_counts(self, texts: Iterator[bytes | None]) -> Iterator[bytes | None]:
        """The extreme-classification sets start with their numbers of rows, ids and labels."""
        for number, text in enumerate(texts):
            if number == 0 and text and (counts := _COUNTS.match(text)):
                self._stated_rows = int(counts[1])
                text = b"#" + text[counts.end() :]
            yield text

    def _block(self, chunk: Chunk) -> Block:
        def place_of(row: int) -> str:
            return f"{self._name}:{self._lines + chunk.lines_before(row) + 1}"

        y = self._labels.read(chunk, place_of)
        if chunk.fault:
            raise self._error(self._lines + chunk.lines, chunk.fault)
        if not self._need_labels:
            self._check_blank_lines(chunk)
            self._collect_first_lines(chunk)
        kept = {column: _KEPT[column.lower()](chunk) for column in self._keep}
        return Block(chunk.X, y, chunk.groups, kept or None)

    def _check_blank_lines(self, chunk: Chunk) -> None:
        """Without labels, a blank line may be a row of zeros. A wrong guess shifts every result."""
        if chunk.first_blank and not self._first_blank:
            line, rows_before = chunk.first_blank
            self._first_blank = self._lines + line, self.rows + rows_before
        self._has_unlabelled_row = self._has_unlabelled_row or not chunk.has_field.all()
        if self._has_unlabelled_row and self._first_blank:
            line, rows_before = self._first_blank
            if self.rows + chunk.X.n > rows_before:
                raise self._error(
                    line,
                    "a blank line among rows without labels; remove it, or write ? for a row "
                    "that has no features",
                )

    def _collect_first_lines(self, chunk: Chunk) -> None:
        if self._first_lines is None:
            return
        count = min(chunk.X.n, faults.ROWS_JUDGED - len(self._first_lines))
        if chunk.has_field[:count].any():
            self._first_lines = None
            return
        self._first_lines += [chunk.line(row) for row in range(count)]
        if len(self._first_lines) == faults.ROWS_JUDGED:
            self._judge_first_lines()

    def _judge_first_lines(self) -> None:
        lines, self._first_lines = self._first_lines, None
        if lines and faults.looks_weighted(lines):
            first = faults.quoted(faults.tokens_of(lines[0])[0])
            raise InputError(
                f"{self._name}: first fields such as {first} "
                "look like label:weight; remove the weights, or if they are features, start "
                "each row with ?"
            )

    def _error(self, lines_before: int, cause: str) -> InputError:
        return InputError(f"{self._name}:{lines_before + 1}: {cause}")


def _whole_lines(read: Callable[[int], bytes]) -> Iterator[bytes | None]:
    """Whole lines, about a megabyte at a time, ending in a line feed. `None` if one is too long."""
    held: list[bytes | memoryview] = []
    size = 0
    while data := read(_CHUNK_BYTES):
        # A carriage return at the very end may be the first half of a Windows line end.
        if end := data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1:
            line_feed = b"" if data[end - 1] == ord("\n") else b"\n"
            yield b"".join([*held, memoryview(data)[:end], line_feed])
            held, size = [], 0
        held.append(data[end:])
        if (size := size + len(data) - end) > MAX_LINE_BYTES:
            yield None
            return
    if size:
        yield b"".join([*held, b"\n"])

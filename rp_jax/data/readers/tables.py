"""Tables with named columns: CSV, TSV, Parquet and JSON Lines, plain or compressed.

The functions import the rest of the table code themselves, so that asking `is_table` about a file
of another kind does not load Arrow.
"""

import contextlib
import io
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from rp_jax.core.errors import InputError
from rp_jax.data.dataset import Block
from rp_jax.data.features.schema import Schema
from rp_jax.data.readers.opening import (
    STANDARD_INPUT,
    Paths,
    can_reread,
    decompressed,
    name_of,
    open_decompressed,
    part_files,
)

if TYPE_CHECKING:
    from rp_jax.data.features.batches import Table

_DEFAULT_LABEL = "label"
_TABLE_SUFFIX = re.compile(r"\.(csv|tsv|tab|parquet|pq|jsonl|ndjson|json)(\.(gz|bz2|xz|zst))?$")
_OTHER_SUFFIX = re.compile(r"\.(svm|libsvm|svmlight|npy|npz|mtx|vw)(\.(gz|bz2|xz|zst))?$")
_LIBSVM_ROW = re.compile(r"(\S+\s+)?(qid|\d+):[-+.\deE]+(\s+\d+:\S*)*\s*(#.*)?")
_NO_HEADER = re.compile(r"(^|\s)(qid|\d+):\S|[\0-\x08]|^<|(^|\s)\|")  # or binary, HTML, VW
_PEEK_BYTES = 1 << 14

_pipe_copies: dict[Any, IO[bytes]] = {}
"""Temporary files that hold what came through pipes, since training reads a table several times."""


def is_table(path: str | os.PathLike[str]) -> bool:
    """Whether a file, or standard input for "-", is a table, going by its suffix and its start."""
    name = Path(path).name.lower()
    if _OTHER_SUFFIX.search(name):
        return False
    start = _start_of(os.fspath(path))
    text = start.decode(json.detect_encoding(start), errors="replace")
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    lines = [line for line in lines if line[0] not in "#%"]
    if lines and _LIBSVM_ROW.fullmatch(lines[0]):
        return False
    if _TABLE_SUFFIX.search(name) or text.lstrip().startswith(("PAR1", '{"', "[{")):
        return True
    if not lines or _NO_HEADER.search(lines[0]) or any(map(_LIBSVM_ROW.fullmatch, lines)):
        return False
    return bool(re.search(r"[^\W\deE]", lines[0]))  # a letter that is no exponent


def _start_of(path: str) -> bytes:
    """A file's first bytes, decompressed. Nothing is taken out of a pipe."""
    with contextlib.suppress(Exception):  # The reader that gets the file says what is wrong.
        path = _copy_of(path)
        if path == STANDARD_INPUT:
            peeked = sys.stdin.buffer.peek(_PEEK_BYTES)  # type: ignore[union-attr, attr-defined]
            with decompressed(io.BytesIO(peeked)) as file:
                return file.read1(_PEEK_BYTES)  # type: ignore[attr-defined]
        if Path(path).is_file():
            with open_decompressed(path) as file:
                return file.read(_PEEK_BYTES)
    return b""


def infer_schema(
    paths: Paths,
    *,
    labels: Sequence[str] = (),
    group: str = "",
    kinds: Mapping[str, str] | None = None,
) -> Schema:
    """Reads the whole training table once, and decides how to take each column.

    Args:
        paths: A file, or the parts of one table.
        labels: The columns to predict. By default, the one called "label".
        group: A column whose equal cells mark rows that belong together.
        kinds: "text", "category", "number" or "ignore", for the columns that are named.
    """
    from rp_jax.data.features.inference import infer

    wanted = list(labels or [_DEFAULT_LABEL])
    for path in part_files(paths):
        _copy_if_pipe(path)
    tables = _open_tables(paths, wanted)
    try:
        return infer(tables, labels=wanted, group=group, kinds=kinds or {})
    except InputError as error:
        if not labels and f"no column {_DEFAULT_LABEL!r}" in str(error):
            raise InputError(f"{error}. Name the one to predict with --label") from None
        raise


def stream_table(
    paths: Paths, schema: Schema, *, need_labels: bool, group: str = "", keep: Sequence[str] = ()
) -> Iterator[Block]:
    """Yields a table's rows as features, in blocks and in order.

    Args:
        paths: A file, or the parts of one table.
        schema: From the training table.
        need_labels: Whether to read the labels. If not, every label is given as unknown.
        group: The column that gives `Block.groups`. A file without it gives none.
        keep: Columns whose cells go into `Block.kept`.
    """
    from rp_jax.data.features import labels
    from rp_jax.data.features.batches import checked_batches
    from rp_jax.data.features.encoding import featurize
    from rp_jax.data.features.quantities import QuantityReader

    required = [column.name for column in schema.used_columns]
    required += schema.labels if need_labels else ()
    numeric = [*schema.used_columns, *labels.numeric_label_columns(schema)]
    tables = _open_tables(paths, required, is_labelled=need_labels)
    has_rows = False
    for table in tables:
        reader = QuantityReader(table, numeric)
        for batch in checked_batches(table, required, also=keep):
            if need_labels:
                y = labels.read_labels(batch, schema, reader)
            else:
                y = labels.unknown_labels(batch.n, schema)
            has_group = group and (batch.omits_empty or batch.index.find(group) is not None)
            groups = labels.read_groups(batch, group) if has_group else None
            kept = {name: batch.verbatim(name).to_pylist() for name in keep}
            for rows, X in featurize(batch, schema, reader):
                has_rows = True
                yield Block(
                    X,
                    y[rows],
                    None if groups is None else groups[rows],
                    {name: cells[rows] for name, cells in kept.items()} or None,
                )
    if not has_rows:
        raise InputError(f"{tables[0].name}: the table has no rows")


def feature_names(paths: Paths, schema: Schema, ids: Iterable[int]) -> dict[int, str]:
    """Features in words, such as `text: "claim"`. Those that the table lacks are left out."""
    from rp_jax.data.features.naming import name_features

    wanted = [column.name for column in schema.used_columns]
    return name_features(_open_tables(paths, wanted, is_labelled=False), schema, ids)


def _open_tables(paths: Paths, wanted: list[str], *, is_labelled: bool = True) -> list["Table"]:
    from rp_jax.data.readers.table_formats import open_table

    return [
        open_table(_copy_of(path), name_of(path), wanted, is_labelled=is_labelled)
        for path in part_files(paths)
    ]


def _pipe_key(path: str) -> Any:
    return sys.stdin.buffer if path == STANDARD_INPUT else path


def _copy_if_pipe(path: str) -> None:
    if not can_reread(path) and _pipe_key(path) not in _pipe_copies:
        with open_decompressed(path) as pipe:
            copy = tempfile.NamedTemporaryFile(prefix="rp_jax_")  # noqa: SIM115
            shutil.copyfileobj(pipe, copy)
            copy.flush()
        _pipe_copies[_pipe_key(path)] = copy


def _copy_of(path: str) -> str:
    """The copy of a pipe if there is one, or else `path` itself."""
    copy = _pipe_copies.get(_pipe_key(path))
    return copy.name if copy else path

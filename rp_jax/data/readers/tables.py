"""Tables with named columns: CSV, TSV, Parquet and JSON Lines, plain or compressed.

The functions import the rest of the table code themselves, so that asking `is_table` about a file
of another kind does not load Arrow.
"""

import contextlib
import io
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import xopen

from rp_jax.core.errors import InputError
from rp_jax.data.dataset import Block
from rp_jax.data.features.schema import Schema

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]

_DEFAULT_LABEL = "label"
_TABLE_SUFFIX = re.compile(r"\.(csv|tsv|tab|parquet|pq|jsonl|ndjson|json)(\.(gz|bz2|xz|zst))?$")
_OTHER_SUFFIX = re.compile(r"\.(svm|libsvm|svmlight|npy|npz|mtx|vw)(\.(gz|bz2|xz|zst))?$")
_LIBSVM_ENTRY = re.compile(r"(^|\s)(qid|\d+):\S")
_PEEK_BYTES = 1 << 14


def is_table(path: PathLike) -> bool:
    """Whether a file, or standard input for "-", is a table: by its suffix, or else its start."""
    name = Path(path).name.lower()
    if _TABLE_SUFFIX.search(name) or _OTHER_SUFFIX.search(name):
        return not _OTHER_SUFFIX.search(name)
    start = b""
    with contextlib.suppress(Exception):  # The reader that gets the file says what is wrong.
        if str(path) == "-":
            peeked = sys.stdin.buffer.peek(_PEEK_BYTES)  # type: ignore[union-attr]
            start = xopen.xopen(io.BytesIO(peeked), "rb", threads=0).read1(_PEEK_BYTES)
        elif Path(path).is_file():
            with xopen.xopen(path, "rb", threads=0) as file:
                start = file.read(_PEEK_BYTES)
    if start.startswith(b"PAR1"):
        return True
    lines = start.decode(json.detect_encoding(start), errors="replace").splitlines()
    first = next((line.strip() for line in lines if line.strip() and line[0] not in "#%"), "")
    if first.startswith(('{"', "[{")):
        return True
    is_other_format = _LIBSVM_ENTRY.search(first) or re.search(r"[\0-\x08]|^<|\s\|", first)
    return not is_other_format and bool(
        re.search(r"[,;\t]", first) and re.search(r"[^\W\deE]", first)
    )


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
    from rp_jax.data.readers.table_formats import open_table

    wanted = list(labels or [_DEFAULT_LABEL])
    tables = [open_table(path, wanted, will_reread=True) for path in _listed(paths)]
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
    from rp_jax.data.features.encoding import checked_batches, featurize
    from rp_jax.data.features.quantities import QuantityReader
    from rp_jax.data.readers.table_formats import open_table

    required = [column.name for column in schema.used_columns]
    required += schema.labels if need_labels else ()
    numeric = [*schema.used_columns, *labels.numeric_label_columns(schema)]
    tables = [open_table(x, required, keep_empty_rows=not need_labels) for x in _listed(paths)]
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
    from rp_jax.data.features.encoding import name_features
    from rp_jax.data.readers.table_formats import open_table

    wanted = [column.name for column in schema.used_columns]
    return name_features([open_table(path, wanted) for path in _listed(paths)], schema, ids)


def _listed(paths: Paths) -> list[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)

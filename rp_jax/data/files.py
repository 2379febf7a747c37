"""A user's rows, from files in any format that we read."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rp_jax.core.errors import InputError
from rp_jax.data.blocks import NO_GROUP, Block, is_text, merge_small_blocks
from rp_jax.data.cache import cached, cached_text
from rp_jax.data.dataset import Dataset, Examples
from rp_jax.data.features.schema import Schema
from rp_jax.data.readers import arrays, tables
from rp_jax.data.readers.arrays import as_labels, as_rows
from rp_jax.data.readers.libsvm import starts_as_libsvm, stream_libsvm
from rp_jax.data.readers.libsvm_labels import finished_labels
from rp_jax.data.readers.opening import STANDARD_INPUT, Paths, can_reread, name_of, part_files
from rp_jax.data.readers.options import NO_OPTIONS, ReadOptions, Request
from rp_jax.data.view import View

__all__ = [
    "ReadOptions",
    "as_labels",
    "as_rows",
    "check_not_table",
    "files_read",
    "merge_small_blocks",
    "own_files",
    "read",
    "stream",
]

_NO_NAMED_COLUMNS = (
    "only a table has named columns; an array's labels and groups go beside it, in "
    "NAME.labels.npy and NAME.groups.npy, and LIBSVM's groups in qid:"
)

Labels = tuple[np.ndarray, tuple[str, ...]]
"""Labels, and the names of their columns if they are `[n, labels]`."""


def _numbered_labels(y: np.ndarray, options: ReadOptions) -> Labels:
    return y, tuple(map(str, range(y.shape[1]))) if y.ndim == 2 else ()


def _named_labels(y: np.ndarray, options: ReadOptions) -> Labels:
    return y, tuple(options.schema.labels) if options.schema and y.ndim == 2 else ()


def _stream_tables(files: Sequence[str], options: ReadOptions, request: Request) -> Iterator[Block]:
    if options.schema is None:
        raise InputError(f"{name_of(files)} is a table, but the model was not trained on one")
    return tables.stream_table(
        files,
        options.schema,
        need_labels=request.need_labels,
        group=options.group,
        keep=options.keep,
    )


class Reader(NamedTuple):
    """One file format.

    Attributes:
        name: What messages call a file in this format.
        accepts: Whether a path is such a file.
        stream: Yields the blocks of some such files.
        finish_labels: The final form of all the labels that `stream` yielded.
        files_beside: The other files that `stream` may open for a path.
        dense_width: For a path and a part, the number of columns if the file states it.
    """

    name: str
    accepts: Callable[[str], bool]
    stream: Callable[[Sequence[str], ReadOptions, Request], Iterator[Block]]
    finish_labels: Callable[[np.ndarray, ReadOptions], Labels]
    files_beside: Callable[[str], list[Path]] = lambda path: []
    dense_width: Callable[[str, str], int | None] = lambda path, part: None


ARRAYS = Reader(
    "an array",
    arrays.is_array_file,
    arrays.stream_arrays,
    _numbered_labels,
    arrays.files_beside,
    arrays.dense_width,
)
LIBSVM = Reader("LIBSVM text", lambda path: True, stream_libsvm, lambda y, _: finished_labels(y))

TABLES = Reader(
    "a table",
    lambda path: tables.is_table(path) and not starts_as_libsvm(path),
    _stream_tables,
    _named_labels,
)

READERS = (ARRAYS, TABLES, LIBSVM)
"""A file goes to the first reader that accepts it."""


def stream(
    paths: Paths,
    options: ReadOptions = NO_OPTIONS,
    *,
    need_labels: bool,
    part: str = "test",
    dense: bool = False,
) -> Iterator[Block]:
    """Yields the rows of a file, a folder of part files or a list of either, in blocks.

    Args:
        paths: "-" is standard input, whose lines are yielded as they arrive.
        options: What training found out, and the columns to keep.
        need_labels: Whether to refuse rows that have no usable label.
        part: "train" or "test", for a .npz that holds both. If empty, such a file is refused.
        dense: Whether the blocks of a dense array stay as they are, unchecked.
    """
    files = part_files(paths)
    yield from _reader_for(files, options).stream(files, options, Request(need_labels, part, dense))


def check_not_table(paths: Paths) -> None:
    """For the commands that work on numbered features, which only training makes from a table."""
    if _reader_for(part_files(paths), NO_OPTIONS) is TABLES:
        raise InputError(
            f"{name_of(paths)} is a table, which only train, predict and evaluate read; save its "
            "numbers with numpy.save, or as LIBSVM text"
        )


def files_read(paths: Paths) -> list[Path]:
    """All the files that `stream` may open."""
    files = [file for file in part_files(paths) if file != STANDARD_INPUT]
    return [path for file in files for path in (Path(file), *_reader_of(file).files_beside(file))]


def read(
    paths: Paths, part: str = "test", options: ReadOptions = NO_OPTIONS, *, is_training: bool = True
) -> Examples:
    """All the labelled rows of some files, through the cache.

    Only rows that are read for training can establish that there are several labels.
    """
    files = part_files(paths)
    reader = _reader_for(files, options)
    request = Request(part=part, whole=is_training)
    key = _cache_key(f"{reader.name}, {is_training=}", part if reader is ARRAYS else "", options)
    X, y, groups, _ = cached(_sources(files), key, lambda: reader.stream(files, options, request))
    y, names = reader.finish_labels(y, options)
    return Examples(
        View(X),
        y.astype(str) if y.dtype == object else y,
        name_of(paths),
        groups=None if groups is None else _with_lone_rows_apart(groups),
        width=reader.dense_width(files[0], part),
        label_names=options.label_names or names,
    )


def own_files(
    train: Paths, test: Paths = "", validation: Paths = "", options: ReadOptions = NO_OPTIONS
) -> Dataset:
    """Reads the training files, and then the others as those were read.

    Without `test`, the test rows are those of a training .npz that holds both parts.
    """
    files = part_files(train)
    options = dataclasses.replace(options, keep=())
    if _reader_for(files, options) is TABLES and options.schema is None:
        options = dataclasses.replace(options, schema=_schema_of(files, options))
    examples = read(train, "train", options)
    as_trained = dataclasses.replace(
        options, label_names=examples.label_names, text_labels=is_text(examples.y)
    )

    def read_like_training(paths: Paths) -> Examples | None:
        if not paths:
            return None
        other = read(paths, "test", as_trained, is_training=False)
        if other.y.ndim != examples.y.ndim:
            raise InputError(f"{other.name} has several labels a row, and {examples.name} has one")
        if examples.width and other.width and other.width != examples.width:
            raise InputError(
                f"{other.name} has {other.width:,} columns, but {examples.name} has "
                f"{examples.width:,}"
            )
        return other

    if not test and all(map(arrays.has_test_part, files)):
        test = train
    return Dataset(
        examples,
        read_like_training(test),
        validation=read_like_training(validation),
        schema=options.schema,
    )


def _reader_of(file: str) -> Reader:
    return next(reader for reader in READERS if reader.accepts(file))


def _reader_for(files: Sequence[str], options: ReadOptions) -> Reader:
    """The one reader of all these files. Options about columns say that they are a table."""
    if options.schema or options.labels or options.group or options.kinds:
        for file in files:
            if ARRAYS.accepts(file) or starts_as_libsvm(file):
                why = "training read a table" if options.schema else _NO_NAMED_COLUMNS
                raise InputError(f"{name_of(file)} is {_reader_of(file).name}, but {why}")
        return TABLES
    reader = _reader_of(files[0])
    for file in files[1:]:
        if (other := _reader_of(file)) is not reader:
            raise InputError(
                f"{name_of(files[0])} is {reader.name} and {name_of(file)} is {other.name}; "
                "part files must have one format"
            )
    return reader


def _schema_of(files: Sequence[str], options: ReadOptions) -> Schema:
    def infer() -> str:
        asked: Any = {"labels": options.labels, "group": options.group, "kinds": options.kinds}
        return tables.infer_schema(files, **asked).to_json()

    return Schema.from_json(cached_text(_sources(files), _cache_key("schema", "", options), infer))


def _sources(files: Sequence[str]) -> list[Path]:
    """What a cache entry depends on. Nothing, and so no entry, if a pipe is among the files."""
    return files_read(files) if all(map(can_reread, files)) else []


def _cache_key(what: str, part: str, options: ReadOptions) -> str:
    """Everything but the files' contents that a cache entry depends on."""
    schema = options.schema and options.schema.to_json()
    fields = vars(options) | {"kinds": dict(options.kinds), "schema": schema}
    return json.dumps([what, part, fields], sort_keys=True)


def _with_lone_rows_apart(groups: np.ndarray) -> np.ndarray:
    """Gives each row that has no group a number that no other row has."""
    is_lone = groups == NO_GROUP
    if not is_lone.any():
        return groups
    groups = groups.copy()
    unused = np.setdiff1d(np.arange(len(groups)), groups)
    groups[is_lone] = unused[: is_lone.sum()]
    return groups

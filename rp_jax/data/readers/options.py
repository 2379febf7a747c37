"""What a reader is told about the files that it reads."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from rp_jax.data.features.schema import Schema

MAX_LABELS = 10_000
"""The yes/no labels that one file may have. Each takes four bytes in every row."""


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """What the user asked for, and what training found out.

    Attributes:
        labels: A table's label columns.
        group: A table's column of groups.
        keep: Columns to copy into `Block.kept`. LIBSVM text has "label" and "comment".
        kinds: For some of a table's columns, how to take them.
        schema: How the training table's columns became features.
        label_names: The training file's yes/no labels, to which this file's are aligned.
        text_labels: Whether the training file's classes are text, so that this file's are too.
    """

    labels: tuple[str, ...] = ()
    group: str = ""
    keep: tuple[str, ...] = ()
    kinds: Mapping[str, str] = dataclasses.field(default_factory=dict)
    schema: Schema | None = None
    label_names: tuple[str, ...] = ()
    text_labels: bool = False


NO_OPTIONS = ReadOptions()


class Request(NamedTuple):
    """What the caller needs from one pass over the files.

    Attributes:
        need_labels: Whether to refuse rows that have no usable label.
        part: "train" or "test", for a .npz that holds both. If empty, such a file is refused.
        dense: Whether the blocks of a dense array stay as they are, unchecked.
        whole: Whether the caller gathers all rows, and then has the reader finish their labels.
    """

    need_labels: bool = True
    part: str = "test"
    dense: bool = False
    whole: bool = False

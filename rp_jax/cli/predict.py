"""`rp-jax predict`."""

import bz2
import contextlib
import csv
import gzip
import lzma
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from rp_jax.cli.models import open_model, read_for
from rp_jax.core.errors import InputError
from rp_jax.data.files import files_read
from rp_jax.data.readers.opening import name_of
from rp_jax.pipeline.evaluation import outputs_for
from rp_jax.pipeline.unseen import Unseen
from rp_jax.pipeline.workdir import files_of_run
from rp_jax.system.files import atomic_write, check_distinct
from rp_jax.training.tasks import Classes, Labels, Number, Task

_COMPRESSIONS = {".gz": gzip, ".bz2": bz2, ".xz": lzma}
_OTHER_FORMATS = ".xlsx .xls .ods .parquet .json .jsonl .npy .npz .zip .zst"
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")


def run(workdir: str, files: list[str], output: str, keep: list[str], config: str) -> None:
    model = open_model(workdir, config)
    check_distinct(output, [*files_read(files), *files_of_run(Path(workdir)), config])
    if Path(output).suffix.lower() in _OTHER_FORMATS.split():
        raise InputError(f"{output}: predict writes CSV, so give the file a name that ends in .csv")
    blocks = read_for(model, files, need_labels=False, keep=keep)
    own = _header(model.task)
    # A kept column must not take the name of the prediction beside it.
    header = own + [_as_text(f"input_{name}" if name in own else name) for name in keep]
    rows, unseen = 0, Unseen()
    with _opened(output) as out:
        writer = csv.writer(out, lineterminator="\n")
        for block, outputs in outputs_for(model, blocks, name_of(files)):
            kept = [map(_as_text, (block.kept or {})[name][outputs.rows]) for name in keep]
            columns = _columns(model.task, outputs.by_blend["model"])
            if not rows:  # The header waits, so that input which is refused leaves no output.
                writer.writerow(header)
            writer.writerows(zip(*columns, *kept, strict=True))
            out.flush()
            rows += len(columns[0])
            unseen += outputs.unseen
    print(f"Predicted {rows:,} rows. {unseen}", file=sys.stderr)


def _header(task: Task) -> list[str]:
    if isinstance(task, Classes):
        return ["label", *(f"p({label})" for label in task.classes)]
    return [f"p({name})" for name in task.names] if isinstance(task, Labels) else ["label"]


def _columns(task: Task, outputs: np.ndarray) -> list[list[str]]:
    """The cells of each column in `_header`."""
    if isinstance(task, Number):
        return [[f"{x:.10g}" for x in task.decode(outputs).tolist()]]
    p = (
        np.exp(task.log_probabilities(outputs))
        if isinstance(task, Classes)
        else task.expectation(outputs)
    )
    columns = [[f"{x:.7g}" for x in column] for column in p.T.tolist()]
    if isinstance(task, Classes):
        labels = np.array([_as_text(str(label)) for label in task.classes.tolist()])
        columns.insert(0, labels[p.argmax(axis=1)].tolist())
    return columns


def _as_text(cell: str) -> str:
    """A cell that a spreadsheet will not run as a formula. A number or a lone sign is safe."""
    is_safe = len(cell) == 1 or _NUMBER.fullmatch(cell)
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) and not is_safe else cell


@contextlib.contextmanager
def _opened(output: str) -> Iterator[IO[str]]:
    if output == "-":
        yield sys.stdout
    elif compression := _COMPRESSIONS.get(Path(output).suffix):
        with (
            atomic_write(Path(output), "wb") as raw,
            compression.open(raw, "wt", encoding="utf-8", newline="") as file,
        ):
            yield file
    else:
        with atomic_write(Path(output)) as file:
            yield file

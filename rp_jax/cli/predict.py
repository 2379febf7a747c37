"""`rp-jax predict`."""

import bz2
import contextlib
import csv
import gzip
import lzma
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from rp_jax.data.files import files_read, merge_small_blocks, stream
from rp_jax.pipeline.workdir import CONFIG, FILES, load
from rp_jax.system.files import atomic_write, check_distinct, read_json

_COMPRESSIONS = {".gz": gzip, ".bz2": bz2, ".xz": lzma}


def _as_text(label: object) -> str:
    """A label that a spreadsheet will not run as a formula."""
    is_risky = isinstance(label, str) and label.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{label}" if is_risky else str(label)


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


def run(workdir: str, file: str, output: str) -> None:
    model = load(workdir)
    fields, own = read_json(Path(workdir) / CONFIG), [Path(workdir) / name for name in FILES]
    trained_on = [fields.get(name, "") for name in ("data.path", "data.test_path")]
    check_distinct(output, [*files_read(file), workdir, *own, *trained_on])
    labels = np.array([_as_text(label) for label in model.classes.tolist()])
    header = [["label", *(f"p({label})" for label in model.classes)]]
    blocks = stream(file, need_labels=False)
    rows = unseen = nonzeros = 0
    with _opened(output) as out:
        writer = csv.writer(out, lineterminator="\n")
        for X, *_ in blocks if file == "-" else merge_small_blocks(blocks):
            scores = model.scores(X)
            p = np.exp(model.blends["model"].log_probabilities(scores.values))
            columns = ([f"{x:.7g}" for x in column] for column in p.T.tolist())
            writer.writerows([] if rows else header)
            writer.writerows(zip(labels[p.argmax(axis=1)].tolist(), *columns, strict=True))
            out.flush()
            rows, unseen, nonzeros = rows + X.n, unseen + scores.unseen, nonzeros + X.nnz
    share = unseen / max(nonzeros, 1)
    print(
        f"{rows:,} rows; {share:.1%} of the nonzeros have ids unseen in training.", file=sys.stderr
    )

"""`rp-jax predict`."""

import contextlib
import csv
import sys
from pathlib import Path

import numpy as np

from rp_jax.atomic import check_distinct, replacing
from rp_jax.data.files import files_read, gathered, stream
from rp_jax.workdir import FILES, load


def _as_text(label: object) -> str:
    """A label that a spreadsheet will not run as a formula."""
    is_risky = isinstance(label, str) and label.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{label}" if is_risky else str(label)


def run(workdir: str, file: str, output: str) -> None:
    model = load(workdir)
    check_distinct(output, [*files_read(file), workdir, *(Path(workdir) / name for name in FILES)])
    labels = np.array([_as_text(label) for label in model.classes.tolist()])
    header = [["label", *(f"p({label})" for label in model.classes)]]
    blocks = stream(file, need_labels=False)
    rows = unseen = nonzeros = 0
    with contextlib.nullcontext(sys.stdout) if output == "-" else replacing(Path(output)) as out:
        writer = csv.writer(out, lineterminator="\n")
        for X, _ in blocks if file == "-" else gathered(blocks):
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

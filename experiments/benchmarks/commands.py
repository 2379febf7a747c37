"""Whole commands, beside those of another checkout, each on its second run.

Set RP_JAX_EARLIER to the folder of that checkout. It must run in the same environment.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas
from sklearn.datasets import dump_svmlight_file
from sklearn.feature_extraction.text import CountVectorizer

from experiments.accuracy import file_of
from experiments.benchmarks.timing import Row, once

_THIS_CHECKOUT = Path(__file__).parents[2]


def _seconds(checkout: Path, *arguments: object) -> float:
    command = [sys.executable, "-m", "rp_jax.cli", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    options = {"cwd": checkout, "env": environment, "check": True, "capture_output": True}
    return once(lambda: subprocess.run(command, **options).returncode)


def _files(folder: Path, scratch: Path) -> dict[str, Path]:
    """A small, a large and a many-class LIBSVM file."""
    table = pandas.read_csv(file_of(folder, "banking77", "train"))
    X = CountVectorizer(ngram_range=(1, 2)).fit_transform(table.text)
    classes = np.unique(table.label, return_inverse=True)[1]
    dump_svmlight_file(X, classes, str(scratch / "banking77.svm"))
    found = {
        name: file_of(folder, name, "train").resolve() for name in ("reuters", "phishing_urls")
    }
    return found | {"banking77 as word 1–2-grams": scratch / "banking77.svm"}


def commands(folder: Path) -> Iterator[Row]:
    checkouts = _THIS_CHECKOUT, Path(os.environ.get("RP_JAX_EARLIER", _THIS_CHECKOUT)).resolve()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (row := scratch / "row.svm").write_text("1:1 5:1 9:1\n")
        for case, file in _files(folder, scratch).items():
            train, predict, sizes = [], [], []
            for number, checkout in enumerate(checkouts):
                for attempt in range(2):
                    workdir = scratch / f"{case}-{number}-{attempt}"
                    seconds = _seconds(checkout, "train", file, "--workdir", workdir)
                train.append(seconds)
                predict.append(min(_seconds(checkout, "predict", workdir, row) for _ in range(3)))
                sizes.append((workdir / "model.npz").stat().st_size / 1e6)
            note = "the model has {:.2f} MB, against {:.2f} MB".format(*sizes)
            yield Row(f"`train`, {case}", train[0], "the other checkout", train[1], note)
            yield Row(f"`predict`, one row, {case}", predict[0], "the other checkout", predict[1])

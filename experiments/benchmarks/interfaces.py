"""Every interface that users call, on tiny and large input: a first call, then a warm one."""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from sklearn.datasets import dump_svmlight_file

import rp_jax as rp
from experiments.benchmarks import data
from experiments.benchmarks.timing import Row, median, once
from rp_jax.estimators import RandomProjection, RPClassifier

SIZES = {"tiny": (300, 5000, 20), "large": (150_000, 8_000_000, 70)}


def _python(*arguments: object) -> Callable[[], Any]:
    command = [sys.executable, *map(str, arguments)]
    return functools.partial(subprocess.run, command, check=True, capture_output=True)


def _cold_and_warm(case: str, call: Callable[[], Any]) -> Row:
    first = once(call)
    return Row(case, first if first > 20 else median(call), "its first call", first)


def _labelled(n: int, d: int, nonzeros: int) -> tuple[Any, np.ndarray]:
    X = data.generated(n, d, nonzeros, seed=7)
    score = X @ np.sin(np.arange(d))
    return X, (score > np.median(score)).astype(int)


def _functions(size: str, X: Any, y: np.ndarray) -> Iterator[Row]:
    key, d, batch = jax.random.key(0), X.shape[1], rp.SparseRows.from_scipy(X[:4096])
    fixed, tuned = (
        layer(d, 256, rngs=nnx.Rngs(0)) for layer in (rp.FixedProjection, rp.FineTunedProjection)
    )
    graph, state = nnx.split(tuned)
    forward = jax.jit(lambda state, x: nnx.merge(graph, state, copy=True)(x))
    classifier = RPClassifier()
    calls = {
        "`project`": lambda: rp.project(rp.sparse_jl(key, d, 256), X),
        "`RandomProjection`": lambda: RandomProjection(256).fit_transform(X),
        "`p(x)`, up to 4,096 rows": lambda: rp.sparse_jl(key, d, 256)(batch),
        "`FixedProjection.fit`": lambda: fixed.fit(X),
        "`FineTunedProjection`, up to 4,096 rows": lambda: forward(state, batch),
        "`RPClassifier.fit`": lambda: classifier.fit(X, y),
        "`RPClassifier.predict`": lambda: classifier.predict(X),
        "`RPClassifier.predict`, one row": functools.partial(classifier.predict, X[0]),
    }
    return (_cold_and_warm(f"{size}, {case}", call) for case, call in calls.items())


def _commands(size: str, X: Any, y: np.ndarray, folder: Path) -> Iterator[Row]:
    dump_svmlight_file(X, y, file := str(folder / f"{size}.svm"))
    model, command = folder / size, functools.partial(_python, "-m", "rp_jax.cli")
    commands = {
        "train": (file, "--workdir", model),
        "evaluate": (model, file),
        "predict": (model, file, "--output", folder / "labels.csv"),
        "project": (file, "--dim", 256, "--output", folder / "rows.npy"),
        "inspect": (file, "--plot", folder / "plot.png"),
    }
    for name, arguments in commands.items():
        first = once(command(name, *arguments))
        if name == "train":
            shutil.rmtree(model)
        yield Row(
            f"{size}, `rp-jax {name}`", once(command(name, *arguments)), "its first call", first
        )
    one_row = functools.partial(rp.load(model).predict, X[0])
    yield _cold_and_warm(f"{size}, `rp.load(...).predict`, one row", one_row)


def interfaces(folder: Path) -> Iterator[Row]:
    flax = median(_python("-c", "from flax import nnx"), budget=3)
    starts = {
        "`import rp_jax`": ("-c", "import rp_jax"),
        "that, and a projection, a layer and an initializer's names": (
            "-c",
            "from rp_jax import project, FixedProjection, initializers",
        ),
        "`rp-jax --help`": ("-m", "rp_jax.cli", "--help"),
    }
    for case, arguments in starts.items():
        yield Row(case, median(_python(*arguments), budget=3), "importing NNX", flax)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["RP_JAX_DATA"] = scratch
        for size, shape in SIZES.items():
            X, y = _labelled(*shape)
            yield from _functions(size, X, y)
            yield from _commands(size, X, y, Path(scratch))

"""Sketching a tall matrix with `p.T @ A`. The target is twice SciPy's speed."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import scipy.linalg

import rp_jax as rp
from experiments.benchmarks.timing import Row, median

_SEEDS = itertools.count()


def _compare(A: np.ndarray, k: int) -> Row:
    """Both sides draw a new matrix in every call."""
    d, m = A.shape
    ours = median(lambda: rp.count_sketch(jax.random.key(next(_SEEDS)), d, k).T @ A)
    peer = median(lambda: scipy.linalg.clarkson_woodruff_transform(A, k))
    return Row(f"{d:,} × {m} {A.dtype} to {k:,} rows", ours, "SciPy's Count Sketch", peer)


def tall(folder: Path) -> Iterator[Row]:
    for shape in (200_000, 50), (2_000_000, 5), (20_000, 1000):
        A = np.random.default_rng(0).standard_normal(shape)
        for dtype, k in itertools.product((np.float64, np.float32), (500, 2000)):
            yield _compare(A.astype(dtype), k)

"""Real rows from the data folder, and generated rows shaped like the paper's sets."""

import functools
from pathlib import Path

import numpy as np
import scipy.sparse

import rp_jax as rp

REAL = ("phishing_urls", "imdb")

SHAPES = {  # rows here; then features and nonzeros a row, from the paper's Table 2
    "url-like": (40_000, 3_231_961, 116),
    "webspam-like": (1_500, 16_609_143, 3_728),
    "kddb-like": (100_000, 29_890_095, 29),
}


def generated(n: int, d: int, nonzeros: float, seed: int = 0) -> scipy.sparse.csr_matrix:
    """Rows of uneven length whose ids follow Zipf's law and are scattered over all of d."""
    rng = np.random.default_rng(seed)
    lengths = np.ceil(nonzeros * rng.lognormal(-0.125, 0.5, n)).astype(int)
    ranks = (d ** rng.random(lengths.sum())).astype(np.int64)
    ids, values = (ranks * 2_654_435_761 % d).astype(np.int32), rng.random(len(ranks), np.float32)
    X = scipy.sparse.csr_matrix((values, ids, np.r_[0, lengths.cumsum()]), (n, d))
    X.sum_duplicates()
    return X


def training_file(folder: Path, name: str) -> Path:
    return next((folder / name).glob("train.svm*"))


@functools.cache
def rows(folder: Path, name: str) -> scipy.sparse.csr_matrix:
    return (
        generated(*SHAPES[name])
        if name in SHAPES
        else rp.read_libsvm(training_file(folder, name))[0]
    )

"""Building and applying each scheme through `rp.project`."""

import functools
import itertools
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import fht_cpu
import jax
import numpy as np
import scipy.linalg
import scipy.sparse
from pocket_dimension.random_projection import JustInTimeRandomProjection
from sklearn.random_projection import GaussianRandomProjection, SparseRandomProjection

import rp_jax as rp
from experiments.benchmarks import data
from experiments.benchmarks.timing import Row, median, once
from rp_jax.projections.schemes import SCHEMES

K = 1024
_SEEDS = itertools.count()
_MOST_PEER_FEATURES = 1_000_000  # scikit-learn's Gaussian takes 12 GB for each million


def _ours(scheme: str, X: Any) -> Callable[[], np.ndarray]:
    """Each call builds a matrix from a key not used before."""
    return lambda: rp.project(SCHEMES[scheme](jax.random.key(next(_SEEDS)), X.shape[1], K), X)


def _fit_and_transform(peer: Any, X: Any) -> Iterator[tuple[str, float]]:
    fit, transform = once(lambda: peer.fit(X)), median(lambda: peer.transform(X))
    yield "scikit-learn, fit + transform", fit + transform
    yield "scikit-learn, transform alone", transform


def _relabelled(X: Any) -> np.ndarray:
    rng = np.random.default_rng(0)
    columns = rng.integers(K, size=X.shape[1], dtype=np.int32)
    signs = rng.integers(2, size=X.shape[1], dtype=np.int8) * np.float32(2) - 1
    parts = X.data * signs[X.indices], columns[X.indices], X.indptr
    return scipy.sparse.csr_matrix(parts, (X.shape[0], K)).toarray()


def _srht_by_rows(X: Any) -> Iterator[tuple[str, float]]:
    """The paper's method, timed on a few rows and scaled to all."""
    rng, t = np.random.default_rng(0), 1 << (X.shape[1] - 1).bit_length()
    signs = rng.choice(np.float32([-1, 1]), t)
    P = scipy.sparse.csr_matrix(
        (
            rng.standard_normal(32 * K, np.float32),
            rng.integers(t, size=32 * K),
            32 * np.arange(K + 1),
        ),
        (K, t),
    )
    few = X[: max(2, 2**25 // t)]
    buffer = np.zeros((few.shape[0], t), np.float32)

    def whole() -> list[np.ndarray]:
        buffer[:] = 0
        buffer[few.nonzero()] = few.data * signs[few.indices]
        return [P @ row for row in fht_cpu.fht(buffer)]

    factor = X.shape[0] / few.shape[0]
    yield "row by row on fht-cpu, extrapolated", factor * median(whole)
    buffer[:] = 0
    yield "fht-cpu's transforms alone, extrapolated", factor * median(lambda: fht_cpu.fht(buffer))


def _peers(scheme: str, X: Any) -> Iterator[tuple[str, float]]:
    if scheme == "gaussian" and X.shape[1] <= _MOST_PEER_FEATURES:
        yield from _fit_and_transform(GaussianRandomProjection(K), X)
    elif scheme in ("gaussian", "achlioptas"):
        yield (
            "pocket-dimension (±1)",
            median(lambda: JustInTimeRandomProjection(K).fit_transform(X)),
        )
    elif scheme == "li":
        yield from _fit_and_transform(SparseRandomProjection(K, dense_output=True), X)
    elif scheme == "srht":
        yield from _srht_by_rows(X)
    else:
        sketch = scipy.linalg.clarkson_woodruff_transform
        yield "SciPy's Count Sketch", median(lambda: sketch(X.T, K).T.toarray())
        if scheme == "count_sketch":
            yield "SciPy, relabelled columns", median(lambda: _relabelled(X))


@functools.cache
def _multiply_add_seconds() -> float:
    a = np.ones((2048, 2048), np.float32)
    return median(lambda: a @ a) / 2048**3


def _floor(scheme: str, X: Any) -> tuple[float, str]:
    """The longer of writing the result on two threads, and BLAS's time for the multiply-adds."""
    zeros = scipy.sparse.csr_matrix((X.shape[0], 1), dtype=np.float32)
    memory = median(_ours("count_sketch", zeros), budget=0.3), "writing the result"
    arithmetic = X.nnz * K * _multiply_add_seconds(), "the multiply-adds at BLAS speed"
    return max(memory, arithmetic) if scheme in ("gaussian", "achlioptas", "srht") else memory


def sparse(folder: Path) -> Iterator[Row]:
    for name, scheme in itertools.product([*data.REAL, *data.SHAPES], SCHEMES):
        X = data.rows(folder, name)
        cold, ours = once(_ours(scheme, X)), median(_ours(scheme, X))
        floor, limit = _floor(scheme, X)
        note = f"{ours / floor:.1f}× {limit}; first call {cold:.2f} s"
        for peer_name, peer in _peers(scheme, X):
            yield Row(f"{name}, {scheme}", ours, peer_name, peer, note)
            note = ""


def dense(folder: Path) -> Iterator[Row]:
    for n, d in ((20_000, 784), (2_000, 2**14), (32, 2**20)):
        X = np.random.default_rng(0).standard_normal((n, d), np.float32)
        gaussian = median(lambda X=X: GaussianRandomProjection(K).fit_transform(X))
        li = median(lambda X=X: SparseRandomProjection(K).fit_transform(X))
        for scheme in SCHEMES:
            peer = (
                ("scikit-learn's Li", li)
                if scheme == "li"
                else ("scikit-learn's Gaussian", gaussian)
            )
            ours = median(_ours(scheme, X))
            floor = n * d * K * _multiply_add_seconds()
            yield Row(f"{n} × {d}, {scheme}", ours, *peer, f"{ours / floor:.2f}× a BLAS product")


def one_row(folder: Path) -> Iterator[Row]:
    X = data.generated(1, 100_000, 150)
    peers = {
        "Gaussian": GaussianRandomProjection(K),
        "Li": SparseRandomProjection(K, dense_output=True),
    }
    times = {
        name: median(functools.partial(peer.fit(X).transform, X)) for name, peer in peers.items()
    }
    name = min(times, key=times.__getitem__)
    for scheme, make in SCHEMES.items():
        ours = median(functools.partial(rp.project, make(jax.random.key(0), X.shape[1], K), X))
        yield Row(
            f"one row, {scheme}", ours, f"scikit-learn's faster transform ({name})", times[name]
        )


def scaling(folder: Path) -> Iterator[Row]:
    """Ten times the rows, against ten times our own time. Numba's arrays are traced too."""
    n, d, nonzeros = data.SHAPES["url-like"]
    small, large = data.generated(n // 2, d, nonzeros), data.generated(5 * n, d, nonzeros)
    for scheme in SCHEMES:
        times, extra = [], []
        for X in (small, large):
            times.append(median(_ours(scheme, X)))
            tracemalloc.start()
            size = _ours(scheme, X)().nbytes
            extra.append((tracemalloc.get_traced_memory()[1] - size) / 1e6)
            tracemalloc.stop()
        note = f"memory beyond the result: {extra[0]:.0f} MB, then {extra[1]:.0f} MB"
        yield Row(
            f"{5 * n:,} url-like rows, {scheme}",
            times[1],
            "10 × a tenth of them",
            10 * times[0],
            note,
        )

"""A file's statistics, and how well each scheme keeps its rows' distances."""

import collections
import dataclasses
import time
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from rp_jax.core.sparse import MAX_DEVICE_FEATURES, Csr
from rp_jax.cpu.selection import take_rows
from rp_jax.data.blocks import Block, labels_as_text
from rp_jax.data.ids import distinct_ids
from rp_jax.projections.project import project
from rp_jax.projections.schemes import SCHEMES

DIMS = (64, 256, 1024, 4096)
GOOD_ENOUGH = 0.15
"""The distortion that a recommended k must reach."""

MOST_LABELS_COUNTED = 100_000

_SAMPLE_ROWS, _FEWEST_SAMPLE_ROWS, _SAMPLE_NONZEROS = 1000, 20, 200_000
_PAIRS_A_ROW = 4
_IDS_TRIED = 2000  # to find the share of features that a scheme loses


@dataclasses.dataclass
class Survey:
    """What one pass over a file finds. `sample` is a uniform sample of its rows."""

    rows: int
    nonzeros: int
    d: int
    distinct: int
    longest: int
    labels: collections.Counter[str]
    sample: Csr


class Trial(NamedTuple):
    """One scheme at one k.

    Attributes:
        distortion: The relative error in squared distance that 99% of pairs of rows stay within.
        lost: The share of the sample's features that map to nothing.
        seconds: For a thousand rows.
    """

    scheme: str
    k: int
    distortion: float
    lost: float
    seconds: float


def survey(blocks: Iterable[Block]) -> Survey:
    """Reads the blocks once. Memory follows the distinct ids, not the rows."""
    rng, labels = np.random.default_rng(0), collections.Counter[str]()
    rows = nonzeros = longest = 0
    ids, random_keys = np.zeros(0, np.int64), np.zeros(0)
    sample = Csr(np.zeros(1, np.int64), ids, np.zeros(0, np.float32))
    for X, y, *_ in blocks:
        rows, nonzeros = rows + X.n, nonzeros + X.nnz
        longest = max(longest, np.diff(X.indptr).max())
        ids = distinct_ids(np.concatenate([ids, X.trimmed().ids]))[0]
        for label, count in collections.Counter(labels_as_text(y).tolist()).items():
            # The first fields may be the rows' names, which would fill memory.
            if label and (label in labels or len(labels) < MOST_LABELS_COUNTED):
                labels[label] += count
        # Each row draws a random key, and the sample is the rows with the smallest keys so far.
        random_keys = np.concatenate([random_keys, rng.random(X.n)])
        drawn = np.argsort(random_keys)[:_SAMPLE_ROWS]
        sample, random_keys = take_rows(Csr.concatenate([sample, X]), drawn), random_keys[drawn]
    rows_that_fit = next(sample.spans(_SAMPLE_ROWS, _SAMPLE_NONZEROS)).stop
    sample = sample.between(0, max(_FEWEST_SAMPLE_ROWS, rows_that_fit))
    d = int(ids.max(initial=0)) + 1
    return Survey(rows, nonzeros, d, len(ids), int(longest), labels, sample.trimmed())


def trials(X: Csr, d: int) -> list[Trial]:
    """Every scheme at every k of `DIMS`, or nothing if no two rows differ."""
    ids, numbers = distinct_ids(X.ids)
    compact = X._replace(ids=numbers).to_scipy(max(len(ids), 1)).astype(float)
    first = np.tile(np.arange(X.n), _PAIRS_A_ROW)
    second = (first + np.repeat(np.arange(_PAIRS_A_ROW), X.n) + 1) % X.n
    exact = np.asarray((compact[first] - compact[second]).power(2).sum(axis=1)).ravel()
    first, second, exact = (a[exact > 0] for a in (first, second, exact))
    if not len(exact):
        return []
    tried = np.random.default_rng(0).permutation(ids)[:_IDS_TRIED]
    units = Csr(np.arange(len(tried) + 1), tried, np.ones(len(tried), np.float32))
    results = []
    for name, scheme in SCHEMES.items():
        for k in DIMS if name != "srht" or d <= MAX_DEVICE_FEATURES else ():
            p = scheme(jax.random.key(0), d, k)
            lost = float(np.mean(~project(p, units).any(axis=1)))  # This also loads the kernel.
            started = time.perf_counter()
            Y = project(p, X)
            seconds = (time.perf_counter() - started) * 1000 / X.n
            ratio = np.square(Y[first] - Y[second], dtype=float).sum(axis=1) / exact
            results.append(Trial(name, k, np.quantile(np.abs(ratio - 1), 0.99), lost, seconds))
    return results


def recommend(results: list[Trial]) -> Trial:
    """The smallest good k, and there the fastest scheme that loses nothing and is near the best."""
    lossless = [trial for trial in results if not trial.lost]
    k = min((trial.k for trial in lossless if trial.distortion <= GOOD_ENOUGH), default=DIMS[-1])
    best = min(trial.distortion for trial in lossless if trial.k == k)
    near_best = [t for t in lossless if t.k == k and t.distortion <= max(1.15 * best, GOOD_ENOUGH)]
    return min(near_best, key=lambda trial: trial.seconds)


def plot(results: list[Trial]) -> Figure:
    """Distortion against k, a line for each scheme."""
    figure = Figure((6.5, 4), layout="constrained")
    axes = figure.subplots()
    for name in dict.fromkeys(trial.scheme for trial in results):
        axes.plot(
            DIMS, [trial.distortion for trial in results if trial.scheme == name], "o-", label=name
        )
    axes.set(xscale="log", xlabel="k", ylabel="error in squared distance, 99th percentile", ylim=0)
    axes.set_xticks(DIMS, map(str, DIMS))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    return figure

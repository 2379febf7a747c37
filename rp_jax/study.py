"""Whether an initializer beats a reference, by the protocol of Wójcik and Kurdziel (2017)."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.stats
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rp_jax.core.errors import DivergedError, InputError, check_count
from rp_jax.sweep import Cell, Result, sweep

Train = Callable[[str, int, Path], Sequence[float]]
"""From an initializer's name, a seed and a folder of its own, to the error after each epoch."""

LEVEL = 0.05


class Comparison(NamedTuple):
    """One initializer against the reference.

    Attributes:
        name: The initializer's.
        median: Of its runs' scores.
        diverged: How many of its runs did. They rank last.
        u: Pairs of runs in which it has the higher error, ties counting half.
        effect: The share of pairs in which it has the lower error.
        p: One-sided and exact, for its errors being lower.
        holm: `p` corrected for the number of initializers.
    """

    name: str
    median: float
    diverged: int
    u: float
    effect: float
    p: float
    holm: float


def rank_test(scores: np.ndarray, reference: np.ndarray) -> tuple[float, float]:
    """Wilcoxon, Mann and Whitney's U, and the exact probability of one as low, ties included."""
    n = len(scores)
    ranks = np.rint(2 * scipy.stats.rankdata(np.r_[scores, reference])).astype(int)
    # Ranks are doubled so that ties stay whole. ways[m, s] counts the sets of m runs with sum s.
    ways = np.zeros((n + 1, ranks.sum() + 1))
    ways[0, 0] = 1
    for rank in ranks:
        ways[1:, rank:] += ways[:-1, :-rank].copy()
    total = ranks[:n].sum()
    return (total - n * (n + 1)) / 2, ways[n, : total + 1].sum() / ways[n].sum()


def holm(p: np.ndarray) -> np.ndarray:
    """Holm's step-down correction."""
    order = np.argsort(p)
    adjusted = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1))
    return np.minimum(adjusted, 1)[np.argsort(order)]


def _readable(p: float) -> str:
    return f"{p:.3f}" if p >= 0.001 else f"{p:.0e}"


@dataclasses.dataclass(frozen=True)
class Outcome:
    """By initializer, each seed's curve or `None` if it diverged. The first is the reference."""

    curves: Mapping[str, list[list[float] | None]]
    last: int

    def scores(self, name: str) -> np.ndarray:
        """Each run's mean over its last epochs."""
        return np.array([np.mean(c[-self.last :]) if c else np.inf for c in self.curves[name]])

    def comparisons(self) -> list[Comparison]:
        reference, *others = self.curves
        tests = [rank_test(self.scores(name), self.scores(reference)) for name in others]
        corrected = holm(np.array([p for _, p in tests]))
        rows = []
        for name, (u, p), adjusted in zip(others, tests, corrected, strict=True):
            scores = self.scores(name)
            effect = 1 - u / (len(scores) * len(self.curves[reference]))
            median, diverged = float(np.median(scores)), int(np.isinf(scores).sum())
            rows.append(Comparison(name, median, diverged, u, effect, p, adjusted))
        return rows

    def __str__(self) -> str:
        """A Markdown table, and a warning if no result could have been significant."""
        reference = next(iter(self.curves))
        scores, rows = self.scores(reference), self.comparisons()
        lines = [
            "| Initializer | Median error | Diverged | U | Effect | p | Holm's p |",
            "|---|--:|--:|--:|--:|--:|--:|",
            f"| {reference} | {np.median(scores):.2%} | {np.isinf(scores).sum()} | | | | |",
        ]
        for row in rows:
            test = f"{row.u:g} | {row.effect:.2f} | {_readable(row.p)} | {_readable(row.holm)}"
            lines.append(f"| {row.name} | {row.median:.2%} | {row.diverged} | {test} |")
        # The least p that n seeds each can give is 1 / C(2n, n), and Holm multiplies it.
        needed = next(n for n in range(1, 99) if len(rows) / math.comb(2 * n, n) < LEVEL)
        if len(scores) < needed:
            lines.append(
                f"\nToo few seeds: {needed} are needed for Holm's p to fall below {LEVEL}."
            )
        return "\n".join(lines)

    def figure(self) -> Figure:
        """Median error by epoch, a panel for each initializer, as in the paper's figures."""
        reference, rows = next(iter(self.curves)), self.comparisons()
        figure = Figure((0.6 + 2.2 * len(rows), 2.8), layout="constrained")
        panels = figure.subplots(1, len(rows), sharey=True, squeeze=False)[0]
        for axes, row in zip(panels, rows, strict=True):
            for name, style in ((reference, "-"), (row.name, "--")):
                errors = 100 * self._median_curve(name)
                axes.plot(np.arange(1, len(errors) + 1), errors, style, label=name)
            axes.set(title=f"U = {row.u:g}, p = {_readable(row.p)}", xlabel="epoch")
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            axes.legend(frameon=False, fontsize=8)
        panels[0].set_ylabel("median error (%)")
        return figure

    def _median_curve(self, name: str) -> np.ndarray:
        length = min((len(curve) for curve in self.curves[name] if curve), default=0)
        return np.median(
            [c[:length] if c else [np.inf] * length for c in self.curves[name]], axis=0
        )


def compare(
    train: Train,
    names: Sequence[str],
    folder: str | Path,
    *,
    seeds: int = 10,
    last: int = 1,
    settings: Mapping[str, Any] | None = None,
    **which: Any,
) -> Outcome:
    """Trains with each initializer and seed, skipping runs that `folder` has already.

    Args:
        train: A curve with NaN or infinity in it counts as diverged.
        names: The reference first.
        folder: For the runs.
        seeds: Runs for each initializer.
        last: A run's score is the mean of this many final epochs.
        settings: JSON values that `train` depends on. If they change, everything runs again.
        **which: `only` and `shard`, as for `sweep`.

    Raises:
        InputError: If runs are still missing, as they are until every shard has finished.
    """
    seeds, last = check_count("seeds", seeds, most=10**6), check_count("last", last, most=10**9)
    if len(set(names)) < max(2, len(names)):
        raise InputError("a study needs two or more distinct initializers")

    def run(name: str, seed: int, workdir: Path) -> Result:
        errors = np.atleast_1d(train(name, seed, workdir))
        if errors.ndim > 1 or errors.dtype.kind in "OSU":
            raise InputError(f"train must return one number for each epoch, got {errors[0]!r}")
        curve = errors.astype(float).tolist()
        if not all(map(math.isfinite, curve)):
            raise DivergedError
        return {"curve": curve}

    cells = {
        (name, seed): Cell(f"{name}-seed{seed}", settings or {}, functools.partial(run, name, seed))
        for seed in range(seeds)
        for name in names
    }
    results = sweep(cells.values(), Path(folder), **which)
    if missing := len(cells) - len(results):
        raise InputError(f"{missing} of {len(cells)} runs have no result yet; run it again later")
    by_name = {n: [results[cells[n, s].name].get("curve") for s in range(seeds)] for n in names}
    longest = max((len(c) for curves in by_name.values() for c in curves if c), default=last)
    if last > longest:
        raise InputError(f"last={last}, but no run has more than {longest} epochs")
    return Outcome(by_name, last)

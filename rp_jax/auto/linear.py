"""Tuning and training the linear models: the baseline, and the linear members of a blend."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rp_jax.auto import svm
from rp_jax.auto.blend import fit_blend
from rp_jax.auto.rows import Rows, Split, held_out, split_into
from rp_jax.auto.weighting import BY_CLASS
from rp_jax.cpu.lanes import LANES
from rp_jax.cpu.runtime import parallel_map
from rp_jax.data import view
from rp_jax.data.cache import scratch
from rp_jax.data.ids import distinct_ids
from rp_jax.training.checkpoints import Stage
from rp_jax.training.splits import joint_groups, validation_folds
from rp_jax.training.tasks import Classes, Number, Task

_C = 10 ** np.arange(-1.5, 2.5, 0.5)  # for rows of unit length
_FIRST_C = 3  # the place in that list where a search starts
# On all rows, C stays below this many times a sample's best C. A larger one takes far more passes.
_MOST_C_RATIO = 11
_FEWEST_SAMPLED = 2000  # rows
_SVM_LOG_ODDS = 3.0  # for a unit of margin, about what calibration finds on most data


class Linear(NamedTuple):
    """A linear model on rows with the weighting of that name. `w` ends with the biases."""

    weighting: str
    C: float
    w: np.ndarray


class Candidate(NamedTuple):
    """A weighting at its best C.

    Attributes:
        loss: Of `scores`, once they are calibrated.
        weighting: Its name.
        C: The cost of a mistake, against the size of the weights.
        scores: `[n, outputs]` for the held-out rows of all splits.
        weights: For each split, as `Linear` holds them.
    """

    loss: float
    weighting: str
    C: float
    scores: np.ndarray
    weights: list[np.ndarray]

    def on_split(self, number: int) -> Linear:
        return Linear(self.weighting, self.C, self.weights[number])


def prior_weight(task: Task) -> float:
    """What a linear model's scores are multiplied by before there is evidence."""
    return 1.0 if isinstance(task, Number) else _SVM_LOG_ODDS


def weightings_to_try(task: Task, rows: Rows, is_counts: bool) -> list[str]:
    by_idf = ["tf-idf", "idf-squared"]
    # Comparing how often each class has a feature says nothing where rows have them all.
    is_sparse = rows.numbered.nnz < 0.9 * len(rows) * rows.features
    by_class = list(BY_CLASS) if isinstance(task, Classes) and is_sparse else []
    if rows.bags is not None:  # A table's numbers are scaled already.
        return by_idf + by_class if rows.bags.max() >= 0 else ["tf-idf"]
    return ["plain", *([] if is_counts else ["standard"]), *by_idf, *by_class]


def tuned_candidates(
    task: Task, rows: Rows, splits: list[Split], names: list[str], *, most: int, stage: Stage
) -> list[Candidate]:
    """The weightings `names`, each at its best C, from the best to the worst.

    On large data, a sample rules out all but `most` of them, and bounds C.
    """
    is_large, largest_C = rows.numbered.is_large, dict.fromkeys(names, np.inf)
    if is_large:
        sampled = (stage / "linear-sample").once(lambda: _on_a_sample(task, rows, names))
        names = sorted(names, key=sampled.__getitem__)[:most]
        largest_C = {name: _MOST_C_RATIO * sampled[name][1] for name in names}

    def tune(name: str) -> Candidate:
        return _tuned(task, splits, name, largest_C[name])

    found = _for_each_weighting(tune, names, is_large, stage / "linear-search")
    return sorted((Candidate(*fields) for fields in found), key=lambda candidate: candidate.loss)


def train_linear(task: Task, split: Split, candidates: Sequence[Candidate]) -> list[Linear]:
    """The candidates, trained again on the training rows of another split."""
    C = {candidate.weighting: candidate.C for candidate in candidates}

    def solve(name: str) -> np.ndarray:
        return np.array(_solve(task, split, name, [C[name]]))  # a copy that is in memory

    is_large = split.training.numbered.is_large
    solved = _for_each_weighting(solve, list(C), is_large, split.stage / "linear-models")
    return [Linear(name, C[name], w) for name, w in zip(C, solved, strict=True)]


def _for_each_weighting(
    solve: Callable[[str], Any], names: list[str], is_large: bool, stage: Stage
) -> list[Any]:
    """Side by side; or on large data, to save memory, in turn and with a checkpoint for each."""
    if is_large:
        return [(stage / name).once(functools.partial(solve, name)) for name in names]
    return stage.once(lambda: parallel_map(solve, names))


def _solve(task: Task, split: Split, weighting: str, C: Sequence[float]) -> np.ndarray:
    """`[features + 1, C · outputs]` weights. If they are many, they lie in a temporary file."""
    rows = split.training
    X = rows.weighted(split.weighting(weighting)).stored(on_disk=True)
    weights, filled = scratch((rows.features + 1, len(C) * task.outputs)), 0
    for piece in svm.solve(X, task, rows.targets, rows.weight, d=rows.features, C=C):
        weights[:, filled : filled + piece.shape[1]] = piece
        filled += piece.shape[1]
    return weights


def _tuned(task: Task, splits: list[Split], weighting: str, largest_C: float) -> Candidate:
    """The weighting at its best C.

    As many values are tried at once as the solver has lanes for. The search goes on while the best
    one is the smallest or the largest so far.
    """
    grid, at_once = [float(C) for C in _C if largest_C > C], max(1, LANES // task.outputs)
    start = max(0, min(_FIRST_C - at_once // 2, len(grid) - at_once))
    low, high = start, min(start + at_once, len(grid))
    best = _best_of(task, splits, weighting, grid[low:high])
    while True:
        if grid[low] == best.C and low > 0:
            more, low = grid[max(0, low - at_once) : low], max(0, low - at_once)
        elif grid[high - 1] == best.C and high < len(grid):
            more, high = grid[high : high + at_once], min(high + at_once, len(grid))
        else:
            return best
        best = min(best, _best_of(task, splits, weighting, more), key=lambda c: c.loss)


def _best_of(task: Task, splits: list[Split], weighting: str, C: list[float]) -> Candidate:
    targets, weight = held_out(splits, "targets"), held_out(splits, "weight")
    scores, weights = [], []
    for split in splits:
        assert split.held is not None
        w = _solve(task, split, weighting, C)
        scores.append(svm.streamed_scores(split.held.weighted(split.weighting(weighting)), w))
        weights.append(np.hsplit(w, len(C)))
    by_C, prior = np.hsplit(np.concatenate(scores), len(C)), np.array([prior_weight(task)])
    losses = [fit_blend(task, each[None], targets, weight, prior)[1] for each in by_C]
    best = int(np.argmin(losses))
    chosen = [each[best].copy() for each in weights]
    return Candidate(losses[best], weighting, C[best], by_C[best].copy(), chosen)


def _on_a_sample(task: Task, rows: Rows, names: list[str]) -> dict[str, tuple[float, float]]:
    """Each weighting's loss and C."""
    n, nnz = len(rows), rows.numbered.nnz
    count = min(n, max(_FEWEST_SAMPLED, n * view.MOST_IN_MEMORY // (2 * nnz)))
    sample = rows.take(np.sort(np.random.default_rng(0).choice(n, count, replace=False)))
    X = sample.numbered[:]
    ids, numbers = distinct_ids(X.ids)
    sample = dataclasses.replace(
        sample,
        numbered=view.View(X._replace(ids=numbers)),
        features=len(ids),
        bags=None if rows.bags is None else rows.bags[ids],
    )
    folds = validation_folds(task.strata(sample.targets), joint_groups(sample.groups), 0.2, 1, 0)
    splits = split_into(sample, folds, Stage())
    if not splits:
        return dict.fromkeys(names, (0.0, 1.0))
    found = parallel_map(lambda name: _tuned(task, splits, name, np.inf), names)
    return {c.weighting: (c.loss, c.C) for c in found}

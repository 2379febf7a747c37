"""Choosing and training a classifier's linear members."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rp_jax.auto import labels
from rp_jax.auto.blend import fit_blend
from rp_jax.auto.members import MemberTrainer, Recipe, Rows, split
from rp_jax.auto.model import Linear
from rp_jax.auto.weighting import WEIGHTINGS
from rp_jax.cpu.runtime import parallel_map
from rp_jax.data import view
from rp_jax.data.ids import distinct_ids
from rp_jax.training.checkpoints import Stage

SVM_PRIOR = 3.0
"""Log-odds for a unit of margin, about what calibration finds on most data."""

_C = tuple(10 ** np.arange(-1.5, 2.5, 0.5))  # for rows of unit length
_ABOVE_THE_SAMPLES = 11  # times its C is tried on all rows. A larger one takes far more passes.
_FEWEST_SAMPLED = 2000  # rows
_SHORTLIST = {"blend": 2, "baseline": 1}  # weightings that get all the rows of large data


class Candidate(NamedTuple):
    """A linear model at its best C, with its `[n, columns]` held-out scores and their loss.

    `w` holds its weights if they are the final ones and came at no extra cost.
    """

    loss: float
    weighting: str
    C: float
    scores: np.ndarray
    w: np.ndarray | None


def linear_candidates(
    rows: Rows, trials: list[MemberTrainer], held: Rows, recipe: Recipe, counts: bool
) -> tuple[dict[str, float], list[Candidate]]:
    """Each weighting's loss, and the candidates. On large data, a sample rules out the worst."""
    if recipe.linear == "off":
        return {}, []
    names, sampled = [name for name in WEIGHTINGS if not (counts and name == "standard")], {}
    if rows.numbered.is_large:
        sampled = (recipe.stage / "sample").once(lambda: _on_a_sample(rows, names, recipe.seed))
        names = sorted(names, key=sampled.__getitem__)[: _SHORTLIST[recipe.linear]]

    def best(name: str) -> Candidate:
        most = _ABOVE_THE_SAMPLES * sampled[name][1] if sampled else np.inf
        return _best(trials, held, name, [C for C in _C if most > C], is_final=not recipe.refit)

    candidates = [Candidate(*c) for c in _each(best, names, rows, recipe.stage / "linear")]
    losses = {name: loss for name, (loss, _) in sampled.items()}
    return losses or {c.weighting: c.loss for c in candidates}, candidates


def final_linear(
    members: MemberTrainer, candidates: list[Candidate], rows: Rows, recipe: Recipe
) -> list[Linear]:
    """The candidates, trained on the rows of `members`."""
    missing = {c.weighting: c.C for c in candidates if c.w is None}
    stage = recipe.stage / "linear"
    solved = iter(_each(lambda name: members.linear(name, missing[name]), [*missing], rows, stage))
    return [Linear(c.weighting, c.C, next(solved) if c.w is None else c.w) for c in candidates]


def _each(solve: Callable[[str], Any], names: Sequence[str], rows: Rows, stage: Stage) -> list[Any]:
    """Side by side; or on large data, for the memory's sake, in turn with a checkpoint for each."""
    if rows.numbered.is_large:
        return [(stage / name).once(functools.partial(solve, name)) for name in names]
    return stage.once(lambda: parallel_map(solve, names))


def _best(
    trials: list[MemberTrainer], held: Rows, weighting: str, C: Sequence[float], *, is_final: bool
) -> Candidate:
    paths = []
    for members in trials:
        scores, weights = members.linear_path(weighting, C)
        paths.append(scores)
    by_C = np.concatenate(paths, axis=1)
    losses = [fit_blend(s[None], held.y, held.weight, np.array([SVM_PRIOR]))[1] for s in by_C]
    best = int(np.argmin(losses))
    w = weights[best].copy() if is_final and weights else None
    return Candidate(losses[best], weighting, C[best], by_C[best].copy(), w)


def _on_a_sample(rows: Rows, names: list[str], seed: int) -> dict[str, tuple[float, float]]:
    """Each weighting's loss and C."""
    n, nnz = len(rows.y), rows.numbered.nnz
    count = min(n, max(_FEWEST_SAMPLED, n * view.MOST_IN_MEMORY // (2 * nnz)))
    sample = rows.take(np.sort(np.random.default_rng(seed).choice(n, count, replace=False)))
    ids, numbers = distinct_ids((X := sample.numbered[:]).ids)
    numbered = view.View(X._replace(ids=numbers))
    sample = dataclasses.replace(sample, numbered=numbered, raw=None, features=len(ids))
    trials, held = split(sample, labels.validation_folds(sample.y, 0.2, 1, seed))
    found = parallel_map(lambda name: _best(trials, held, name, _C, is_final=False), names)
    return {c.weighting: (c.loss, c.C) for c in found}

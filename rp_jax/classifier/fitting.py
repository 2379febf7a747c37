"""Training a `Classifier`: choose on held-out rows, then train on all of them if asked to."""

import dataclasses
from typing import NamedTuple

import numpy as np

from rp_jax.classifier import labels
from rp_jax.classifier.blend import Blend, fit_blend
from rp_jax.classifier.evaluation import Evaluation
from rp_jax.classifier.members import Members, Recipe, Rows
from rp_jax.classifier.model import Classifier
from rp_jax.classifier.weighting import WEIGHTINGS, looks_like_counts
from rp_jax.data.batching import rounded
from rp_jax.data.dataset import Examples
from rp_jax.data.ids import Vocabulary, distinct_ids
from rp_jax.errors import InputError
from rp_jax.host.runtime import parallel
from rp_jax.training.loop import History

MAX_RAW_FEATURES = 2**28
MAX_LINEAR_WEIGHTS = 2**29

_C = tuple(10 ** np.arange(-1.5, 2.5, 0.5))  # for rows of unit length
_SVM_PRIOR = 3.0  # log-odds for a unit of margin, about what calibration finds on most data
_CHEAP = 2_000_000  # nonzeros that all folds together may train on, counting 20 more for each row
_MOST_FOLDS = 5
_SPARSE_WEIGHTS = 1 << 17
_CLEARLY = 0.98  # a loss below this share of another is lower by more than chance


class Fitted(NamedTuple):
    """The classifier, the first held-out run's history, and how the held-out rows were scored."""

    classifier: Classifier
    history: History
    validation: Evaluation


class _Candidate(NamedTuple):
    """A linear model at its best C, with its `[n, columns]` held-out scores and their loss."""

    loss: float
    weighting: str
    C: float
    scores: np.ndarray


def train(examples: Examples, recipe: Recipe, *, d: int | None = None) -> Fitted:
    """Trains on `examples` alone. `d` is the width of raw input, if more than they show."""
    classes, ids, rows = _prepared(examples, recipe, d)
    folds = _folds(rows, recipe, examples.name)
    held = rows.take(np.concatenate(folds))
    trials = [Members(rows.take(np.delete(np.arange(len(rows.y)), f)), rows.take(f)) for f in folds]

    counts = looks_like_counts(rows.numbered, rows.features)
    names = [w for w in WEIGHTINGS if recipe.linear != "off" and not (counts and w == "standard")]
    candidates = parallel(lambda name: _best_linear(trials, name, held), names)
    recipe = _adapted(recipe, rows, counts, candidates)
    histories, network_scores = [], []
    for number, members in enumerate(trials, 1):
        label = "Training" if len(trials) == 1 else f"Fold {number} of {len(trials)}"
        network, history = members.network(recipe, label)
        histories.append(history)
        network_scores.append(members.network_scores(network, recipe.weighting))
    scores = np.stack([np.concatenate(network_scores), *(c.scores for c in candidates)])
    blends = _blends(scores, held, recipe.linear, candidates)
    validation = Evaluation(
        held.y, {name: b.log_probabilities(scores) for name, b in blends.items()}
    )

    if recipe.refit:
        del trials, network
        members, epochs = Members(rows), round(np.median([h.best_epoch for h in histories]))
        network, _ = members.network(
            dataclasses.replace(recipe, epochs=epochs), "Refitting on all rows"
        )
    used = np.flatnonzero(np.any([blend.weights for blend in blends.values()], axis=0)[1:])
    linear = parallel(lambda i: members.linear(candidates[i].weighting, candidates[i].C), used)
    needed = sorted({recipe.weighting, *(member.weighting for member in linear)} - {"raw"})
    classifier = Classifier(
        classes=classes,
        vocabulary=Vocabulary(ids),
        weightings={name: members.weighting(name) for name in needed},
        architecture=recipe.architecture,
        network=network,
        network_input=recipe.weighting,
        linear=linear,
        blends={
            name: b._replace(weights=b.weights[[0, *(used + 1)]]) for name, b in blends.items()
        },
    )
    return Fitted(classifier, histories[0], validation)


def _prepared(
    examples: Examples, recipe: Recipe, d: int | None
) -> tuple[np.ndarray, np.ndarray, Rows]:
    """The classes, the distinct ids, and the rows, if all are within our limits."""
    X, name, classes = examples.X.trimmed(), examples.name, labels.classes_of(examples)
    y = labels.class_indices(classes, examples.y, name)
    ids, numbers = distinct_ids(X.ids)
    if not len(ids):
        raise InputError(f"{name}: no row has a nonzero feature")
    if recipe.linear != "off" and len(ids) * len(classes) > MAX_LINEAR_WEIGHTS:
        raise InputError(
            f"{name}: {len(ids):,} ids times {len(classes):,} classes are more than the "
            f"{MAX_LINEAR_WEIGHTS:,} weights that a linear model may have; set linear=off"
        )
    is_raw = recipe.weighting == "raw"
    # Rounding the width up lets data of like size share its compiled steps.
    d = (d or int(ids.max()) + 1) if is_raw else max(rounded(len(ids)), 256)
    if is_raw and d > MAX_RAW_FEATURES:
        raise InputError(
            f"{name}: id {d - 1:,} is too large for features.weighting=raw, whose memory follows "
            "the largest id; use plain"
        )
    weight = labels.row_weights(classes, y, recipe.class_weights)
    rows = Rows(
        X._replace(ids=numbers), X if is_raw else None, y, weight, len(ids), d, len(classes)
    )
    return classes, ids, rows


def _folds(rows: Rows, recipe: Recipe, name: str) -> list[np.ndarray]:
    """One set of rows to hold out, or where a few would mislead and more are cheap, several."""
    affordable = _CHEAP // (rows.numbered.nnz + 20 * len(rows.y)) if recipe.refit else 1
    count = int(np.clip(affordable, 1, _MOST_FOLDS))
    share = max(recipe.validation_share, 1 / _MOST_FOLDS) if count > 1 else recipe.validation_share
    if not (folds := labels.validation_folds(rows.y, share, count, recipe.seed)):
        raise InputError(f"{name}: every class has a single row; validation needs two")
    return folds


def _best_linear(trials: list[Members], weighting: str, held: Rows) -> _Candidate:
    by_C = np.concatenate([members.linear_scores(weighting, _C) for members in trials], axis=1)
    losses = [fit_blend(s[None], held.y, held.weight, np.array([_SVM_PRIOR]))[1] for s in by_C]
    best = int(np.argmin(losses))
    return _Candidate(losses[best], weighting, _C[best], by_C[best])


def _adapted(recipe: Recipe, rows: Rows, counts: bool, candidates: list[_Candidate]) -> Recipe:
    """The recipe with its automatic choices made."""
    if recipe.weighting == "auto" and counts:
        best = min(candidates, key=lambda c: c.loss).weighting if candidates else "idf-bayes"
        recipe = dataclasses.replace(recipe, weighting=best)
    elif recipe.weighting == "auto":  # Words stand in for one another; measurements mostly do not.
        loss = {c.weighting: c.loss for c in candidates}
        best = "plain" if loss and loss["plain"] < _CLEARLY * loss["standard"] else "standard"
        dropout = recipe.feature_dropout / 3
        recipe = dataclasses.replace(recipe, weighting=best, feature_dropout=dropout)
    if not recipe.architecture.nonzeros:  # With few features, a denser layer costs little.
        nonzeros = int(np.clip(_SPARSE_WEIGHTS // rows.d, 4, 64))
        architecture = dataclasses.replace(recipe.architecture, nonzeros=nonzeros)
        recipe = dataclasses.replace(recipe, architecture=architecture)
    n = len(rows.y)
    size = 32 if n < 10_000 else 128 if n < 100_000 else 256
    return dataclasses.replace(recipe, batch_size=recipe.batch_size or size)


def _blends(
    scores: np.ndarray, held: Rows, linear: str, candidates: list[_Candidate]
) -> dict[str, Blend]:
    """The blends of a `Classifier`, from `[members, n, columns]` held-out scores."""
    alone = np.diag([1.0] + [_SVM_PRIOR] * len(candidates))
    priors = {"model": alone[0]}
    if linear == "blend":
        priors = {"model": (alone[0] + alone[1:].mean(axis=0)) / 2, "network": alone[0]}
    if candidates:
        priors["baseline"] = alone[1 + np.argmin([c.loss for c in candidates])]
    return {
        name: fit_blend(scores, held.y, held.weight, prior)[0] for name, prior in priors.items()
    }

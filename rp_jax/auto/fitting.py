"""Training a `Classifier`: choose on held-out rows, then train on all of them if asked to."""

import dataclasses
from typing import NamedTuple

import numpy as np

from rp_jax.auto import labels
from rp_jax.auto.blend import Blend, fit_blend
from rp_jax.auto.evaluation import Evaluation
from rp_jax.auto.linear import SVM_PRIOR, Candidate, final_linear, linear_candidates
from rp_jax.auto.members import MemberTrainer, Recipe, Rows, check_room, split
from rp_jax.auto.model import Classifier
from rp_jax.auto.weighting import looks_like_counts
from rp_jax.core.errors import InputError
from rp_jax.data.batching import round_up_size
from rp_jax.data.dataset import Examples
from rp_jax.data.ids import Vocabulary
from rp_jax.system import devices, resources
from rp_jax.training.loop import History

MAX_RAW_FEATURES = 2**28
MAX_LINEAR_WEIGHTS = 2**29

_BYTES_A_ROW, _BYTES_AN_ID = 48, (16, 112)  # at the least; without and with linear models
_CHEAP = 2_000_000  # nonzeros that all folds together may train on, counting 20 more for each row
_MOST_FOLDS = 5
_SPARSE_WEIGHTS = 1 << 17
_CLEARLY = 0.98  # a loss below this share of another is lower by more than chance


class Fitted(NamedTuple):
    """The classifier, the first held-out run's history, and how the held-out rows were scored."""

    classifier: Classifier
    history: History
    validation: Evaluation


def train(
    examples: Examples, recipe: Recipe, *, d: int | None = None, weight: np.ndarray | None = None
) -> Fitted:
    """Trains on `examples` alone.

    `d` is the width of raw input, if more than they show. `weight` is positive, one for each row.
    """
    classes, vocabulary, rows = _prepared(examples, recipe, d)
    if weight is not None:
        weight = rows.weight * weight
        rows = dataclasses.replace(rows, weight=(weight / weight.mean()).astype(np.float32))
    counts = (recipe.stage / "counts").once(lambda: looks_like_counts(examples.X, rows.features))
    recipe = _sized(recipe, rows)
    _check_room(rows, recipe, examples.name)
    trials, held = split(rows, _folds(rows, recipe, examples.name))
    tried, candidates = linear_candidates(rows, trials, held, recipe, counts)
    recipe = _weighted(recipe, counts, tried)
    runs = []
    for number, members in enumerate(trials, 1):
        label = "Training" if len(trials) == 1 else f"Fold {number} of {len(trials)}"
        network, *run = members.network(recipe.within(f"fold{number}"), label)
        runs.append(run)
    histories, network_scores = zip(*runs, strict=True)
    scores = np.stack([np.concatenate(network_scores), *(c.scores for c in candidates)])
    blends = _blends(scores, held, recipe.linear, candidates)
    validation = Evaluation(
        held.y, {name: b.log_probabilities(scores) for name, b in blends.items()}
    )

    if recipe.refit:
        del trials, network
        members, epochs = MemberTrainer(rows), round(np.median([h.best_epoch for h in histories]))
        recipe = recipe.within("refit", epochs=epochs)
        network = members.network(recipe, "Refitting on all rows").network
    else:
        recipe = recipe.within("fold1")
    used = np.flatnonzero(np.any([blend.weights for blend in blends.values()], axis=0)[1:])
    linear = final_linear(members, [candidates[i] for i in used], rows, recipe)
    needed = sorted({recipe.weighting, *(member.weighting for member in linear)} - {"raw"})
    classifier = Classifier(
        classes=classes,
        vocabulary=vocabulary,
        weightings={name: members.kept_weighting(name, recipe.stage) for name in needed},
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
) -> tuple[np.ndarray, Vocabulary, Rows]:
    """The classes, the distinct ids, and the rows, if all are within our limits."""
    X, name, classes = examples.X, examples.name, labels.classes_of(examples)
    y = labels.class_indices(classes, examples.y, name).astype(np.int32)
    ids = (recipe.stage / "ids").once(lambda: Vocabulary.of(x for _, x in X.blocks()).ids)
    if not len(ids):
        raise InputError(f"{name}: no row has a nonzero feature")
    if recipe.linear != "off" and len(ids) * len(classes) > MAX_LINEAR_WEIGHTS:
        raise InputError(
            f"{name}: {len(ids):,} ids times {len(classes):,} classes are more than the "
            f"{MAX_LINEAR_WEIGHTS:,} weights that a linear model may have; set linear=off"
        )
    is_raw = recipe.weighting == "raw"
    # Rounding the width up lets data of like size share its compiled steps.
    d = (d or int(ids.max()) + 1) if is_raw else max(round_up_size(len(ids)), 256)
    if is_raw and d > MAX_RAW_FEATURES:
        raise InputError(
            f"{name}: id {d - 1:,} is too large for features.weighting=raw, whose memory follows "
            "the largest id; use plain"
        )
    weight = labels.row_weights(classes, y, recipe.class_weights).astype(np.float32)
    is_reread = devices.is_leader() and not (is_raw and recipe.linear == "off")
    numbered = X.mapped((vocabulary := Vocabulary(ids)).encode).stored(on_disk=is_reread)
    rows = Rows(numbered, X if is_raw else None, y, weight, len(ids), d, len(classes))
    return classes, vocabulary, rows


def _check_room(rows: Rows, recipe: Recipe, name: str) -> None:
    check_room(lambda: recipe.architecture.build(rows.d, rows.columns, 0), recipe)
    size = _BYTES_A_ROW * len(rows.y) + _BYTES_AN_ID[recipe.linear != "off"] * rows.features
    advice = "use fewer rows" if recipe.linear == "off" else "linear=off needs less"
    resources.check_memory(f"training on {name}", size, advice)


def _folds(rows: Rows, recipe: Recipe, name: str) -> list[np.ndarray]:
    """One set of rows to hold out, or where a few would mislead and more are cheap, several."""
    affordable = _CHEAP // (rows.numbered.nnz + 20 * len(rows.y)) if recipe.refit else 1
    count = int(np.clip(affordable, 1, _MOST_FOLDS))
    share = max(recipe.validation_share, 1 / _MOST_FOLDS) if count > 1 else recipe.validation_share
    if not (folds := labels.validation_folds(rows.y, share, count, recipe.seed)):
        raise InputError(f"{name}: every class has a single row; validation needs two")
    return folds


def _weighted(recipe: Recipe, counts: bool, loss: dict[str, float]) -> Recipe:
    """The recipe with the network's weighting chosen, by the linear models' `loss` on each."""
    if recipe.weighting != "auto":
        return recipe
    if counts:
        return dataclasses.replace(
            recipe, weighting=min(loss, key=loss.__getitem__, default="idf-bayes")
        )
    best = "plain" if loss and loss["plain"] < _CLEARLY * loss["standard"] else "standard"
    # Words stand in for one another; measurements mostly do not.
    return dataclasses.replace(recipe, weighting=best, feature_dropout=recipe.feature_dropout / 3)


def _sized(recipe: Recipe, rows: Rows) -> Recipe:
    """The recipe with its automatic sizes filled in."""
    if not recipe.architecture.nonzeros:  # With few features, a denser layer costs little.
        nonzeros = int(np.clip(_SPARSE_WEIGHTS // rows.d, 4, 64))
        architecture = dataclasses.replace(recipe.architecture, nonzeros=nonzeros)
        recipe = dataclasses.replace(recipe, architecture=architecture)
    n = len(rows.y)
    size = 32 if n < 10_000 else 128 if n < 100_000 else 256
    return dataclasses.replace(recipe, batch_size=recipe.batch_size or size)


def _blends(
    scores: np.ndarray, held: Rows, linear: str, candidates: list[Candidate]
) -> dict[str, Blend]:
    """The blends of a `Classifier`, from `[members, n, columns]` held-out scores."""
    alone = np.diag([1.0] + [SVM_PRIOR] * len(candidates))
    priors = {"model": alone[0]}
    if linear == "blend":
        priors = {"model": (alone[0] + alone[1:].mean(axis=0)) / 2, "network": alone[0]}
    if candidates:
        priors["baseline"] = alone[1 + np.argmin([c.loss for c in candidates])]
    return {
        name: fit_blend(scores, held.y, held.weight, prior)[0] for name, prior in priors.items()
    }

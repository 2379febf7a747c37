"""Training a `Classifier`: choose on held-out rows, then train on all of them if asked to."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rp_jax.classifier import labels, svm
from rp_jax.classifier.architecture import Architecture, Scorer
from rp_jax.classifier.blend import Blend, fit_blend
from rp_jax.classifier.evaluation import Evaluation
from rp_jax.classifier.model import Classifier, Linear
from rp_jax.classifier.weighting import Statistics, Weighting, looks_like_counts
from rp_jax.data.batching import Batches, rounded
from rp_jax.data.dataset import Examples
from rp_jax.data.ids import Vocabulary, distinct_ids
from rp_jax.errors import InputError
from rp_jax.host.runtime import parallel
from rp_jax.layers import FixedProjection
from rp_jax.models.mlp import Network
from rp_jax.sparse import Csr
from rp_jax.training.loop import History, Metrics, fit
from rp_jax.training.objectives import cross_entropy
from rp_jax.training.optimizers import Optimizer

MAX_RAW_FEATURES = 2**28
MAX_LINEAR_WEIGHTS = 2**29

_C = tuple(10 ** np.arange(-1.5, 2.5, 0.5))  # for rows of unit length
_ENOUGH_HELD_OUT = 2000
_SVM_PRIOR = 3.0  # log-odds for a unit of margin, about what calibration finds on most data


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Everything that training takes besides the rows. docs/configs.md describes the fields."""

    architecture: Architecture
    weighting: str
    feature_dropout: float
    linear: str
    optimizer: Optimizer
    sparse_optimizer: Optimizer
    update_share: float
    epochs: int
    batch_size: int
    patience: int
    validation_share: float
    refit: bool
    class_weights: str | Mapping[Any, float]
    seed: int
    verbose: bool


class Fitted(NamedTuple):
    """The classifier, the first held-out run's history, and how the held-out rows were scored."""

    classifier: Classifier
    history: History
    validation: Evaluation


@dataclasses.dataclass(frozen=True)
class _Rows:
    """Training rows with ids as written and as numbered, class indices, and weights in the loss."""

    raw: Csr
    numbered: Csr
    y: np.ndarray
    weight: np.ndarray

    def take(self, rows: np.ndarray) -> "_Rows":
        numbered = self.numbered.take(rows)
        raw = numbered if self.raw is self.numbered else self.raw.take(rows)
        return _Rows(raw, numbered, self.y[rows], self.weight[rows])


class _Members:
    """Trains the network and the linear models on one set of rows."""

    def __init__(self, rows: _Rows, recipe: Recipe, d: int, features: int, classes: int) -> None:
        self.rows, self.recipe, self.d, self.features, self.classes = (
            rows,
            recipe,
            d,
            features,
            classes,
        )
        self.weighting = functools.cache(Statistics(rows.numbered, rows.y, features).weighting)

    def view(self, name: str, rows: _Rows) -> Csr:
        return rows.raw if name == "raw" else self.weighting(name)(rows.numbered)

    def network(self, epochs: int, held: _Rows | None, label: str) -> tuple[Network, History]:
        recipe, rows = self.recipe, self.rows
        columns = 1 if self.classes == 2 else self.classes
        network = recipe.architecture.build(self.d, columns, recipe.seed)
        X: Any = self.view(recipe.weighting, rows)
        if isinstance(network.projection, FixedProjection):
            X = network.projection.fit(X)
        validate = None
        if held is not None:
            prepared = network.prepare(self.view(recipe.weighting, held))
            validate = functools.partial(_validation_metrics, prepared, held)
        history = fit(
            network,
            cross_entropy,
            Batches(
                X,
                rows.y,
                rows.weight,
                d=self.d,
                size=recipe.batch_size,
                dropout=recipe.feature_dropout,
                seed=recipe.seed,
            ),
            optimizer=recipe.optimizer,
            sparse_optimizer=recipe.sparse_optimizer,
            update_share=recipe.update_share,
            epochs=epochs,
            validate=validate,
            patience=recipe.patience,
            seed=recipe.seed,
            label=label if recipe.verbose else None,
        )
        return network, history

    def _solve(self, name: str, C: tuple[float, ...]) -> Any:
        X, rows = self.view(name, self.rows), self.rows
        return svm.solve(X, rows.y, rows.weight, d=self.features, classes=self.classes, C=C)

    def linear(self, name: str, C: float) -> Linear:
        return Linear(name, C, np.hstack(list(self._solve(name, (C,)))))

    def linear_scores(self, name: str, held: _Rows) -> np.ndarray:
        """`[len(_C), n, columns]`."""
        X = self.view(name, held)
        scores = np.hstack([svm.scores(X, w) for w in self._solve(name, _C)])
        return scores.reshape(X.n, len(_C), -1).swapaxes(0, 1)


def _validation_metrics(prepared: Any, held: _Rows, network: Network) -> Metrics:
    """The loss is taken after calibration, so that growing confidence alone does not stop a run."""
    scores = Scorer(network)(prepared)[None]
    if not np.isfinite(scores).all():
        return {"validation_loss": np.nan, "validation_error": np.nan}
    blend = fit_blend(scores, held.y, held.weight, np.ones(1))
    loss = blend.loss(scores, held.y, held.weight)
    error = np.mean(blend.log_probabilities(scores).argmax(axis=1) != held.y)
    return {"validation_loss": loss, "validation_error": float(error)}


def _adapted(recipe: Recipe, X: Csr, features: int) -> tuple[Recipe, tuple[str, ...]]:
    """The recipe with its automatic choices made, and the weightings for the linear models."""
    counts = looks_like_counts(X, features)
    if recipe.weighting == "auto":
        # Words stand in for one another; measurements mostly do not.
        name, share = ("naive-bayes", 1) if counts else ("standard", 0.2)
        dropout = share * recipe.feature_dropout
        recipe = dataclasses.replace(recipe, weighting=name, feature_dropout=dropout)
    if not recipe.batch_size:
        recipe = dataclasses.replace(recipe, batch_size=32 if X.n < 10_000 else 128)
    names = ("plain" if counts else "standard", "tf-idf", "naive-bayes")
    return recipe, () if recipe.linear == "off" else names


def _width(recipe: Recipe, examples: Examples, d: int | None, features: int) -> int:
    if recipe.weighting != "raw":
        return max(rounded(features), 256)  # Like data then shares its compiled steps.
    d = d or int(examples.X.trimmed().ids.max(initial=0)) + 1
    if d > MAX_RAW_FEATURES:
        raise InputError(
            f"{examples.name}: id {d - 1:,} is too large for features.weighting=raw, whose memory "
            "follows the largest id; use plain"
        )
    return d


def _blends(scores: np.ndarray, held: _Rows, linear: str) -> dict[str, Blend]:
    """The blends of a `Classifier`, from `[members, n, columns]` held-out scores."""
    priors = np.diag([1.0] + [_SVM_PRIOR] * (len(scores) - 1))
    alone = [fit_blend(scores, held.y, held.weight, prior) for prior in priors]
    blends = {"model": alone[0]}
    if linear == "blend":
        shares = np.array([0.5] + [0.5 / (len(scores) - 1)] * (len(scores) - 1))
        blends = {
            "model": fit_blend(scores, held.y, held.weight, shares @ priors),
            "network": alone[0],
        }
    if linear != "off":
        blends["baseline"] = min(alone[1:], key=lambda b: b.loss(scores, held.y, held.weight))
    return blends


def _best_C(scores: np.ndarray, held: _Rows) -> int:
    """The index of the C with the lowest calibrated loss, from `[len(_C), n, columns]`."""
    prior = np.array([_SVM_PRIOR])
    blends = [fit_blend(s[None], held.y, held.weight, prior) for s in scores]
    return int(
        np.argmin(
            [b.loss(s[None], held.y, held.weight) for b, s in zip(blends, scores, strict=True)]
        )
    )


def train(examples: Examples, recipe: Recipe, *, d: int | None = None) -> Fitted:
    """Trains on `examples` alone. `d` is the width of raw input, if more than they show."""
    classes = labels.classes_of(examples)
    y = labels.class_indices(classes, examples.y, examples.name)
    X = examples.X.trimmed()
    ids, numbers = distinct_ids(X.ids)
    if not len(ids):
        raise InputError(f"{examples.name}: no row has a nonzero feature")
    if recipe.linear != "off" and len(ids) * len(classes) > MAX_LINEAR_WEIGHTS:
        raise InputError(
            f"{examples.name}: {len(ids):,} ids times {len(classes):,} classes are more than the "
            f"{MAX_LINEAR_WEIGHTS:,} weights a linear model may have; set linear=off"
        )
    numbered = X._replace(ids=numbers)
    recipe, names = _adapted(recipe, numbered, len(ids))
    weight = labels.row_weights(classes, y, recipe.class_weights)
    rows = _Rows(X if recipe.weighting == "raw" else numbered, numbered, y, weight)
    members_on = functools.partial(
        _Members,
        recipe=recipe,
        d=_width(recipe, examples, d, len(ids)),
        features=len(ids),
        classes=len(classes),
    )

    enough = _ENOUGH_HELD_OUT if recipe.refit else 0
    folds = labels.validation_folds(y, recipe.validation_share, enough, recipe.seed)
    if not folds:
        raise InputError(f"{examples.name}: every class has a single row; validation needs two")
    histories, network_scores, linear_scores = [], [], []
    for number, fold in enumerate(folds, 1):
        members, held = members_on(rows.take(np.delete(np.arange(X.n), fold))), rows.take(fold)
        label = "Training" if len(folds) == 1 else f"Fold {number} of {len(folds)}"
        network, history = members.network(recipe.epochs, held, label)
        histories.append(history)
        network_scores.append(
            Scorer(network)(network.prepare(members.view(recipe.weighting, held)))
        )
        linear_scores.append(parallel(functools.partial(members.linear_scores, held=held), names))

    held = rows.take(np.concatenate(folds))
    by_C = [np.concatenate(parts, axis=1) for parts in zip(*linear_scores, strict=True)]
    best = [_best_C(scores, held) for scores in by_C]
    scores = np.stack(
        [np.concatenate(network_scores), *(s[i] for s, i in zip(by_C, best, strict=True))]
    )
    blends = _blends(scores, held, recipe.linear)
    validation = Evaluation(
        held.y, {name: b.log_probabilities(scores) for name, b in blends.items()}
    )

    if recipe.refit:
        members = members_on(rows)
        epochs = round(np.median([history.best_epoch for history in histories]))
        network, _ = members.network(epochs, None, "Refitting on all rows")
    used = np.flatnonzero(np.any([blend.weights for blend in blends.values()], axis=0)[1:])
    linear = parallel(lambda i: members.linear(names[i], _C[best[i]]), used)
    blends = {name: b._replace(weights=b.weights[[0, *(used + 1)]]) for name, b in blends.items()}
    needed = {recipe.weighting, *(member.weighting for member in linear)} - {"raw"}
    weightings: dict[str, Weighting] = {name: members.weighting(name) for name in sorted(needed)}
    classifier = Classifier(
        classes,
        Vocabulary(ids),
        weightings,
        recipe.architecture,
        network,
        recipe.weighting,
        linear,
        blends,
    )
    return Fitted(classifier, histories[0], validation)

"""Training the members of a classifier, the network and the linear models, on one set of rows."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rp_jax.classifier import svm
from rp_jax.classifier.architecture import Architecture, Scorer
from rp_jax.classifier.blend import fit_blend
from rp_jax.classifier.model import Linear
from rp_jax.classifier.weighting import Statistics
from rp_jax.data.batching import Batches
from rp_jax.layers import FixedProjection
from rp_jax.models.mlp import Network
from rp_jax.models.rbm import Visible
from rp_jax.sparse import Csr
from rp_jax.training.loop import History, Metrics, fit
from rp_jax.training.objectives import cross_entropy
from rp_jax.training.optimizers import Optimizer
from rp_jax.training.pretraining import pretrain


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Everything that training takes besides the rows. docs/configs.md describes the fields."""

    architecture: Architecture
    kernel_init: Any
    weighting: str
    feature_dropout: float
    linear: str
    optimizer: Optimizer
    sparse_optimizer: Optimizer
    update_share: float
    pretrain_optimizer: Optimizer
    pretrain_epochs: int
    epochs: int
    batch_size: int
    patience: int
    validation_share: float
    refit: bool
    class_weights: str | Mapping[Any, float]
    seed: int
    verbose: bool


def optimize(
    network: Any,
    batches: Batches,
    recipe: Recipe,
    validate: Callable[[Any], Metrics] | None,
    label: str,
    visible: Visible = "gaussian",
) -> History:
    """Pretrains if the recipe says so, then minimises the cross-entropy."""
    if recipe.pretrain_epochs:
        pretrain(
            network,
            batches,
            optimizer=recipe.pretrain_optimizer,
            epochs=recipe.pretrain_epochs,
            visible=visible,
            seed=recipe.seed,
            verbose=recipe.verbose,
        )
    return fit(
        network,
        cross_entropy,
        batches,
        optimizer=recipe.optimizer,
        sparse_optimizer=recipe.sparse_optimizer,
        update_share=recipe.update_share,
        epochs=recipe.epochs,
        validate=validate,
        patience=recipe.patience,
        seed=recipe.seed,
        label=label if recipe.verbose else None,
    )


@dataclasses.dataclass(frozen=True)
class Rows:
    """Training rows.

    Attributes:
        numbered: With ids numbered from zero.
        raw: With ids as written, if the network takes them so.
        y: Class indices.
        weight: Each row's weight in every loss.
        features: How many numbers there are for ids, in these rows or others.
        d: The width of the network's input.
        classes: How many there are, in these rows or others.
    """

    numbered: Csr
    raw: Csr | None
    y: np.ndarray
    weight: np.ndarray
    features: int
    d: int
    classes: int

    def take(self, rows: np.ndarray) -> "Rows":
        numbered, raw = self.numbered.take(rows), self.raw and self.raw.take(rows)
        return dataclasses.replace(
            self, numbered=numbered, raw=raw, y=self.y[rows], weight=self.weight[rows]
        )


class Members:
    """Trains on `rows`, and measures on `held` if any rows are held out."""

    def __init__(self, rows: Rows, held: Rows | None = None) -> None:
        self._rows, self._held = rows, held
        self.weighting = functools.cache(Statistics(rows.numbered, rows.y, rows.features).weighting)

    def _view(self, name: str, rows: Rows | None) -> Csr:
        assert rows is not None
        return rows.raw if name == "raw" and rows.raw else self.weighting(name)(rows.numbered)

    def network(self, recipe: Recipe, label: str) -> tuple[Network, History]:
        rows = self._rows
        network = recipe.architecture.build(
            rows.d, 1 if rows.classes == 2 else rows.classes, recipe.seed, recipe.kernel_init
        )
        X: Any = self._view(recipe.weighting, rows)
        if isinstance(network.projection, FixedProjection):
            X = network.projection.fit(X)
        validate = None
        if self._held:
            prepared = network.prepare(self._view(recipe.weighting, self._held))
            validate = functools.partial(_validation_metrics, prepared, self._held)
        size, dropout = recipe.batch_size, recipe.feature_dropout
        batches = Batches(
            X, rows.y, rows.weight, d=rows.d, size=size, dropout=dropout, seed=recipe.seed
        )
        return network, optimize(network, batches, recipe, validate, label)

    def network_scores(self, network: Network, weighting: str) -> np.ndarray:
        """`[n, columns]` for the held-out rows."""
        return Scorer.of(network)(network.prepare(self._view(weighting, self._held)))

    def linear(self, weighting: str, C: float) -> Linear:
        return Linear(weighting, C, np.hstack(list(self._solve(weighting, [C]))))

    def linear_scores(self, weighting: str, C: Sequence[float]) -> np.ndarray:
        """`[len(C), n, columns]` for the held-out rows."""
        X = self._view(weighting, self._held)
        scores = np.hstack([svm.scores(X, w) for w in self._solve(weighting, C)])
        return scores.reshape(X.n, len(C), -1).swapaxes(0, 1)

    def _solve(self, weighting: str, C: Sequence[float]) -> Iterator[np.ndarray]:
        X, rows = self._view(weighting, self._rows), self._rows
        return svm.solve(X, rows.y, rows.weight, d=rows.features, classes=rows.classes, C=C)


def _validation_metrics(prepared: Any, held: Rows, network: Network) -> Metrics:
    """The loss is taken after calibration, so that growing confidence alone does not stop a run."""
    scores = Scorer.of(network)(prepared)[None]
    if not np.isfinite(scores).all():
        return {"validation_loss": np.nan}
    blend, loss = fit_blend(scores, held.y, held.weight, np.ones(1))
    error = np.mean(blend.log_probabilities(scores).argmax(axis=1) != held.y)
    return {"validation_loss": loss, "validation_error": float(error)}

"""Training the members of a classifier, the network and the linear models, on one set of rows."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from rp_jax.auto import svm
from rp_jax.auto.architecture import Architecture, Scorer
from rp_jax.auto.blend import fit_blend
from rp_jax.auto.projected import Projected
from rp_jax.auto.weighting import Statistics, Weighting
from rp_jax.cpu.moments import Moments
from rp_jax.data.batching import Batches, Source
from rp_jax.data.view import View
from rp_jax.layers import FixedProjection
from rp_jax.models.mlp import Network
from rp_jax.models.rbm import Visible
from rp_jax.system import devices, resources
from rp_jax.training.checkpoints import FOLDER, Stage
from rp_jax.training.loop import History, Metrics, fit, is_finished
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
    stage: Stage = dataclasses.field(default_factory=Stage)

    def within(self, name: str, **changes: Any) -> "Recipe":
        """For a part of the run that has checkpoints of its own."""
        return dataclasses.replace(self, stage=self.stage / name, **changes)


def check_room(build: Callable[[], Any], recipe: Recipe) -> None:
    """Refuses a network that cannot be trained here, or whose checkpoints cannot be kept."""
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(nnx.eval_shape(build)))
    advice = "make the network smaller"
    # The weights, their optimizer's state, and their gradient or best copy.
    resources.check_memory("the network", 3 * size, advice, on_device=True)
    if (workdir := recipe.stage.workdir) and devices.is_leader():
        # Two checkpoints stay while a third is written.
        more = 3 * 2 * size - sum(file.stat().st_size for file in (workdir / FOLDER).rglob("*"))
        resources.check_disk("checkpointing", more, workdir, f"free some space or {advice}")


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
            stage=recipe.stage,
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
        stage=recipe.stage / "network",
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

    numbered: View
    raw: View | None
    y: np.ndarray
    weight: np.ndarray
    features: int
    d: int
    classes: int

    @property
    def columns(self) -> int:
        """Scores for each row."""
        return 1 if self.classes == 2 else self.classes

    def weighted(self, weighting: Weighting) -> View:
        return self.numbered.mapped(weighting.__call__)  # mypy takes no tuple for a callable.

    def take(self, rows: np.ndarray) -> "Rows":
        numbered, raw = self.numbered.subset(rows), self.raw and self.raw.subset(rows)
        return dataclasses.replace(
            self, numbered=numbered, raw=raw, y=self.y[rows], weight=self.weight[rows]
        )


class Trained(NamedTuple):
    """A network, its history, and its `[n, columns]` scores on any held-out rows."""

    network: Network
    history: History
    scores: np.ndarray | None


class MemberTrainer:
    """Trains on `rows`, and measures on `held` if any rows are held out."""

    def __init__(self, rows: Rows, held: Rows | None = None) -> None:
        self._rows, self._held = rows, held
        self.weighting = functools.cache(Statistics(rows.numbered, rows.y, rows.features).weighting)

    def kept_weighting(self, name: str, stage: Stage) -> Weighting:
        return Weighting(*(stage / name).once(lambda: self.weighting(name)))

    def network(self, recipe: Recipe, label: str) -> Trained:
        rows, held, validate = self._rows, self._held, None
        network = recipe.architecture.build(rows.d, rows.columns, recipe.seed, recipe.kernel_init)
        X, *X_held = self._inputs(network, recipe)
        if held:
            validate = functools.partial(_validation_metrics, X_held[0], held)
        size, dropout = recipe.batch_size, recipe.feature_dropout
        batches = Batches(
            X, rows.y, rows.weight, d=rows.d, size=size, dropout=dropout, seed=recipe.seed
        )
        history = optimize(network, batches, recipe, validate, label)
        return Trained(network, history, Scorer.of(network).streaming(X_held[0]) if held else None)

    def _inputs(self, network: Network, recipe: Recipe) -> Sequence[Source]:
        """The training rows, then any held-out ones, as `network` takes them."""
        parts = filter(None, (self._rows, self._held))
        if recipe.weighting == "raw":
            views = [part.raw for part in parts if part.raw]
        else:
            weighting = self.kept_weighting(recipe.weighting, recipe.stage)
            views = [part.weighted(weighting).stored() for part in parts]
        if not isinstance(layer := network.projection, FixedProjection):
            return views
        is_needed = not is_finished(recipe.stage / "network")
        inputs = [
            Projected(layer, views[0], keep=is_needed),
            *(Projected(layer, v) for v in views[1:]),
        ]
        layer.adopt(moments := Moments(*(recipe.stage / "moments").once(inputs[0].measure)))
        for projected in inputs:
            projected.moments = moments
        return inputs

    def linear(self, weighting: str, C: float) -> np.ndarray:
        """`[features + 1, columns]` weights."""
        return np.hstack(list(self._solve(weighting, [C])))

    def linear_path(
        self, weighting: str, C: Sequence[float]
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """`[len(C), n, columns]` held-out scores, and each C's weights if one solve found all."""
        assert self._held is not None
        X, scores = self._held.weighted(self.weighting(weighting)).stored(), []
        for w in self._solve(weighting, C):
            scores.append(np.concatenate([svm.scores(block, w) for _, block in X.blocks()]))
        weights = np.hsplit(w, len(C)) if len(scores) == 1 else []
        return np.hstack(scores).reshape(len(X), len(C), -1).swapaxes(0, 1), weights

    def _solve(self, weighting: str, C: Sequence[float]) -> Iterator[np.ndarray]:
        rows = self._rows
        X = rows.weighted(self.weighting(weighting)).stored(on_disk=True)
        return svm.solve(X, rows.y, rows.weight, d=rows.features, classes=rows.classes, C=C)


def split(rows: Rows, folds: list[np.ndarray]) -> tuple[list[MemberTrainer], Rows]:
    """A trial that holds out each fold, and the rows of all folds."""
    trials = [
        MemberTrainer(rows.take(np.delete(np.arange(len(rows.y)), f)), rows.take(f)) for f in folds
    ]
    return trials, rows.take(np.concatenate(folds))


def _validation_metrics(prepared: Source, held: Rows, network: Network) -> Metrics:
    """The loss is taken after calibration, so that growing confidence alone does not stop a run."""
    scores = Scorer.of(network).streaming(prepared)[None]
    if not np.isfinite(scores).all():
        return {"validation_loss": np.nan}
    blend, loss = fit_blend(scores, held.y, held.weight, np.ones(1))
    error = np.mean(blend.log_probabilities(scores).argmax(axis=1) != held.y)
    return {"validation_loss": loss, "validation_error": float(error)}

"""Training the network and the label counts' network on one split after another."""

import functools
from typing import Any

import numpy as np

from rp_jax.auto import svm
from rp_jax.auto.blend import Blend, fit_blend
from rp_jax.auto.ensemble import CountModel
from rp_jax.auto.label_counts import LabelCounts, input_width
from rp_jax.auto.linear import Linear
from rp_jax.auto.rows import Rows, Split
from rp_jax.auto.sizes import COUNT_NETWORK
from rp_jax.models.architectures import DenseArchitecture
from rp_jax.system import devices
from rp_jax.training.checkpoints import Stage
from rp_jax.training.loop import History, Metrics
from rp_jax.training.metrics import measure
from rp_jax.training.optimizers import Optimizer
from rp_jax.training.scoring import within_width
from rp_jax.training.supervised import NetworkTrainer, Recipe, Side, TrainedNetwork
from rp_jax.training.tasks import Task


class _Member:
    """The first split finds the number of epochs, and later ones train for that many.

    That saves them the validation passes, and their held-out rows play no part in the choice.
    """

    def __init__(self, trainer: NetworkTrainer) -> None:
        self.trainer = trainer
        self.history: History | None = None

    def _train(self, sides: list[Side], stage: Stage, label: str) -> TrainedNetwork:
        training, *held = sides
        if self.history:
            epochs = self.history.best_epoch
            return self.trainer.train(training, held, epochs=epochs, stage=stage, label=label)
        metrics = functools.partial(_calibrated_metrics, self.trainer.task, held[0])
        trained = self.trainer.train(training, held, measure=metrics, stage=stage, label=label)
        self.history = trained.history
        return trained


class MainNetwork(_Member):
    """The projection network.

    Args:
        trainer: For rows of its width.
        weighting: The name of the one that its rows get, or "raw".
        skip: If given, it turns the baseline's scores into what is added to the network's outputs.
    """

    def __init__(self, trainer: NetworkTrainer, weighting: str, skip: Blend | None) -> None:
        super().__init__(trainer)
        self.weighting, self.skip = weighting, skip

    def train(self, split: Split, baseline: Linear | None, label: str) -> TrainedNetwork:
        """`baseline` was trained on the same rows."""
        weigh = None if self.weighting == "raw" else split.checkpointed_weighting(self.weighting)

        def side(rows: Rows) -> Side:
            X = rows.raw if weigh is None else rows.numbered.mapped(weigh)
            X = X.mapped(functools.partial(within_width, self.trainer.shape[0])).stored()
            # Several devices size a batch before they read it, and centring makes rows longer.
            is_centred = weigh is not None and weigh.center.any()
            if is_centred and X.transforms and rows is split.training and devices.are_several():
                X = X.written_to_disk()
            skip = None
            if self.skip and baseline:
                weighted = rows.weighted(split.weighting(baseline.weighting))
                skip = self.skip(svm.streamed_scores(weighted, baseline.w)[None])
            return Side(X, rows.targets, rows.weight, skip)

        return self._train([side(rows) for rows in split.sides], split.stage, label)


class CountNetwork(_Member):
    """The network on label counts, for the `columns` that `choose_columns` gives."""

    def __init__(self, task: Task, columns: np.ndarray, main_recipe: Recipe) -> None:
        self._columns = columns
        self._architecture = DenseArchitecture(**COUNT_NETWORK)
        optimizer = Optimizer("adam", 1e-3, weight_decay=0.1)
        recipe = Recipe(
            self._architecture,
            optimizer,
            optimizer,
            epochs=30,
            batch_size=main_recipe.batch_size,
            patience=2,
            min_progress=main_recipe.min_progress,
            average=0.5,
            seed=main_recipe.seed,
            verbose=main_recipe.verbose,
        )
        width = input_width(int(columns.max()) + 1, task.outputs)
        super().__init__(NetworkTrainer(task, recipe, (width,)))

    def train(self, split: Split, label: str) -> tuple[CountModel, list[np.ndarray]]:
        """The model, and its outputs for any held-out rows."""
        task = self.trainer.task
        counts, out_of_fold = LabelCounts.fit(task, split.training, self._columns)
        inputs = [out_of_fold]
        if split.held:
            blocks = split.held.numbered.blocks()
            inputs.append(np.concatenate([counts.describe(task, X) for _, X in blocks]))
        sides = [Side(X, r.targets, r.weight) for X, r in zip(inputs, split.sides, strict=True)]
        trained = self._train(sides, split.stage / "label-counts", f"{label}, label counts")
        return CountModel(counts, self._architecture, trained.network), trained.held_outputs


def _calibrated_metrics(task: Task, held: Side, outputs: list[np.ndarray]) -> Metrics:
    """The loss is taken after calibration, so that growing confidence alone does not stop a run."""
    scores = outputs[0][None]
    blend, _ = fit_blend(task, scores, held.targets, held.weight, np.ones(1))
    measured = measure(task, blend(scores), held.targets, held.weight)
    metrics: dict[str, Any] = {"loss": measured.loss() or 0.0, "error": measured.error()}
    return {f"validation_{name}": value for name, value in metrics.items() if value is not None}

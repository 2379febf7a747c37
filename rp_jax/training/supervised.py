"""Training one network on one split of the rows. Every kind of run comes through here."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax import Array

from rp_jax.core.errors import InputError
from rp_jax.cpu.moments import Moments
from rp_jax.data.batching import Batches
from rp_jax.layers import FixedProjection
from rp_jax.models.architectures import Architecture
from rp_jax.system import devices, resources
from rp_jax.training.checkpoints import FOLDER, Stage
from rp_jax.training.loop import History, Metrics, fit, is_finished
from rp_jax.training.objectives import MeanLoss
from rp_jax.training.optimizers import Optimizer
from rp_jax.training.pretraining import pretrain
from rp_jax.training.projected import Projected
from rp_jax.training.scoring import Scorer
from rp_jax.training.tasks import Task

MAX_RAW_FEATURES = 2**28


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to build and train a network. docs/configs.md describes the fields."""

    architecture: Architecture
    optimizer: Optimizer
    sparse_optimizer: Optimizer
    epochs: int
    batch_size: int
    patience: int
    seed: int
    verbose: bool
    kernel_init: Any = None
    init_seed: int | None = None
    loss: Callable[[Array, Array], Array] | None = None
    feature_dropout: float = 0.0
    skip: float = 0.0
    update_share: float = 1.0
    average: float = 0.0
    min_progress: float = 0.01
    keeps_small_gains: bool = True
    pretrain_optimizer: Optimizer = dataclasses.field(default_factory=Optimizer)
    pretrain_epochs: int = 0


class Side(NamedTuple):
    """The rows on one side of a split.

    Attributes:
        X: A `View` of sparse rows, or an array.
        targets: As the task encodes them.
        weight: Each row's weight in the loss.
        skip: `[n, outputs]` that are added to the network's own outputs, if any.
    """

    X: Any
    targets: np.ndarray
    weight: np.ndarray
    skip: np.ndarray | None = None


class TrainedNetwork(NamedTuple):
    """A network, its history, and its `[n, outputs]` for each side that it was not trained on."""

    network: Any
    history: History
    held_outputs: list[np.ndarray]


class NetworkTrainer:
    """Trains networks of one kind. Those after the first reuse its compiled step.

    Args:
        task: What they predict.
        recipe: How they are built and trained.
        shape: Of one row: `(d,)`, or an image's.
    """

    is_side_by_side = False

    def __init__(self, task: Task, recipe: Recipe, shape: tuple[int, ...]) -> None:
        self.task, self.recipe, self.shape = task, recipe, shape
        self._first_batches: Batches | None = None

    def check_resources(self, stage: Stage) -> None:
        """Refuses a network that cannot be trained here, or whose checkpoints cannot be kept."""
        leaves = jax.tree.leaves(self.recipe.architecture.outline(self.shape, self.task.outputs))
        size, advice = sum(x.size * x.dtype.itemsize for x in leaves), "make the network smaller"
        # The weights, their optimizer's state, and their gradient or best copy.
        resources.check_memory("the network", 3 * size, advice, on_device=True)
        if (workdir := stage.workdir) and devices.is_leader():
            # Two checkpoints of the weights and that state stay while a third is written.
            written = sum(file.stat().st_size for file in (workdir / FOLDER).rglob("*"))
            advice = f"free some space or {advice}"
            resources.check_disk("checkpointing", 3 * 2 * size - written, workdir, advice)

    def train(
        self,
        training: Side,
        held: Sequence[Side] = (),
        *,
        measure: Callable[[list[np.ndarray]], Metrics] | None = None,
        epochs: int | None = None,
        stage: Stage,
        label: str,
    ) -> TrainedNetwork:
        """Builds a network, pretrains it if the recipe says so, and minimises the loss.

        Args:
            training: The rows to learn from.
            held: Other rows, on which the network is only run.
            measure: From the outputs for those, to an epoch's metrics. Early stopping needs it.
            epochs: In place of the recipe's.
            stage: For checkpoints.
            label: The progress bar's title.
        """
        recipe, task, d = self.recipe, self.task, self.shape[0]
        network = self._fresh_network(recipe, training)
        X, *held_inputs = _inputs(network, [training.X, *(side.X for side in held)], stage)

        def held_outputs(network: nnx.Module) -> list[np.ndarray]:
            scorer = Scorer(network, task.outputs, d)
            pairs = zip(map(scorer.streaming, held_inputs), held, strict=True)
            return [
                outputs if side.skip is None else outputs + side.skip for outputs, side in pairs
            ]

        def validate(network: nnx.Module) -> Metrics:
            assert measure is not None
            outputs = held_outputs(network)
            is_finite = all(np.isfinite(each).all() for each in outputs)
            return measure(outputs) if is_finite else {"validation_loss": np.nan}

        batches = Batches(
            X,
            (training.targets, training.skip),
            training.weight,
            d=d,
            size=recipe.batch_size,
            dropout=recipe.feature_dropout,
            seed=recipe.seed,
            padded_like=self._first_batches,
        )
        self._first_batches = self._first_batches or batches
        if recipe.pretrain_epochs:
            pretrain(
                network,
                batches,
                optimizer=recipe.pretrain_optimizer,
                epochs=recipe.pretrain_epochs,
                visible=getattr(recipe.architecture, "visible", "gaussian"),
                seed=recipe.seed,
                verbose=recipe.verbose,
                stage=stage,
            )
        history = fit(
            network,
            MeanLoss(recipe.loss or task.row_losses),
            batches,
            optimizer=recipe.optimizer,
            sparse_optimizer=recipe.sparse_optimizer,
            update_share=recipe.update_share,
            epochs=epochs or recipe.epochs,
            validate=validate if measure else None,
            patience=recipe.patience,
            min_progress=recipe.min_progress,
            keeps_small_gains=recipe.keeps_small_gains,
            average=recipe.average or None,
            seed=recipe.seed,
            label=label if recipe.verbose else None,
            stage=stage / "network",
            is_side_by_side=self.is_side_by_side,
        )
        return TrainedNetwork(network, history, held_outputs(self._finished(network, history)))

    def _fresh_network(self, recipe: Recipe, training: Side) -> Any:
        seed = recipe.seed if recipe.init_seed is None else recipe.init_seed
        network = recipe.architecture.build(self.shape, self.task.outputs, seed, recipe.kernel_init)
        constant_outputs = self.task.constant_outputs(training.targets, training.weight)
        recipe.architecture.adapt(network, training.X, constant_outputs)
        return network

    def _finished(self, network: Any, history: History) -> Any:
        """The network that gives the held rows' outputs."""
        self.recipe.architecture.finish(network)
        return network


def _inputs(network: Any, sources: list[Any], stage: Stage) -> list[Any]:
    """The rows as the network takes them. A fixed layer is applied ahead of training (§3.1)."""
    if not isinstance(layer := getattr(network, "projection", None), FixedProjection):
        return sources
    training = Projected(layer, sources[0], keep=not is_finished(stage / "network"))
    moments = Moments(*(stage / "moments").once(training.measure))
    layer.adopt(moments)
    training.moments = moments
    return [training, *(Projected(layer, X) for X in sources[1:])]


def check_raw_width(d: int, name: str) -> int:
    """Refuses ids that are too large for a network that takes them as they are written."""
    if d > MAX_RAW_FEATURES:
        raise InputError(
            f"{name}: id {d - 1:,} is too large for features.weighting=raw, whose memory follows "
            "the largest id; use plain"
        )
    return d

"""From a data set to numbered rows and their splits, within the machine's limits."""

import dataclasses
from collections.abc import Callable

import numpy as np

from rp_jax.auto.blend import one_blas_thread
from rp_jax.auto.linear import Candidate, tuned_candidates, weightings_to_try
from rp_jax.auto.rows import Rows, Split, bags_of, merge_copies, split_into, vocabulary_of
from rp_jax.auto.weighting import BY_CLASS, looks_like_counts
from rp_jax.core.errors import InputError
from rp_jax.data.dataset import Dataset, Examples
from rp_jax.data.ids import Vocabulary
from rp_jax.system import devices, resources
from rp_jax.training.checkpoints import Stage
from rp_jax.training.class_weights import ClassWeights, row_weights
from rp_jax.training.splits import check_folds, validation_folds, with_known_classes
from rp_jax.training.tasks import Classes, Task

MAX_LINEAR_WEIGHTS = 2**29

# The least memory that training takes.
_BYTES_A_ROW, _BYTES_AN_ID, _BYTES_AN_ID_IF_LINEAR = 64, 16, 112
_MOST_FOLDS = 5
_ENOUGH_HELD_OUT = 4000  # rows
_ENOUGH_OF_A_CLASS = 20  # held-out rows of the rarer of two classes
_MOST_WORK = 6_000_000  # nonzeros in all folds together, unless a class is rare


@dataclasses.dataclass(frozen=True)
class Settings:
    """All of a config but the network's own settings. docs/configs.md describes the fields.

    Attributes:
        is_share_fixed: Whether the user set `validation_share`, so that small data keeps it too.
        has_embedding: Whether the network is the default one.
        counts: How many rows each training row stands for, if not one.
        folds: From the training targets to the rows to hold out. If it is given, the rows keep
            their order and their copies.
    """

    linear: str
    weighting: str
    validation_share: float
    refit: bool
    class_weights: ClassWeights
    seed: int
    is_share_fixed: bool = False
    has_embedding: bool = False
    label_counts: bool = False
    counts: np.ndarray | None = None
    folds: Callable[[np.ndarray], list[np.ndarray]] | None = None


@dataclasses.dataclass(frozen=True)
class Prepared:
    """The training rows, their splits, and whether they are treated as counts of words."""

    task: Task
    linear: str
    vocabulary: Vocabulary
    rows: Rows
    splits: list[Split]
    is_counts: bool
    stage: Stage

    def tune_linear(self) -> list[Candidate]:
        """The linear models, of which the first is the baseline."""
        if self.linear == "off":
            return []
        names = weightings_to_try(self.task, self.rows, self.is_counts)
        most = 2 if self.linear == "blend" else 1
        with one_blas_thread():
            return tuned_candidates(
                self.task, self.rows, self.splits, names, most=most, stage=self.stage
            )


def prepare(data: Dataset, task: Task, settings: Settings, stage: Stage) -> Prepared:
    examples = data.train
    if settings.weighting in BY_CLASS and not isinstance(task, Classes):
        raise InputError(
            f"{examples.name}: features.weighting={settings.weighting} compares classes, and needs "
            "one class a row; use tf-idf"
        )
    counts = np.ones(len(examples.y), np.float32) if settings.counts is None else settings.counts
    if settings.folds is None:
        examples, counts = merge_copies(examples, task, counts, data.schema)
    vocabulary = vocabulary_of(examples, stage, by_frequency=settings.folds is None)
    _check_limits(examples, task, len(vocabulary), settings.linear)
    bags = bags_of(data.schema, vocabulary)

    def rows_of(examples: Examples, counts: np.ndarray) -> Rows:
        targets = task.encode(examples.y, examples.name)
        weight = row_weights(task, targets, settings.class_weights, counts)
        groups = np.arange(len(targets)) if examples.groups is None else examples.groups
        numbered = examples.X.mapped(vocabulary.encode).stored(on_disk=devices.is_leader())
        return Rows(numbered, examples.X, targets, weight, counts, groups, len(vocabulary), bags)

    rows = rows_of(examples, counts)
    if data.validation:
        held = with_known_classes(data.validation, task)
        splits = [Split(rows, rows_of(held, np.ones(len(held.y))), stage / "fold1")]
    else:
        folds = settings.folds(rows.targets) if settings.folds else _folds(task, rows, settings)
        splits = split_into(rows, check_folds(folds, examples), stage)
    is_counts = (stage / "counts").once(lambda: looks_like_counts(examples.X, rows.features))
    return Prepared(task, settings.linear, vocabulary, rows, splits, is_counts, stage)


def _check_limits(examples: Examples, task: Task, features: int, linear: str) -> None:
    if linear != "off" and features * task.outputs > MAX_LINEAR_WEIGHTS:
        raise InputError(
            f"{examples.name}: {features:,} ids times {task.outputs:,} outputs are more than the "
            f"{MAX_LINEAR_WEIGHTS:,} weights that a linear model may have; set linear=off"
        )
    bytes_an_id = _BYTES_AN_ID if linear == "off" else _BYTES_AN_ID_IF_LINEAR
    size = _BYTES_A_ROW * len(examples.y) + bytes_an_id * features
    advice = "use fewer rows" if linear == "off" else "linear=off needs less"
    resources.check_memory(f"training on {examples.name}", size, advice)


def _folds(task: Task, rows: Rows, settings: Settings) -> list[np.ndarray]:
    """One set of rows to hold out, or where so few would mislead, up to five fifths in turn."""
    share, count = settings.validation_share, 1
    if settings.refit:
        # How many times over all rows would suffice for validation.
        plenty = len(rows) * max(1, task.outputs / 4) / _ENOUGH_HELD_OUT
        most_work = _MOST_WORK
        if isinstance(task, Classes) and task.outputs == 1:
            rarer = np.bincount(rows.targets, minlength=2).min() / _ENOUGH_OF_A_CLASS
            if rarer < plenty:
                plenty, most_work = rarer, 10 * _MOST_WORK
        if plenty * share < 1:
            share = share if settings.is_share_fixed else max(share, 1 / _MOST_FOLDS)
            affordable = max(1, most_work // rows.numbered.nnz)
            count = min(max(1, round(1 / (plenty * share))), affordable, _MOST_FOLDS)
    return validation_folds(task.strata(rows.targets), rows.groups, share, count, settings.seed)

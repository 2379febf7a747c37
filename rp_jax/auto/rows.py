"""Training rows with their ids numbered, their copies merged, and their folds."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from rp_jax.auto.weighting import NO_BAG, Statistics, Weighting, rows_with_each_feature
from rp_jax.core.errors import InputError
from rp_jax.data.copies import content_keys, joint_keys
from rp_jax.data.dataset import Examples
from rp_jax.data.features.schema import PART_SHIFT, Schema
from rp_jax.data.ids import Vocabulary
from rp_jax.data.view import View
from rp_jax.training.checkpoints import Stage
from rp_jax.training.splits import joint_groups
from rp_jax.training.tasks import Task


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """Some of a run's rows.

    Attributes:
        numbered: With ids numbered from zero.
        raw: With ids as written.
        targets: As the task encodes them.
        weight: Each row's weight in every loss.
        counts: How many of the user's rows each stands for.
        groups: Numbers that rows share if no split may part them.
        features: How many numbers there are for ids, in these rows or others.
        bags: For a table, the text that each feature comes from. See `Weighting`.
    """

    numbered: View
    raw: View
    targets: np.ndarray
    weight: np.ndarray
    counts: np.ndarray
    groups: np.ndarray
    features: int
    bags: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, rows: np.ndarray) -> "Rows":
        return dataclasses.replace(
            self,
            numbered=self.numbered.subset(rows),
            raw=self.raw.subset(rows),
            targets=self.targets[rows],
            weight=self.weight[rows],
            counts=self.counts[rows],
            groups=self.groups[rows],
        )

    def weighted(self, weighting: Weighting) -> View:
        return self.numbered.mapped(weighting)


class Split:
    """Rows to train on, any that are held out, and the weightings fitted to the former."""

    def __init__(self, training: Rows, held: Rows | None, stage: Stage) -> None:
        self.training, self.held, self.stage = training, held, stage
        self.sides = [training, held] if held else [training]
        statistics = Statistics(
            training.numbered, training.targets, training.features, training.bags
        )
        self.weighting = functools.cache(statistics.weighting)

    def checkpointed_weighting(self, name: str) -> Weighting:
        """The same on every host, and in every attempt at the run."""
        fields = (self.stage / name).once(lambda: dataclasses.astuple(self.weighting(name)))
        return Weighting(*fields)


def split_into(rows: Rows, folds: Sequence[np.ndarray], stage: Stage) -> list[Split]:
    """A split that holds out each fold."""
    everything = np.arange(len(rows))
    return [
        Split(rows.take(np.delete(everything, fold)), rows.take(fold), stage / f"fold{number}")
        for number, fold in enumerate(folds, 1)
    ]


def held_out(splits: Sequence[Split], field: str) -> np.ndarray:
    """One of the arrays of `Rows`, for the held-out rows of all splits."""
    return np.concatenate([getattr(split.held, field) for split in splits])


def merge_copies(
    examples: Examples, task: Task, counts: np.ndarray, schema: Schema | None
) -> tuple[Examples, np.ndarray]:
    """Keeps one of the rows that agree in features, label and group, and adds up their `counts`.

    Rows that agree only in their features become one group. Rows that fit memory come back in an
    order that depends on their contents alone, so a weight of two and a second copy give one model.
    """
    targets = task.encode(examples.y, examples.name)
    keys = content_keys(examples, schema, len(np.unique(task.strata(targets))))
    if targets.ndim > 1:  # A row's labels are compared as one string of bytes, NaN included.
        targets = np.ascontiguousarray(targets).view(f"V{targets[0].nbytes}").ravel()
    identity = keys  # It becomes a hash of the features, the label and the group.
    for other in (targets, examples.groups):
        if other is not None:
            codes = np.unique(other, return_inverse=True)[1].astype(np.uint64)
            identity = joint_keys(identity, codes)
    _, kept, which = np.unique(identity, return_index=True, return_inverse=True)
    counts = np.bincount(which, counts)
    if examples.X.is_large:  # A file is read fastest from its start to its end.
        order = np.argsort(kept)
        kept, counts = kept[order], counts[order]
    merged = examples.subset(kept)
    return dataclasses.replace(merged, groups=joint_groups(keys[kept], merged.groups)), counts


def vocabulary_of(examples: Examples, stage: Stage, *, by_frequency: bool) -> Vocabulary:
    """The distinct ids: the most frequent first, or else in the order that they appear."""

    def find() -> np.ndarray:
        vocabulary = Vocabulary.of(X for _, X in examples.X.blocks())
        if not by_frequency:
            return vocabulary.ids
        counts = rows_with_each_feature(examples.X.mapped(vocabulary.encode), len(vocabulary))
        return vocabulary.ids[np.argsort(-counts, kind="stable")]

    if not len(ids := (stage / "ids").once(find)):
        raise InputError(f"{examples.name}: no row has a nonzero feature")
    return Vocabulary(ids)


def bags_of(schema: Schema | None, vocabulary: Vocabulary) -> np.ndarray | None:
    """For a table, a number from zero for each part that holds a text's words or characters."""
    if schema is None:
        return None
    is_bag = np.array([part.kind in ("words", "characters") for part in schema.parts])
    bag_of_part = np.where(is_bag, np.cumsum(is_bag) - 1, NO_BAG).astype(np.int32)
    return bag_of_part[vocabulary.ids >> PART_SHIFT]

"""The three kinds of target: classes, a number, and several yes/no labels.

A task turns the user's labels into targets, and owns the number of outputs and the loss. Each loss
works on NumPy and on JAX arrays, so training and evaluation share one definition.
"""

import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
import scipy.special

from rp_jax.core.errors import InputError
from rp_jax.data.blocks import is_text, labels_as_text
from rp_jax.data.dataset import Examples

MAX_CLASSES = 1000

UNSEEN = -1
"""The target of a row whose class training never had."""


def _namespace(outputs: Any) -> Any:
    return np if isinstance(outputs, np.ndarray) else jnp


def _logistic_loss(logits: Any, truth: Any) -> Any:
    return _namespace(logits).logaddexp(0, logits) - logits * truth


class Task:
    """What a model predicts."""

    kind: ClassVar[str]

    @property
    def outputs(self) -> int:
        """How many numbers a model gives for each row."""
        raise NotImplementedError

    def encode(self, y: np.ndarray, name: str) -> np.ndarray:
        """The targets for the labels `y`. `name` says in an error whose labels they are."""
        raise NotImplementedError

    @staticmethod
    def row_losses(outputs: Any, targets: Any) -> Any:
        """`[n]` losses for `[n, outputs]`."""
        raise NotImplementedError

    def expectation(self, outputs: np.ndarray) -> np.ndarray:
        """What `[n, outputs]` say that `as_columns` will be on average."""
        raise NotImplementedError

    def as_columns(self, targets: np.ndarray, columns: Any = slice(None)) -> np.ndarray:
        """What some outputs should predict, as float32 `[n, columns]` with NaN for unknown."""
        return targets.reshape(len(targets), -1)[:, columns]

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """A small whole number for each row. A split gives every side its share of each."""
        return np.zeros(len(targets), np.intp)

    def constant_outputs(self, targets: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """The best `[outputs]` for a model that sees no features."""
        return np.zeros(self.outputs)


@dataclasses.dataclass(frozen=True, eq=False)
class Classes(Task):
    """One class for each row.

    Attributes:
        classes: The labels, sorted. A target is an index into them.
        positive: The index of the class whose detection is measured, when there are two.
        shares_logit: Whether two classes have one logit between them, as in the RP-layer paper.
    """

    kind = "classes"
    classes: np.ndarray
    positive: int = 1
    shares_logit: bool = True

    @property
    def outputs(self) -> int:
        return 1 if len(self.classes) == 2 and self.shares_logit else len(self.classes)

    def encode(self, y: np.ndarray, name: str) -> np.ndarray:
        _check_one_label(y, name)
        known, given = self.classes, y
        if is_text(known) != is_text(y):
            known, given = _spellings(known), _spellings(y)
        order = np.argsort(known)
        indices = order[np.minimum(known.searchsorted(given, sorter=order), len(known) - 1)]
        return np.where(known[indices] == given, indices, UNSEEN).astype(np.int32)

    @staticmethod
    def row_losses(outputs: Any, targets: Any) -> Any:
        if outputs.shape[1] == 1:
            return _logistic_loss(outputs[:, 0], targets.astype(outputs.dtype))
        xp = _namespace(outputs)
        shifted = outputs - outputs.max(axis=1, keepdims=True)
        chosen = xp.take_along_axis(shifted, targets[:, None], axis=1)[:, 0]
        return xp.log(xp.exp(shifted).sum(axis=1)) - chosen

    def log_probabilities(self, outputs: np.ndarray) -> np.ndarray:
        """Float64 `[n, classes]`."""
        logits = np.hstack([0 * outputs, outputs]) if outputs.shape[1] == 1 else outputs
        return scipy.special.log_softmax(logits.astype(float), axis=1)

    def expectation(self, outputs: np.ndarray) -> np.ndarray:
        if outputs.shape[1] == 1:
            return scipy.special.expit(outputs)
        return scipy.special.softmax(outputs, axis=1)

    def as_columns(self, targets: np.ndarray, columns: Any = slice(None)) -> np.ndarray:
        class_of_output = np.arange(len(self.classes))[-self.outputs :]
        return (targets[:, None] == class_of_output[columns]).astype(np.float32)

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def constant_outputs(self, targets: np.ndarray, weight: np.ndarray) -> np.ndarray:
        log_counts = np.log(np.bincount(targets, weight, len(self.classes)) + 0.5)
        return np.diff(log_counts) if self.outputs == 1 else log_counts - log_counts.mean()


@dataclasses.dataclass(frozen=True)
class Number(Task):
    """A number for each row. Its target is (label - `center`) / `scale`."""

    kind = "regression"
    center: float
    scale: float

    @property
    def outputs(self) -> int:
        return 1

    def encode(self, y: np.ndarray, name: str) -> np.ndarray:
        return ((_numbers(y, name) - self.center) / self.scale).astype(np.float32)

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        """`[n]` predictions in the labels' units."""
        return self.center + self.scale * outputs[:, 0].astype(float)

    @staticmethod
    def row_losses(outputs: Any, targets: Any) -> Any:
        return (outputs[:, 0] - targets) ** 2 / 2

    def expectation(self, outputs: np.ndarray) -> np.ndarray:
        return outputs


@dataclasses.dataclass(frozen=True)
class Labels(Task):
    """Several yes/no labels for each row, with one logit each. NaN is unknown, and has no loss."""

    kind = "labels"
    names: tuple[str, ...]

    @property
    def outputs(self) -> int:
        return len(self.names)

    def encode(self, y: np.ndarray, name: str) -> np.ndarray:
        if y.shape[1:] != (self.outputs,) or is_text(y):
            raise InputError(f"{name}: expected {self.outputs:,} yes/no labels in each row")
        if (odd := np.argwhere((y != 0) & (y != 1) & ~np.isnan(y))).size:
            row, column = odd[0]
            raise InputError(
                f"{name}: row {row + 1:,} has {y[row, column]} for label {self.names[column]}; "
                "each of several labels must be 0, 1 or unknown"
            )
        return y.astype(np.float32, copy=False)

    @staticmethod
    def row_losses(outputs: Any, targets: Any) -> Any:
        xp = _namespace(outputs)
        is_known = ~xp.isnan(targets)
        return (is_known * _logistic_loss(outputs, xp.where(is_known, targets, 0))).sum(axis=1)

    def expectation(self, outputs: np.ndarray) -> np.ndarray:
        return scipy.special.expit(outputs)

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """Each row's rarest label that is a yes."""
        is_yes = np.c_[targets == 1, np.ones(len(targets), bool)]
        return is_yes[:, np.argsort(is_yes.sum(axis=0), kind="stable")].argmax(axis=1)

    def constant_outputs(self, targets: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return np.log((weight @ (targets == 1) + 0.5) / (weight @ (targets == 0) + 0.5))


def task_of(
    examples: Examples, kind: str = "auto", positive: str = "", weight: np.ndarray | None = None
) -> Task:
    """The task that these training labels pose.

    Args:
        examples: The training rows.
        kind: "classes", "regression", or "auto" to take numbers that are not all whole as a number.
        positive: Of two classes, the one to detect. By default it is the rarer.
        weight: How much each row counts.
    """
    y, name = examples.y, examples.name
    task: Task
    if y.ndim == 2:
        if kind == "regression":
            raise InputError(
                f"{name}: regression takes one label a row, got {y.shape[1]}; "
                "train one model for each"
            )
        if y.dtype.kind == "f" and np.isnan(y).all():
            raise InputError(f"{name}: every label is unknown")
        task = Labels(examples.label_names or tuple(map(str, range(y.shape[1]))))
    elif kind == "regression" or (kind == "auto" and _has_fractions(y)):
        numbers = _numbers(y, name)
        center = np.average(numbers, weights=weight)
        spread = np.sqrt(np.average((numbers - center) ** 2, weights=weight))
        # Rounded, so that the order in which rows were added up cannot change a model.
        scale = float(np.float32(spread)) or 1.0
        task = Number(float(np.round(center / scale, 3) * scale) if spread else center, scale)
    else:
        task = _classes_of(y, name, positive)
        task = dataclasses.replace(task, shares_logit=not examples.is_images)
    if positive and not (isinstance(task, Classes) and len(task.classes) == 2):
        raise InputError(f"{name}: a positive class can be named only when there are two classes")
    return task


def spelling(label: Any) -> str:
    """The same text for 1, +1 and 1.0, so that users can name a class in any of those ways."""
    return str(label).strip().removeprefix("+").removesuffix(".0")


def _spellings(labels: np.ndarray) -> np.ndarray:
    distinct, places = np.unique(labels_as_text(labels), return_inverse=True)
    return np.array([spelling(label) for label in distinct], str)[places]


def _has_fractions(y: np.ndarray) -> bool:
    return y.dtype.kind == "f" and bool((y != np.round(y)).any())


def _check_one_label(y: np.ndarray, name: str) -> None:
    if y.ndim != 1:
        raise InputError(f"{name}: the rows have several labels, and training's had one")


def _numbers(y: np.ndarray, name: str) -> np.ndarray:
    _check_one_label(y, name)
    try:
        numbers = y.astype(float)
    except ValueError as error:
        raise InputError(f"{name}: regression needs numbers as labels ({error})") from None
    if not (is_usable := np.abs(numbers) < 1e38).all():
        row = int(np.argmin(is_usable))
        raise InputError(f"{name}: row {row + 1:,} has label {y[row]}")
    return numbers


def _classes_of(y: np.ndarray, name: str, positive: str) -> Classes:
    if y.dtype.kind == "f":
        if _has_fractions(_numbers(y, name)):
            example = y[y != np.round(y)][0]
            raise InputError(f"{name}: labels such as {example:g} are continuous, not classes")
        if np.abs(y).max() >= 2**53:
            raise InputError(f"{name}: labels of 2^53 and more cannot be told apart; renumber them")
        y = y.astype(np.int64)
    classes, counts = np.unique(y, return_counts=True)
    if len(classes) < 2:
        raise InputError(f"{name}: only one class, {classes[0]}; training needs at least two")
    if len(classes) > min(MAX_CLASSES, max(50, len(y) // 2)):
        advice = "" if is_text(y) else "; to predict a number, add --task regression"
        raise InputError(
            f"{name}: {len(classes):,} labels in {len(y):,} rows look continuous; the limit is "
            f"{MAX_CLASSES:,} classes, with two rows each on average{advice}"
        )
    if not positive:
        return Classes(classes, 0 if counts[0] < counts[1] else 1)
    spellings = [spelling(label) for label in classes]
    if spelling(positive) not in spellings:
        raise InputError(f"{name}: {positive} is not among the classes {', '.join(spellings[:10])}")
    return Classes(classes, spellings.index(spelling(positive)))

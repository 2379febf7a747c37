"""The user's labels to class indices, class weights, and validation rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rp_jax.core.errors import InputError
from rp_jax.data.dataset import Examples

MAX_CLASSES = 1000


def classes_of(examples: Examples) -> np.ndarray:
    """The sorted distinct labels, if they can be classes. Whole floats become ints."""
    classes, name = np.unique(examples.y), examples.name
    if classes.dtype.kind == "f":
        if not np.isfinite(classes).all():
            row = np.argmin(np.isfinite(examples.y))
            raise InputError(f"{name}: row {row}: the label is {examples.y[row]}")
        if (fractions := classes[classes != np.round(classes)]).size:
            raise InputError(
                f"{name}: labels such as {fractions[0]:g} are continuous; "
                "this is a classifier and needs whole-number classes"
            )
        if np.abs(classes).max() >= 2**53:
            raise InputError(f"{name}: labels of 2^53 and more cannot be told apart; renumber them")
        classes = classes.astype(np.int64)
    if len(classes) < 2:
        raise InputError(f"{name}: only one class, {classes[0]}; training needs at least two")
    if len(classes) > MAX_CLASSES or len(classes) > max(50, len(examples.y) // 2):
        raise InputError(
            f"{name}: {len(classes):,} labels in {len(examples.y):,} rows look continuous; "
            f"the limit is {MAX_CLASSES:,} classes, with two rows each on average"
        )
    return classes


def class_indices(classes: np.ndarray, y: np.ndarray, name: str, first_row: int = 0) -> np.ndarray:
    """Each label's place in `classes`."""
    if (classes.dtype.kind == "U") != (y.dtype.kind == "U") and "O" not in (
        classes.dtype.kind,
        y.dtype.kind,
    ):
        kinds = ("text", "numbers") if y.dtype.kind == "U" else ("numbers", "text")
        raise InputError("{}: the labels are {}, but training's were {}".format(name, *kinds))
    indices = np.minimum(classes.searchsorted(y), len(classes) - 1)
    if (unknown := np.flatnonzero(classes[indices] != y)).size:
        label = str(y[unknown[0]]).removesuffix(".0")
        known = ", ".join(map(str, classes[:10])) + (", ..." if len(classes) > 10 else "")
        raise InputError(
            f"{name}: row {first_row + unknown[0] + 1:,} has label {label}, "
            f"which training never had (it had {known})"
        )
    return indices


def row_weights(classes: np.ndarray, y: np.ndarray, spec: str | Mapping[Any, float]) -> np.ndarray:
    """Weights with mean 1 for class indices `y`, from "", "balanced" or "LABEL:WEIGHT,..."."""
    weights = np.ones(len(classes))
    if spec == "balanced":
        weights /= np.bincount(y)
    elif spec:
        places = {_spelling(label): i for i, label in enumerate(classes)}
        pairs: Any
        if isinstance(spec, str):
            pairs = (pair.rpartition(":")[::2] for pair in spec.split(","))
        else:  # As in scikit-learn, a mapping that has every class may have others too.
            is_whole = set(places) <= set(map(_spelling, spec))
            pairs = (p for p in spec.items() if _spelling(p[0]) in places or not is_whole)
        for label, weight in pairs:
            try:
                weights[places[_spelling(label)]] = float(weight)
            except (KeyError, ValueError):
                raise InputError(
                    f'class weights must be "balanced" or LABEL:WEIGHT,... with labels among '
                    f"{', '.join(places)}; got {spec!r}"
                ) from None
        if not (np.isfinite(weights) & (weights > 0)).all():
            raise InputError(f"class weights must be positive, got {spec!r}")
    return weights[y] / weights[y].mean()


def _spelling(label: Any) -> str:
    return str(label).strip().removeprefix("+").removesuffix(".0")


def validation_folds(y: np.ndarray, share: float, most: int, seed: int) -> list[np.ndarray]:
    """At most `most` disjoint sets of rows to hold out in turn, each about `share` of every class.

    A class's only row is never held out.
    """
    shuffled = np.random.default_rng([seed, 0]).permutation(len(y))
    by_class = shuffled[np.argsort(y[shuffled], kind="stable")]
    by_class = by_class[np.bincount(y)[y[by_class]] > 1]
    count = round(1 / share)
    return [np.sort(by_class[i::count]) for i in range(min(count, most, len(by_class)))]

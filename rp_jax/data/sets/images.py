"""Labelled images from local .npz files, and the ways in which image sets are cut and reshaped."""

import numpy as np

from rp_jax.core.errors import InputError
from rp_jax.data.dataset import Dataset, Examples
from rp_jax.data.files import as_labels, as_rows
from rp_jax.data.readers.arrays import array_names
from rp_jax.data.readers.opening import reading
from rp_jax.data.view import View

# The names that images and their labels may have in a file, in order of preference.
_PLAIN = ("X", "y"), ("x", "y")
_TRAIN, _TEST = ("x_train", "y_train"), ("x_test", "y_test")


def from_npz(*, path: str, test_path: str = "", validation_path: str = "") -> Dataset:
    """Images from one to three .npz files.

    Args:
        path: Holds `x_train` and `y_train`, or `X` and `y`. It may hold `x_test` and `y_test` too.
        test_path: Holds `x_test` and `y_test`, or `X` and `y`, which replace any in `path`.
        validation_path: The same, for the images that are held out to choose a model.
    """
    if not path:
        raise InputError("data.path must name an .npz file of training images")
    train = _read(path, (_TRAIN, *_PLAIN))
    test = validation = None
    if test_path:
        test = _read(test_path, (_TEST, *_PLAIN))
    elif "x_test" in array_names(path):
        test = _read(path, (_TEST,))
    if validation_path:
        validation = _read(validation_path, (*_PLAIN, _TEST))
        validation = validation.renamed(f"{validation_path} (validation)")
    for part in (test, validation):
        if part and part.X.shape[1:] != train.X.shape[1:]:
            raise InputError(
                f"{part.name}: these images have shape {list(part.X.shape[1:])}, but the training "
                f"images have {list(train.X.shape[1:])}"
            )
    return Dataset(train, test, validation=validation)


def flattened(data: Dataset, *, keep_validation: bool) -> Dataset:
    """Each image as one row of its pixels."""

    def rows(part: Examples) -> Examples:
        return Examples(View(as_rows(part.X.reshape(len(part.X), -1))), part.y, part.name)

    test = rows(data.test) if data.test else None
    validation = rows(data.validation) if data.validation and keep_validation else None
    return Dataset(rows(data.train), test, data.train.X[0].size, validation)


def with_extra(data: Dataset, extra: Examples) -> Dataset:
    """SVHN's custom: validate on 400 of each class from `train` and 200 from `extra`."""
    is_held = np.r_[first_of_each_class(data.train.y, 400), first_of_each_class(extra.y, 200)]
    x, y = np.concatenate([data.train.X, extra.X]), np.concatenate([data.train.y, extra.y])
    both = Examples(x, y, data.train.name)
    return Dataset(both.subset(~is_held), data.test, validation=both.subset(is_held))


def first_of_each_class(y: np.ndarray, count: int) -> np.ndarray:
    """An `[n]` mask of the first `count` rows with each label."""
    is_chosen = np.zeros(len(y), bool)
    for label in np.unique(y):
        is_chosen[np.flatnonzero(y == label)[:count]] = True
    return is_chosen


def _read(path: str, choices: tuple[tuple[str, str], ...]) -> Examples:
    """The images and labels under the first pair of names that the file has."""
    found = array_names(path)
    names = next((pair for pair in choices if set(pair) <= set(found)), None)
    if names is None:
        expected = ", or ".join(" and ".join(pair) for pair in choices)
        raise InputError(f"{path}: expected {expected}; found {', '.join(found)}")
    with reading(path), np.load(path) as stored:
        images, labels = (stored[name] for name in names)
    return Examples.of_images(images, as_labels(labels), path)

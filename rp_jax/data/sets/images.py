"""Image classification sets, by their names in TensorFlow Datasets or from a local .npz."""

import difflib
import importlib.util
import re
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from rp_jax.core.errors import InputError
from rp_jax.data.dataset import Dataset, Examples
from rp_jax.data.files import as_labels, as_rows
from rp_jax.data.readers.libsvm import reading
from rp_jax.data.sets.collection import SPARSE_SETS
from rp_jax.data.sets.download import cache_folder
from rp_jax.data.sets.norb import norb
from rp_jax.data.view import View

_INSTEAD = "or set data.path to an .npz with x_train, y_train, x_test and y_test"


def images(name: str, *, path: str, mirror: str = "") -> Dataset:
    """The set called `name`, or if `path` is not empty, a local copy."""
    if name == "norb":
        return norb(path=path, mirror=mirror)
    if path:
        return _local(path)
    builder = _prepared(name)
    test = next((split for split in ("test", "validation") if split in builder.info.splits), None)
    data = Dataset(_split(builder, "train"), _split(builder, test) if test else None)
    return with_extra(data, _split(builder, "extra")) if builder.name == "svhn_cropped" else data


def flattened(data: Dataset) -> Dataset:
    """Each image as one row of its pixels."""

    def rows(part: Examples) -> Examples:
        return Examples(View(as_rows(part.X.reshape(len(part.X), -1))), part.y, part.name)

    return Dataset(rows(data.train), rows(data.test) if data.test else None, data.train.X[0].size)


def with_extra(data: Dataset, extra: Examples) -> Dataset:
    """SVHN's custom: validate on 400 of each class from `train` and 200 from `extra`."""
    sources = (data.train, 400), (extra, 200)
    is_held = np.concatenate([_place_in_class(images.y) < count for images, count in sources])
    x, y = np.concatenate([data.train.X, extra.X]), np.concatenate([data.train.y, extra.y])
    train, held = (Examples(x[rows], y[rows], data.train.name) for rows in (~is_held, is_held))
    return Dataset(train, data.test, validation=held)


def _place_in_class(y: np.ndarray) -> np.ndarray:
    order = np.argsort(y, kind="stable")
    return (np.arange(len(y)) - y[order].searchsorted(y[order]))[np.argsort(order)]


def _local(path: str) -> Dataset:
    with reading(path), Path(path).open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
        if not {"x_train", "y_train"} <= set(stored):
            raise InputError(f"{path}: expected x_train and y_train, found {', '.join(stored)}")
        parts = ("train", "test") if "x_test" in stored else ("train",)
        train, *test = (
            Examples.of_images(stored[f"x_{p}"], as_labels(stored[f"y_{p}"]), path) for p in parts
        )
    if test and test[0].X.shape[1:] != train.X.shape[1:]:
        raise InputError(f"{path}: the training and test images differ in shape")
    return Dataset(train, *test)


def _prepared(name: str) -> Any:
    import tensorflow_datasets as tfds  # Here, as it takes a second and few runs need it.

    names = tfds.list_builders(with_community_datasets=False)
    if re.split("[/:]", name)[0] not in names:  # as in "emnist/letters" or "mnist:3.0.1"
        close = difflib.get_close_matches(name, [*SPARSE_SETS, "norb", *names], 1)
        hint = f"did you mean {close[0]}?" if close else "docs/configs.md lists them"
        raise InputError(f"data.name={name} is no data set; {hint}")
    try:
        builder = tfds.builder(name, data_dir=cache_folder() / "tfds", file_format="array_record")
    except (AssertionError, ImportError, ValueError) as error:
        raise InputError(f"data.name={name}: {' '.join(str(error).split())[:200]}") from None
    features = builder.info.features
    is_labelled = isinstance(features, tfds.features.FeaturesDict) and "label" in features
    if not is_labelled or "image" not in features or None in features["image"].shape:
        raise InputError(f"data.name={name} is not a set of labelled images of one size")
    if builder.is_prepared():
        return builder
    if not importlib.util.find_spec("tensorflow"):
        raise InputError(
            f"preparing {name} needs TensorFlow: run pip install tensorflow-cpu, which is "
            f"rp_jax's `images` extra, {_INSTEAD}"
        )
    try:
        builder.download_and_prepare()
    except (OSError, tfds.download.DownloadError) as error:
        raise InputError(
            f"could not download {name} ({type(error).__name__}); retry, {_INSTEAD}"
        ) from None
    return builder


def _split(builder: Any, split: str) -> Examples:
    source = builder.as_data_source(split)
    records = [source[i] for i in tqdm(range(len(source)), "Reading", leave=False, disable=None)]
    x, y = (np.stack([record[field] for record in records]) for field in ("image", "label"))
    return Examples.of_images(x, y, f"{builder.name} ({split})")

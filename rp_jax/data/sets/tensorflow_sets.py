"""Image classification sets by their names in TensorFlow Datasets (TFDS)."""

import importlib.util
import re
from typing import Any

import filelock
import numpy as np
from tqdm import tqdm

from rp_jax.core.errors import InputError
from rp_jax.data.dataset import Dataset, Examples
from rp_jax.data.sets.download import cache_folder
from rp_jax.data.sets.images import with_extra

_LOCAL_COPY = "set data.path to an .npz with x_train, y_train, x_test and y_test"


class UnknownSetError(InputError):
    """TFDS has no set of this name. `known` lists those that it has."""

    def __init__(self, name: str, known: list[str]) -> None:
        super().__init__(f"data.name={name} is no data set")
        self.known = known


def images(name: str) -> Dataset:
    """The set called `name`, which is downloaded and prepared on first use."""
    builder = _prepared(name)
    test = next((split for split in ("test", "validation") if split in builder.info.splits), None)
    data = Dataset(_split(builder, "train"), _split(builder, test) if test else None)
    return with_extra(data, _split(builder, "extra")) if builder.name == "svhn_cropped" else data


def _prepared(name: str) -> Any:
    if (builder := _builder(name)).is_prepared():
        return builder
    if not all(map(importlib.util.find_spec, ("tensorflow", "array_record"))):
        raise InputError(
            f"preparing {name} needs TensorFlow and ArrayRecord: run pip install '.[images]' in "
            f"rp_jax's folder, or {_LOCAL_COPY}"
        )
    # One lock for all sets, since they share a folder of downloads.
    with filelock.FileLock(cache_folder() / "tfds.lock"):
        builder = _builder(name)  # Another process may have prepared it while this one waited.
        if builder.is_prepared():
            return builder
        try:
            builder.download_and_prepare()
        except MemoryError:
            raise
        except Exception as error:  # Its download, checksum and archive errors share no base class.
            raise InputError(
                f"could not prepare {name} ({type(error).__name__}: {_shortened(error)}). "
                f"Try again, or {_LOCAL_COPY}"
            ) from None
    return builder


def _builder(name: str) -> Any:
    import tensorflow_datasets as tfds  # Here, as it takes a second and few runs need it.

    known = tfds.list_builders(with_community_datasets=False)
    if re.split("[/:]", name)[0] not in known:  # as in "emnist/letters" or "mnist:3.0.1"
        raise UnknownSetError(name, known)
    try:
        # Reading this format needs no TensorFlow. Nor does Parquet, but TFDS 4.9.10 silently drops
        # most of a set when it writes that.
        builder = tfds.builder(name, data_dir=cache_folder() / "tfds", file_format="array_record")
    except (AssertionError, ImportError, ValueError) as error:
        raise InputError(f"data.name={name}: {_shortened(error)}") from None
    features = builder.info.features
    is_labelled = isinstance(features, tfds.features.FeaturesDict) and "label" in features
    if not is_labelled or "image" not in features or None in features["image"].shape:
        raise InputError(f"data.name={name} is not a set of labelled images of one size")
    return builder


def _shortened(error: Exception) -> str:
    return " ".join(str(error).split())[:240]


def _split(builder: Any, split: str) -> Examples:
    source = builder.as_data_source(split)
    records = [source[i] for i in tqdm(range(len(source)), "Reading", leave=False, disable=None)]
    x, y = (np.stack([record[field] for record in records]) for field in ("image", "label"))
    return Examples.of_images(x, y, f"{builder.name} ({split})")

"""Image classification sets, by their names in TensorFlow Datasets or from a local .npz."""

import difflib
import importlib.util
import re
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from rp_jax.data.collection import RELEASES
from rp_jax.data.dataset import Dataset, Examples
from rp_jax.data.download import cache_folder
from rp_jax.data.files import as_rows, own_files
from rp_jax.errors import InputError

_INSTEAD = "or set data.path to an .npz with x_train, y_train, x_test and y_test"


def images(name: str, *, path: str) -> Dataset:
    """Each image as one row of its pixels, as stored. From `path` if it is not empty."""
    if path:
        return own_files(path, "")
    builder = _prepared(name)
    test = next((split for split in ("test", "validation") if split in builder.info.splits), None)
    return Dataset(_examples(builder, "train"), _examples(builder, test) if test else None)


def _prepared(name: str) -> Any:
    import tensorflow_datasets as tfds  # Here, as it takes a second and few runs need it.

    names = tfds.list_builders(with_community_datasets=False)
    if re.split("[/:]", name)[0] not in names:  # as in "emnist/letters" or "mnist:3.0.1"
        close = difflib.get_close_matches(name, ["file", "synthetic", "url", *RELEASES, *names], 1)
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


def _examples(builder: Any, split: str) -> Examples:
    source = builder.as_data_source(split)
    records = [source[i] for i in tqdm(range(len(source)), "Reading", leave=False, disable=None)]
    pixels = np.stack([record["image"].ravel() for record in records])
    labels = np.array([record["label"] for record in records])
    return Examples(as_rows(pixels), labels, f"{builder.name} ({split})")

"""Every value of `data.name`, with its loader. To add a set, add a line to `SETS`."""

import difflib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rp_jax.core.errors import InputError
from rp_jax.data.dataset import Dataset
from rp_jax.data.sets import images, tensorflow_sets
from rp_jax.data.sets.collection import RELEASES, benchmark
from rp_jax.data.sets.norb import norb
from rp_jax.data.sets.synthetic import synthetic
from rp_jax.data.sets.url import url


class NamedSet(NamedTuple):
    """How to load a set.

    Attributes:
        loader: Its keyword arguments are the fields that it reads from the config's `section`.
        is_images: Whether the loader gives images, and not sparse rows.
        section: "data" or "synthetic".
    """

    loader: Callable[..., Dataset]
    is_images: bool = False
    section: str = "data"

    def arguments(self) -> list[str]:
        return list(inspect.signature(self.loader).parameters)


SETS = {
    "synthetic": NamedSet(synthetic, section="synthetic"),
    "url": NamedSet(url),
    **{name: NamedSet(functools.partial(benchmark, name)) for name in RELEASES},
    "norb": NamedSet(norb, is_images=True),
    "file": NamedSet(images.from_npz, is_images=True),
}
"""Any other name is an image set in TensorFlow Datasets, or with a `path`, a local copy of one."""


def load(
    name: str,
    *,
    path: str = "",
    mirror: str = "",
    train_days: int = 100,
    synthetic: Mapping[str, Any] | None = None,
    as_images: bool = False,
    test_path: str = "",
    validation_path: str = "",
) -> Dataset:
    """Loads the set called `name`. It uses only the arguments that `fields_read` lists.

    Args:
        name: A key of `SETS`, or an image set in TensorFlow Datasets. "file" is an .npz of images;
            a user's rows are read by `rp_jax.data.files.own_files`.
        path: A local copy. If empty, the set is downloaded.
        mirror: An address to download from in place of the release's.
        train_days: How many of url's days are for training.
        synthetic: The config's section of that name.
        as_images: Whether the model takes whole images. If not, each becomes a row of its pixels.
        test_path: An .npz of test images, beside a local .npz of training images.
        validation_path: The same for validation images.
    """
    entry = _entry(name, path)
    if as_images and not entry.is_images:
        raise InputError(f"a resnet or dbn needs images, and data.name={name} has sparse rows")
    values = {
        "path": path,
        "mirror": mirror,
        "train_days": train_days,
        "test_path": test_path,
        "validation_path": validation_path,
        **(synthetic or {}),
    }
    try:
        data = entry.loader(**{argument: values[argument] for argument in entry.arguments()})
    except tensorflow_sets.UnknownSetError as error:
        close = difflib.get_close_matches(name, [*SETS, *error.known], 1)
        hint = f"did you mean {close[0]}?" if close else "docs/configs.md lists them"
        raise InputError(f"data.name={name} is no data set; {hint}") from None
    if as_images or not entry.is_images:
        return data
    return images.flattened(data, keep_validation=bool(validation_path))


def fields_read(name: str, *, path: str = "") -> frozenset[str]:
    """The dotted config fields, such as "data.train_days", that `load` uses for this set.

    "data.name" is always among them. With a local `path` nothing is downloaded, so "data.mirror"
    is not.
    """
    entry = _entry(name, path)
    fields = {"data.name", *(f"{entry.section}.{argument}" for argument in entry.arguments())}
    return frozenset(fields - {"data.mirror"} if path else fields)


def _entry(name: str, path: str) -> NamedSet:
    if name in SETS:
        return SETS[name]
    if path:
        return SETS["file"]
    return NamedSet(functools.partial(tensorflow_sets.images, name), is_images=True)

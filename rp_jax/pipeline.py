"""From a config to results: load the data, train, evaluate, and write the workdir."""

import os
import time
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from rp_jax import report
from rp_jax import workdir as folders
from rp_jax.atomic import replacing
from rp_jax.classifier import labels, vision
from rp_jax.classifier.evaluation import Evaluation, evaluate
from rp_jax.classifier.fitting import train
from rp_jax.classifier.influence import influential
from rp_jax.config import flattened, validated
from rp_jax.data import images
from rp_jax.data.collection import RELEASES, benchmark
from rp_jax.data.dataset import Dataset, ImageSet
from rp_jax.data.files import own_files
from rp_jax.data.synthetic import synthetic
from rp_jax.data.url import url
from rp_jax.errors import InputError
from rp_jax.recipes import image_architecture_of, recipe_of
from rp_jax.terminal import aligned
from rp_jax.training.loop import History


def load_data(config: ConfigDict) -> Dataset | ImageSet:
    """The data set that `config` names."""
    data = config.data
    is_sparse = data.name in ("file", "synthetic", "url", *RELEASES)
    if config.model.kind != "projection":
        if is_sparse and not (data.name == "file" and data.path):
            raise InputError(
                f"model.kind={config.model.kind} needs images, not data.name={data.name}"
            )
        return images.images(data.name, path=data.path, mirror=data.mirror)
    if not is_sparse:
        return images.flattened(images.images(data.name, path=data.path, mirror=data.mirror))
    if data.name == "synthetic":
        return synthetic(**config.synthetic)
    if data.name == "url":
        return url(path=data.path, mirror=data.mirror, train_days=data.train_days)
    if data.name in RELEASES:
        return benchmark(data.name, path=data.path, mirror=data.mirror)
    if not data.path:
        raise InputError("data.path must name a training file")
    return own_files(data.path, data.test_path)


def _trained(config: ConfigDict, data: Dataset | ImageSet) -> tuple[Any, History, Evaluation]:
    recipe = recipe_of(config, len(data.train.y))
    if isinstance(data, Dataset):
        return train(data.train, recipe, d=data.d)
    model, history, held = vision.train(data, image_architecture_of(config), recipe)
    return model, history, evaluate(model, [held[:2]], held.name)


def run(config: ConfigDict, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Trains and evaluates as `config` says, and returns the contents of results.json.

    `workdir` gets the model, results.json, the resolved config, the learning curve and, for a
    projection network, a report.

    Raises:
        InputError: If the config or the data is wrong, or `workdir` holds a different run.
    """
    config, folder = validated(config), Path(workdir)
    fields = flattened(config)
    folders.check_same_run(folder, fields)
    data = load_data(config)
    if data.test:  # A label that training lacks should stop the run now, not after it.
        labels.class_indices(labels.classes_of(data.train), data.test.y, data.test.name)
    fields["data.fingerprint"] = data.fingerprint()
    with folders.claimed(folder):
        folders.check_same_run(folder, fields)
        started = time.perf_counter()
        model, history, shown = _trained(config, data)
        results = {
            "test_error": None,
            "test_loss": None,
            "train_seconds": time.perf_counter() - started,
            "train_rows": len(data.train.y),
            "best_epoch": history.best_epoch,
        } | shown.summary("validation")
        folders.write_json(folder / folders.CONFIG, fields)
        folders.save(model, folder / folders.MODEL)
        folders.write_curve(folder / folders.CURVE, history.curve)
        if data.test:
            shown = evaluate(model, [data.test[:2]], data.test.name)
            results |= shown.summary("test") | {"unseen_id_share": shown.unseen_share}
        part = "test" if data.test else "validation"
        if isinstance(data, Dataset):
            features = influential(model, data.train)
            with replacing(folder / folders.REPORT) as file:
                file.write(report.page(model, data.train, history, shown, part, features))
        folders.write_json(folder / folders.RESULTS, results)
    if config.verbose:
        print(f"On {len(shown.y):,} {part} rows:\n{aligned(shown.table())}")
        print(f"Trained in {results['train_seconds']:.0f} s. See {folder}")
    return results

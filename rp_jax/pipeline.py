"""From a config to results: load the data, train, evaluate, and write the workdir."""

import os
import time
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from rp_jax import report
from rp_jax import workdir as folders
from rp_jax.atomic import replacing
from rp_jax.classifier import labels
from rp_jax.classifier.evaluation import evaluate
from rp_jax.classifier.fitting import train
from rp_jax.classifier.influence import influential
from rp_jax.config import flattened, recipe_of, validated
from rp_jax.data.collection import RELEASES, benchmark
from rp_jax.data.dataset import Dataset
from rp_jax.data.files import own_files
from rp_jax.data.images import images
from rp_jax.data.synthetic import synthetic
from rp_jax.data.url import url
from rp_jax.errors import InputError
from rp_jax.terminal import aligned


def load_data(config: ConfigDict) -> Dataset:
    """The data set that `config` names."""
    data = config.data
    if data.name == "synthetic":
        return synthetic(**config.synthetic)
    if data.name == "url":
        return url(path=data.path, mirror=data.mirror, train_days=data.train_days)
    if data.name in RELEASES:
        return benchmark(data.name, path=data.path, mirror=data.mirror)
    if data.name != "file":
        return images(data.name, path=data.path)
    if not data.path:
        raise InputError("data.path must name a training file")
    return own_files(data.path, data.test_path)


def run(config: ConfigDict, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Trains and evaluates as `config` says, and returns the contents of results.json.

    `workdir` gets the model, results.json, the resolved config, the learning curve and a report.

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
        model, history, shown = train(data.train, recipe_of(config), d=data.d)
        results = {
            "test_error": None,
            "test_loss": None,
            "train_seconds": time.perf_counter() - started,
            "train_rows": data.train.X.n,
            "best_epoch": history.best_epoch,
        } | shown.summary("validation")
        folders.write_json(folder / folders.CONFIG, fields)
        folders.save(model, folder / folders.MODEL)
        folders.write_curve(folder / folders.CURVE, history.curve)
        if data.test:
            shown = evaluate(model, [data.test[:2]], data.test.name)
            results |= shown.summary("test") | {"unseen_id_share": shown.unseen_share}
        part = "test" if data.test else "validation"
        with replacing(folder / folders.REPORT) as file:
            file.write(
                report.page(model, data.train, history, shown, part, influential(model, data.train))
            )
        folders.write_json(folder / folders.RESULTS, results)
    if config.verbose:
        print(f"On {len(shown.y):,} {part} rows:\n{aligned(shown.table())}")
        print(f"Trained in {results['train_seconds']:.0f} s. See {folder / folders.REPORT}")
    return results

"""From a config and its data to a trained model."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from rp_jax.auto import fitting
from rp_jax.core.forks import check_not_forked
from rp_jax.data.dataset import Dataset
from rp_jax.pipeline import migrations, papers
from rp_jax.pipeline.effects import is_paper_run
from rp_jax.pipeline.model import Model, make_model
from rp_jax.pipeline.recipes import recipe_of, settings_of
from rp_jax.training.checkpoints import Stage
from rp_jax.training.loop import History
from rp_jax.training.metrics import Measured
from rp_jax.training.supervised import NetworkTrainer
from rp_jax.training.tasks import Task


class Outcome(NamedTuple):
    """What training gives.

    Attributes:
        model: The trained model.
        history: Of its network, on the first split.
        validation: For the model and its parts, the results on held-out rows.
        is_refitted: Whether the model was trained on those rows too, afterwards.
    """

    model: Model
    history: History
    validation: dict[str, Measured]
    is_refitted: bool = False


def train_model(
    config: ConfigDict,
    data: Dataset,
    task: Task,
    stage: Stage,
    *,
    is_first_format: bool = False,
    **changes: Any,
) -> Outcome:
    """Trains as a valid `config` says. Its test rows play no part.

    Args:
        config: The run's.
        data: The rows that the config names.
        task: What they are labelled with.
        stage: For checkpoints.
        is_first_format: Whether to go on with a run that an earlier release began.
        **changes: To the `Settings` that the config gives.
    """
    check_not_forked()
    settings = settings_of(config, **changes)
    if is_first_format:
        is_images = data.train.is_images
        folds = functools.partial(
            migrations.first_format_folds,
            nonzeros=0 if is_images else data.train.X.nnz,
            share=settings.validation_share,
            refit=settings.refit and not is_images,
            seed=0 if is_images else settings.seed,
        )
        settings = dataclasses.replace(settings, folds=folds, has_embedding=False)
    train = _paper_run if is_paper_run(config) else _automatic_run
    outcome = train(config, data, task, settings, stage)
    model = dataclasses.replace(
        outcome.model,
        schema=data.schema,
        width=data.train.width or data.d,
        is_dense=data.train.width is not None,
    )
    return outcome._replace(model=model)


def _automatic_run(
    config: ConfigDict, data: Dataset, task: Task, settings: fitting.Settings, stage: Stage
) -> Outcome:
    found = fitting.train(data, task, settings, functools.partial(recipe_of, config), stage)
    model = make_model(task, found.architecture, found.network, (found.d,), found.ensemble)
    return Outcome(model, found.history, found.validation, found.is_refitted)


def _paper_run(
    config: ConfigDict, data: Dataset, task: Task, settings: fitting.Settings, stage: Stage
) -> Outcome:
    examples, shape = data.train, papers.input_shape(data, config.model.kind)
    held = np.zeros(0, int)
    if settings.folds and not data.validation:
        held = settings.folds(task.encode(examples.y, examples.name))[0]
    elif not data.validation:
        # Runs on images that differ in their seed are compared on the same validation images.
        seed = 0 if examples.is_images else settings.seed
        held = papers.rows_to_hold_out(examples, task, settings.validation_share, seed)
    ensemble, of_baseline = None, {}
    if settings.linear != "off" and not examples.is_images:
        on_this_split = dataclasses.replace(settings, folds=lambda _: [held])
        ensemble, of_baseline["baseline"] = fitting.baseline(data, task, on_this_split, stage)
    recipe = recipe_of(config, len(examples.y), shape[0])
    trainer = NetworkTrainer(task, recipe, shape)
    trained, measured = papers.train(
        data, held, trainer, settings.class_weights, settings.counts, stage
    )
    model = make_model(task, recipe.architecture, trained.network, shape, ensemble)
    return Outcome(model, trained.history, {"model": measured} | of_baseline)

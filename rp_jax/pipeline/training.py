"""From a config and its data to a trained model."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from rp_jax.auto import fitting
from rp_jax.auto.fitting import ChooseRecipe
from rp_jax.auto.preparation import Settings
from rp_jax.core.forks import check_not_forked
from rp_jax.data.dataset import Dataset
from rp_jax.pipeline import migrations, papers
from rp_jax.pipeline.config import updated
from rp_jax.pipeline.effects import check_effects_on, is_paper_run
from rp_jax.pipeline.model import Model, make_model
from rp_jax.pipeline.recipes import recipe_of, settings_of
from rp_jax.training.checkpoints import Stage
from rp_jax.training.loop import History
from rp_jax.training.metrics import Measured
from rp_jax.training.supervised import NetworkTrainer, Recipe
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
    if config.model.kind == "resnet":
        papers.check_has_channels(data.train)
    if is_first_format:
        config, changes = _as_in_first_format(config, data, stage)
    settings = settings_of(config, **changes)

    def choose_recipe(rows: int, d: int, suggested: Mapping[str, Any]) -> Recipe:
        recipe = recipe_of(config, rows, d, suggested)
        if is_first_format:
            return dataclasses.replace(recipe, keeps_small_gains=False)
        module = recipe.architecture.outline((d,), task.outputs) if config.model.module else None
        check_effects_on(config, has_validation_rows=data.validation is not None, module=module)
        return recipe

    train = _paper_run if is_paper_run(config) else _automatic_run
    outcome = train(data, task, settings, choose_recipe, stage)
    model = dataclasses.replace(
        outcome.model,
        schema=data.schema,
        width=data.train.width or data.d,
        is_dense=data.train.width is not None,
    )
    return outcome._replace(model=model)


def _as_in_first_format(
    config: ConfigDict, data: Dataset, stage: Stage
) -> tuple[ConfigDict, dict[str, Any]]:
    """The config, and the changes to its `Settings`, that fit an earlier release's checkpoints."""
    is_images = data.train.is_images
    folds = functools.partial(
        migrations.first_format_folds,
        nonzeros=0 if is_images else data.train.X.nnz,
        share=config.train.validation_share,
        refit=config.train.refit and not is_images,
        seed=0 if is_images else config.seed,
    )
    losses = migrations.first_format_weighting_losses(stage)
    is_counts = "standard" not in losses  # That weighting was tried on all other data.
    if losses and is_counts and config.features.weighting == "auto":
        config = updated(config, {"features.weighting": min(losses, key=losses.__getitem__)})
    return config, {"folds": folds, "has_embedding": False}


def _automatic_run(
    data: Dataset, task: Task, settings: Settings, choose_recipe: ChooseRecipe, stage: Stage
) -> Outcome:
    found = fitting.train(data, task, settings, choose_recipe, stage)
    model = make_model(task, found.architecture, found.network, (found.d,), found.ensemble)
    return Outcome(model, found.history, found.validation, found.is_refitted)


def _paper_run(
    data: Dataset, task: Task, settings: Settings, choose_recipe: ChooseRecipe, stage: Stage
) -> Outcome:
    examples, shape = data.train, papers.input_shape(data)
    recipe, held = choose_recipe(len(examples.y), shape[0], {}), np.zeros(0, int)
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
    trainer = NetworkTrainer(task, recipe, shape)
    trained, measured = papers.train(
        data, held, trainer, settings.class_weights, settings.counts, stage
    )
    model = make_model(task, recipe.architecture, trained.network, shape, ensemble)
    return Outcome(model, trained.history, {"model": measured} | of_baseline)

"""Training on a user's rows: choose on held-out rows, train on all, and check the result."""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rp_jax.auto import sizes
from rp_jax.auto.blend import Blend, fit_blend
from rp_jax.auto.ensemble import CountModel, Ensemble
from rp_jax.auto.label_counts import choose_columns
from rp_jax.auto.linear import Candidate, Linear, prior_weight, train_linear
from rp_jax.auto.members import CountNetwork, MainNetwork
from rp_jax.auto.preparation import Prepared, Settings, prepare
from rp_jax.auto.rows import Split, held_out
from rp_jax.data.batching import round_up_size
from rp_jax.data.dataset import Dataset
from rp_jax.models.architectures import Architecture, EmbeddingArchitecture
from rp_jax.training.checkpoints import Stage
from rp_jax.training.loop import History
from rp_jax.training.metrics import Measured, measure
from rp_jax.training.scoring import network_function
from rp_jax.training.supervised import NetworkTrainer, Recipe, check_raw_width
from rp_jax.training.tasks import Classes, Task

_MOST_LINEAR_MEMBERS = 3
_CLEARLY_LOWER = 0.98  # A loss below this share of another is lower by more than chance.
_WORST_REFIT = 1.2  # times the validation loss, on rows that the refit has even trained on


ChooseRecipe = Callable[[int, int, Mapping[str, Any]], Recipe]
"""From the number of rows, their width and suggested config fields, to the network's recipe."""


class Fitted(NamedTuple):
    """A trained network and the members beside it.

    Attributes:
        architecture: What `network` was built from.
        network: The Flax module.
        d: The width of its input.
        ensemble: The other members, and the blends.
        history: Of the network on the first split.
        validation: For each blend, the results on the held-out rows.
        is_refitted: Whether the members were trained on those rows too, afterwards.
    """

    architecture: Architecture
    network: Any
    d: int
    ensemble: Ensemble
    history: History
    validation: dict[str, Measured]
    is_refitted: bool


class _Members(NamedTuple):
    """What was trained on one split."""

    split: Split
    network: Any
    linear: list[Linear]
    count_model: CountModel | None


def train(
    data: Dataset,
    task: Task,
    settings: Settings,
    choose_recipe: ChooseRecipe,
    stage: Stage,
) -> Fitted:
    """Trains on `data.train`, validating on `data.validation` or else on a share of the rows.

    Args:
        data: Its test rows are not read.
        task: What to predict.
        settings: Everything but the network's own settings.
        choose_recipe: Gives the network's settings.
        stage: For checkpoints.
    """
    prepared = prepare(data, task, settings, stage)
    splits = prepared.splits
    trainer = _network_trainer(data, task, settings, prepared, choose_recipe)
    trainer.check_resources(stage)
    candidates = prepared.tune_linear()
    weighting = _network_weighting(settings, prepared, candidates)
    # With many outputs a linear model is large, and a second one adds little to the network.
    blends_several = settings.linear == "blend" and task.outputs <= 2
    candidates = candidates[: _MOST_LINEAR_MEMBERS if blends_several else 1]
    skip = _skip(task, prepared, candidates, trainer.recipe.skip)
    network = MainNetwork(trainer, weighting, skip)
    columns = choose_columns(data.schema, prepared.vocabulary, task, len(prepared.rows))
    counter = None
    if columns is not None and settings.label_counts:
        counter = CountNetwork(task, columns, network.trainer.recipe)

    def train_members(split: Split, linear: list[Linear], label: str) -> tuple[_Members, list[Any]]:
        """Also returns the outputs of the two networks for the held-out rows."""
        trained = network.train(split, linear[0] if linear else None, label)
        count_model, count_outputs = counter.train(split, label) if counter else (None, [])
        members = _Members(split, trained.network, linear, count_model)
        return members, trained.held_outputs + count_outputs

    first, outputs = None, []
    for number, split in enumerate(splits):
        label = "Training" if len(splits) == 1 else f"Fold {number + 1} of {len(splits)}"
        members, held = train_members(split, [c.on_split(number) for c in candidates], label)
        first = first or members
        outputs.append(held)
    of_network, *of_counts = map(np.concatenate, zip(*outputs, strict=True))
    scores = np.stack([of_network, *(c.scores for c in candidates), *of_counts])
    blends = _blends(task, scores, splits, settings.linear, len(candidates))
    targets, counts = held_out(splits, "targets"), held_out(splits, "counts")
    validation = {name: measure(task, b(scores), targets, counts) for name, b in blends.items()}

    assert first is not None
    final, is_refitted = first, False
    if settings.refit and data.validation is None:
        everything = Split(prepared.rows, None, stage / "refit")
        linear = train_linear(task, everything, candidates) if candidates else []
        refit, _ = train_members(everything, linear, "Refitting on all rows")
        ensemble = _ensemble(prepared, refit, network, blends)
        is_refitted = _refit_does_as_well(task, ensemble, refit.network, network, splits[0], scores)
        if is_refitted:
            final = refit
        elif network.trainer.recipe.verbose:
            print("The refit was worse than validation showed, and is not kept.", file=sys.stderr)
    assert network.history is not None
    return Fitted(
        network.trainer.recipe.architecture,
        final.network,
        network.trainer.shape[0],
        _ensemble(prepared, final, network, blends),
        network.history,
        validation,
        is_refitted,
    )


def baseline(
    data: Dataset, task: Task, settings: Settings, stage: Stage
) -> tuple[Ensemble, Measured]:
    """Only the linear baseline, to stand beside a paper's network, and its validation results."""
    prepared = prepare(data, task, settings, stage)
    best, [split] = prepared.tune_linear()[0], prepared.splits
    blend = _calibration(task, prepared, best)
    weightings = {best.weighting: split.checkpointed_weighting(best.weighting)}
    blends = {"baseline": blend._replace(weights=np.r_[0, blend.weights])}
    ensemble = Ensemble(prepared.vocabulary, weightings, "raw", [best.on_split(0)], blends)
    return ensemble, measure(task, blend(best.scores[None]), held_out([split], "targets"))


def _network_trainer(
    data: Dataset,
    task: Task,
    settings: Settings,
    prepared: Prepared,
    choose_recipe: ChooseRecipe,
) -> NetworkTrainer:
    rows = prepared.rows
    # Rounding the width up lets data of like size share its compiled steps.
    d = max(round_up_size(rows.features), 256)
    if settings.weighting == "raw":
        d = check_raw_width(data.d or int(prepared.vocabulary.ids.max()) + 1, data.train.name)
    if settings.has_embedding:
        recipe = choose_recipe(len(rows), d, sizes.embedding_fields(task, rows, prepared.is_counts))
        assert isinstance(recipe.architecture, EmbeddingArchitecture)
        d = sizes.frequent_features(rows, recipe.architecture.dim, task.outputs)
    else:
        recipe = choose_recipe(len(rows), d, {})
        if not prepared.is_counts and settings.weighting == "auto":
            # Dense measurements are less redundant than words, so drop a third as many.
            recipe = dataclasses.replace(recipe, feature_dropout=recipe.feature_dropout / 3)
    return NetworkTrainer(task, recipe, (d,))


def _network_weighting(settings: Settings, prepared: Prepared, candidates: list[Candidate]) -> str:
    """The config's, or else the one that the linear models' losses point to."""
    if settings.weighting != "auto":
        return settings.weighting
    if prepared.rows.bags is not None:
        return "tf-idf"
    best = candidates[0].weighting if candidates else ""
    if prepared.is_counts and settings.has_embedding:
        # The network learns for itself which features tell the classes apart.
        return "plain" if best == "plain" else "tf-idf"
    if prepared.is_counts:
        return best or ("idf-bayes" if isinstance(prepared.task, Classes) else "tf-idf")
    loss = {candidate.weighting: candidate.loss for candidate in candidates}
    is_plain_better = loss.get("plain", np.inf) < _CLEARLY_LOWER * loss.get("standard", np.inf)
    return "plain" if is_plain_better else "standard"


def _calibration(task: Task, prepared: Prepared, candidate: Candidate) -> Blend:
    targets, weight = held_out(prepared.splits, "targets"), held_out(prepared.splits, "weight")
    prior = np.array([prior_weight(task)])
    return fit_blend(task, candidate.scores[None], targets, weight, prior)[0]


def _skip(
    task: Task, prepared: Prepared, candidates: list[Candidate], share: float
) -> Blend | None:
    """Starts the network at a `share` of the way from the base rate to the baseline's outputs."""
    if not (share and candidates):
        return None
    weights, bias = _calibration(task, prepared, candidates[0])
    base_rate = task.constant_outputs(prepared.rows.targets, prepared.rows.weight)
    return Blend(share * weights, share * (bias - base_rate))


def _blends(
    task: Task, scores: np.ndarray, splits: list[Split], mode: str, linear: int
) -> dict[str, Blend]:
    """The blends of an `Ensemble`, from its members' `[members, n, outputs]` held-out scores."""
    alone = np.eye(len(scores))  # Row m is the prior of a blend that has only member m.
    alone[1 : 1 + linear] *= prior_weight(task)
    priors = {"model": alone[0]}
    if mode == "blend":
        kinds = [alone[0], alone[1 : 1 + linear].mean(axis=0), *alone[1 + linear :]]
        priors = {"model": np.mean(kinds, axis=0), "network": alone[0]}
    if linear:
        priors["baseline"] = alone[1]
    targets, weight = held_out(splits, "targets"), held_out(splits, "weight")
    return {name: fit_blend(task, scores, targets, weight, p)[0] for name, p in priors.items()}


def _ensemble(
    prepared: Prepared, members: _Members, network: MainNetwork, blends: dict[str, Blend]
) -> Ensemble:
    names = {network.weighting, *(member.weighting for member in members.linear)} - {"raw"}
    weightings = {name: members.split.checkpointed_weighting(name) for name in sorted(names)}
    return Ensemble(
        prepared.vocabulary,
        weightings,
        network.weighting,
        members.linear,
        blends,
        network.skip,
        members.count_model,
    )


def _refit_does_as_well(
    task: Task, refit: Ensemble, module: Any, network: MainNetwork, split: Split, scores: np.ndarray
) -> bool:
    """Whether the refit does as well on the first split's held-out rows as that split's members."""
    assert split.held is not None
    held, d = split.held, network.trainer.shape[0]
    run = network_function(module, task.outputs, d)
    blocks = [refit.outputs(task, X, run)[0] for _, X in held.raw.blocks()]

    def loss(outputs: np.ndarray) -> float:
        return float(np.average(task.row_losses(outputs, held.targets), weights=held.weight))

    constant = task.constant_outputs(held.targets, held.weight)
    slack = 0.01 * loss(np.tile(constant, (len(held), 1)))  # for losses that are nearly zero
    validated = loss(refit.blends["model"](scores[:, : len(held)]))
    refitted = loss(np.concatenate([each["model"] for each in blocks]))
    return refitted <= _WORST_REFIT * validated + slack

"""From a valid config to the plain values that training takes."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict

from rp_jax import initializers
from rp_jax.auto.architecture import Architecture
from rp_jax.auto.members import Recipe
from rp_jax.auto.vision import ImageArchitecture
from rp_jax.models.mlp import Normal
from rp_jax.models.rbm import SPREAD
from rp_jax.training.optimizers import Optimizer


def recipe_of(config: ConfigDict, examples: int = 50_000) -> Recipe:
    """What training needs of a valid `config`. SRHT's initializer depends on `examples`."""
    p, t = config.projection, config.train
    schedule = {
        "decay": t.decay,
        "momentum": (t.momentum_start, t.momentum_end),
        "momentum_epochs": t.momentum_epochs,
        "nesterov": t.nesterov,
        "drops": tuple(share * t.epochs for share in t.rate_drops),
    }
    return Recipe(
        architecture=_filled(Architecture, p.to_dict() | config.model.to_dict()),
        kernel_init=_kernel_init(config, examples),
        weighting=config.features.weighting,
        feature_dropout=config.features.dropout,
        linear=config.linear,
        optimizer=Optimizer(
            t.optimizer,
            t.learning_rate,
            l2=t.l2,
            l2_on_all=config.model.kind == "resnet",
            **schedule,
        ),
        sparse_optimizer=Optimizer(p.optimizer, p.learning_rate, l2=p.l2, **schedule),
        update_share=p.update_share,
        pretrain_optimizer=Optimizer(
            "sgd", config.pretrain.learning_rate, l2=config.pretrain.l2, momentum_epochs=5
        ),
        pretrain_epochs=config.pretrain.epochs,
        epochs=t.epochs,
        batch_size=t.batch_size,
        patience=t.patience,
        validation_share=t.validation_share,
        refit=t.refit,
        class_weights=t.class_weights,
        seed=config.seed,
        verbose=config.verbose,
    )


def image_architecture_of(config: ConfigDict) -> ImageArchitecture:
    return _filled(ImageArchitecture, config.model.to_dict())


def _filled(kind: Any, values: dict[str, Any]) -> Any:
    return kind(**{field.name: values[field.name] for field in dataclasses.fields(kind)})


def _kernel_init(config: ConfigDict, examples: int) -> Any:
    """The paper's exact construction, or `None` for He's. An RBM's weights start small."""
    scheme, std = config.init.scheme, SPREAD if config.pretrain.epochs else None
    if scheme == "he":
        return Normal(std=std) if std else None
    own: dict[str, dict[str, Any]] = {
        "srht": {"examples": max(examples, 2)},
        "count_sketch": {"gamma": config.init.gamma or None},
    }
    return getattr(initializers, scheme)(exact=True, std=std, **own.get(scheme, {}))

"""From a valid config to the plain values that training takes."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from rp_jax import initializers
from rp_jax.auto.preparation import Settings
from rp_jax.models import architectures
from rp_jax.models.mlp import Normal
from rp_jax.models.rbm import SPREAD
from rp_jax.pipeline.config import completed
from rp_jax.pipeline.effects import has_embedding
from rp_jax.training.optimizers import Optimizer
from rp_jax.training.supervised import Recipe

_SPARSE_WEIGHTS = 1 << 17  # With few features, a denser layer costs little.
_DEFAULT_NETWORK_PROGRESS = 0.002  # Its averaged weights improve slowly but steadily.


def settings_of(config: ConfigDict, **changes: Any) -> Settings:
    """What `auto` needs besides the network's recipe."""
    settings = Settings(
        linear=config.linear,
        weighting=config.features.weighting,
        validation_share=completed(config, {}).train.validation_share,
        is_share_fixed=config.train.validation_share is not None,
        refit=config.train.refit,
        class_weights=config.train.class_weights,
        seed=config.seed,
        has_embedding=has_embedding(config),
        label_counts=config.linear == "blend" and config.features.label_counts,
    )
    return dataclasses.replace(settings, **changes)


def recipe_of(
    config: ConfigDict, rows: int, d: int, suggested: Mapping[str, Any] | None = None
) -> Recipe:
    """How to train the network of `config` on so many `rows` of width `d`.

    `suggested` has the default network's values for the fields that were left to the data. Without
    it, the network is one of the papers'.
    """
    config = completed(config, suggested or {})
    p, t = config.projection, config.train
    schedule = {
        "decay": t.decay,
        "momentum": (t.momentum_start, t.momentum_end),
        "momentum_epochs": t.momentum_epochs,
        "nesterov": t.nesterov,
        "drops": tuple(share * t.epochs for share in t.rate_drops),
    }
    batch_size = 32 if rows < 10_000 else 128 if rows < 100_000 else 256
    if suggested or config.model.kind != "projection":
        batch_size = (suggested or {}).get("train.batch_size", 128)
    recipe = Recipe(
        architecture=_architecture(config, d, is_default=bool(suggested)),
        kernel_init=_kernel_init(config, rows),
        init_seed=None if config.init.seed < 0 else config.init.seed,
        loss=t.loss,
        feature_dropout=config.features.dropout if p.mode == "finetuned" else 0.0,
        skip=config.model.skip,
        optimizer=Optimizer(
            t.optimizer,
            t.learning_rate,
            l2=t.l2,
            l2_on_all=config.model.kind == "resnet",
            weight_decay=t.weight_decay,
            **schedule,
        ),
        sparse_optimizer=Optimizer(
            p.optimizer, p.learning_rate, l2=p.l2, weight_decay=p.weight_decay, **schedule
        ),
        update_share=p.update_share,
        pretrain_optimizer=Optimizer(
            "sgd", config.pretrain.learning_rate, l2=config.pretrain.l2, momentum_epochs=5
        ),
        pretrain_epochs=config.pretrain.epochs,
        epochs=t.epochs,
        batch_size=t.batch_size or batch_size,
        patience=t.patience,
        average=t.average,
        seed=config.seed,
        verbose=config.verbose,
    )
    if suggested:
        recipe = dataclasses.replace(recipe, min_progress=_DEFAULT_NETWORK_PROGRESS)
    return recipe


def _architecture(config: ConfigDict, d: int, *, is_default: bool) -> architectures.Architecture:
    kind: Any = architectures.ProjectionArchitecture
    if config.model.kind != "projection":
        kind = architectures.ImageArchitecture
    elif config.model.module:
        kind = architectures.OwnArchitecture
    elif is_default:
        kind = architectures.EmbeddingArchitecture
    values = dict(config.projection.items()) | dict(config.model.items())
    values["nonzeros"] = values["nonzeros"] or int(np.clip(_SPARSE_WEIGHTS // d, 4, 64))
    return kind(**{field.name: values[field.name] for field in dataclasses.fields(kind)})


def _kernel_init(config: ConfigDict, examples: int) -> Any:
    """The paper's exact construction, or `None` for He's. An RBM's weights start small."""
    scheme, std = config.init.scheme, SPREAD if config.pretrain.epochs else None
    if scheme == "he":
        return Normal(std=std) if std else None
    options: dict[str, Any] = {"exact": True, "std": std}
    if scheme == "srht":
        return initializers.srht(examples=max(examples, 2), **options)
    if scheme == "count_sketch":
        return initializers.count_sketch(gamma=config.init.gamma or None, **options)
    return initializers.from_scheme(scheme, **options)

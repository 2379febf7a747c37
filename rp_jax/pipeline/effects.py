"""Which way a config trains, and refusing fields that would have no effect on it."""

import fnmatch
from collections.abc import Iterable, Iterator
from typing import Any

from flax import nnx
from ml_collections import ConfigDict

from rp_jax.core.errors import InputError
from rp_jax.data import sets
from rp_jax.layers import SparseParam
from rp_jax.pipeline.config import PAPERS, completed, flattened, paper_config, updated
from rp_jax.pipeline.fields import FIELDS

# Groups of fields, as patterns with spaces between them.
_COLUMNS = "data.labels data.group data.text data.category data.number data.ignore"
_SOURCES = "data.name data.*path data.mirror data.train_days synthetic.*"
_MATRIX = "projection.scheme projection.dim projection.nonzeros projection.density projection.mode"
_FINE_TUNED_LAYER = "projection.relu projection.batch_norm projection.init_scale"
_SPARSE_RULE = "projection.optimizer projection.l2 projection.weight_decay"
_SPARSE_UPDATES = f"{_SPARSE_RULE} projection.learning_rate projection.update_share"
_DENSE_LAYERS = "model.hidden model.input_dropout model.hidden_dropout"

_Unused = Iterator[tuple[str, str]]
"""Groups of fields, each with the words that say why a run does not use them."""


def is_paper_run(config: ConfigDict) -> bool:
    """Whether one network is trained on the rows as they are, with no blend and no refit."""
    is_plain = config.features.weighting == "raw" and config.linear != "blend"
    return config.model.kind != "projection" or (is_plain and not config.train.refit)


def has_embedding(config: ConfigDict) -> bool:
    """Whether the network is the default one. Asking for anything it lacks gives the paper's."""
    p = config.projection
    has_paper_layer = p.scheme != "sparse_jl" or p.mode == "fixed" or p.nonzeros or p.batch_norm
    has_paper_start = config.init.scheme != "he" or config.pretrain.epochs
    is_blended = config.linear == "blend" and config.features.weighting != "raw"
    return is_blended and not (has_paper_layer or has_paper_start or config.model.module)


def check_effects(config: ConfigDict) -> None:
    """Refuses a field that was set, if the run would be the same without it."""
    _refuse_if_set(config, _unused(config))


def check_effects_on(config: ConfigDict, *, has_validation_rows: bool, module: Any) -> None:
    """The same for what shows only later: the data, and any `module` that the user's code built."""

    def unused() -> _Unused:
        if has_validation_rows:
            yield "train.validation_share", "when the data comes with validation rows"
        if module is not None and not nnx.state(module, SparseParam):
            yield _SPARSE_UPDATES, "on a model.module without an rp.SparseParam"

    _refuse_if_set(config, unused())


def without_leftovers(config: ConfigDict, before: ConfigDict) -> ConfigDict:
    """`config`, which is `before` with some changes, less the settings that those made pointless.

    So `--config.pretrain.epochs=0` works on a config file that also sets the pretraining's rate.
    """
    fields, earlier, start = flattened(config), flattened(before), _starting_values(before)
    newly_unused = _reasons(_unused(config)).keys() - _reasons(_unused(before)).keys()
    leftovers = [name for name in newly_unused if fields[name] == earlier[name]]
    return updated(config, {name: start[name] for name in leftovers})


def _refuse_if_set(config: ConfigDict, unused: _Unused) -> None:
    fields, start = flattened(config), _starting_values(config)
    for name, reason in _reasons(unused).items():
        field, value = FIELDS[name], fields[name]
        # A config in which nothing is left to the data has every field's usual value filled in.
        is_filled_in = value == field.value and _is_complete(fields)
        is_turned_off = field.follows_data and not value  # as dropout is on a fixed layer anyway
        if value not in (field.default, start[name]) and not (is_filled_in or is_turned_off):
            raise InputError(f"{name} has no effect {reason}; leave it out")


def _is_complete(fields: dict[str, Any]) -> bool:
    return all(fields[name] is not None for name, field in FIELDS.items() if field.follows_data)


def _starting_values(config: ConfigDict) -> dict[str, Any]:
    """The fields of the `default_config` or `paper_config` that `config` is nearest to."""
    fields = flattened(config)
    if not _is_complete(fields):
        return {name: field.default for name, field in FIELDS.items()}
    papers = [flattened(paper_config(kind)) for kind in PAPERS]
    return max(papers, key=lambda paper: sum(paper[name] == fields[name] for name in FIELDS))


def _matching(patterns: str) -> list[str]:
    return [name for pattern in patterns.split() for name in fnmatch.filter(FIELDS, pattern)]


def _reasons(unused: Iterable[tuple[str, str]]) -> dict[str, str]:
    """For each unused field, the first reason that is given."""
    reasons: dict[str, str] = {}
    for patterns, reason in unused:
        for name in _matching(patterns):
            reasons.setdefault(name, reason)
    return reasons


def _unused(config: ConfigDict) -> _Unused:
    yield from _unused_by_the_data(config)
    yield from _unused_by_the_model(config)
    yield from _unused_by_the_optimizers(completed(config, {}))


def _unused_by_the_data(config: ConfigDict) -> _Unused:
    data = config.data
    if data.source:
        yield f"{_SOURCES} data.labels data.group", "with a data.source"
    elif data.name == "file" and config.model.kind == "projection":
        yield "data.mirror data.train_days synthetic.*", "on a file of your own"
    else:
        read = sets.fields_read(data.name, path=data.path)
        unread = [name for name in _matching(f"{_SOURCES} {_COLUMNS}") if name not in read]
        yield " ".join(unread), f"on data.name={data.name}"
    if data.validation_path:
        yield "train.validation_share", "with validation rows of your own"


def _unused_by_the_model(config: ConfigDict) -> _Unused:
    model, p = config.model, config.projection
    if model.kind != "projection":
        for_rows = "linear features.* projection.* model.module model.skip train.refit data.task"
        yield f"{for_rows} {_COLUMNS}", f"on model.kind={model.kind}"
    if model.kind == "resnet":
        yield _DENSE_LAYERS, "on a ResNet"
    else:
        yield "model.depth model.drop model.augment model.dtype init.seed", "except on a ResNet"
    if model.kind != "dbn":
        yield "model.visible", "except on model.kind=dbn"
    if model.module:
        of_our_network = f"{_MATRIX} {_FINE_TUNED_LAYER} {_DENSE_LAYERS} init.* pretrain.*"
        yield of_our_network, "on a model.module of your own"
    if p.mode == "fixed":
        of_fine_tuning = f"{_FINE_TUNED_LAYER} {_SPARSE_UPDATES} features.dropout"
        yield of_fine_tuning, "with projection.mode=fixed"
    if p.scheme != "sparse_jl":
        yield "projection.nonzeros", "except on projection.scheme=sparse_jl"
    if not has_embedding(config):
        yield "projection.pairs", "except on the default network"
    if config.linear != "blend":
        yield "model.skip features.label_counts", "except with linear=blend"
    if model.hidden == () and model.kind != "resnet":
        yield "model.hidden_dropout init.* pretrain.*", "without hidden layers"
    if not config.pretrain.epochs:
        yield "pretrain.learning_rate pretrain.l2", "with pretrain.epochs=0"
    if config.init.scheme != "count_sketch":
        yield "init.gamma", "except on init.scheme=count_sketch"


def _unused_by_the_optimizers(config: ConfigDict) -> _Unused:
    p, train = config.projection, config.train
    if not p.update_share:
        yield f"{_SPARSE_RULE} projection.learning_rate", "with projection.update_share=0"
    elif not p.learning_rate:
        yield f"{_SPARSE_RULE} projection.update_share", "with projection.learning_rate=0"
    has_sparse_weights = config.model.kind == "projection" and p.mode == "finetuned"
    is_fine_tuned = has_sparse_weights and p.update_share and p.learning_rate
    if train.optimizer != "sgd" and not (is_fine_tuned and p.optimizer == "sgd"):
        yield "train.nesterov train.momentum_*", "except on the optimizer sgd"
    if train.momentum_start == train.momentum_end:
        yield "train.momentum_epochs", "when the momentum starts and ends the same"

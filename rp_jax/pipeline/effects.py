"""Which way a config trains, and refusing fields that would have no effect on it."""

from collections.abc import Iterator

from ml_collections import ConfigDict

from rp_jax.core.errors import InputError
from rp_jax.data import sets
from rp_jax.pipeline.config import completed, flattened, paper_config
from rp_jax.pipeline.fields import FIELDS

_COLUMNS = "data.labels data.group data.text data.category data.number data.ignore"
_FINE_TUNING = (
    "projection.relu projection.batch_norm projection.init_scale projection.optimizer "
    "projection.learning_rate projection.l2 projection.weight_decay projection.update_share"
)
_LAYERS = "model.hidden model.input_dropout model.hidden_dropout"


def is_paper_run(config: ConfigDict) -> bool:
    """Whether one network is trained on the rows as they are, with no blend and no refit."""
    is_plain = config.features.weighting == "raw" and config.linear != "blend"
    return config.model.kind != "projection" or (is_plain and not config.train.refit)


def has_embedding(config: ConfigDict) -> bool:
    """Whether the network is the default one. Asking for anything it lacks gives the paper's."""
    p = config.projection
    is_default_layer = (p.scheme, p.mode, p.nonzeros, p.batch_norm) == (
        "sparse_jl",
        "finetuned",
        0,
        False,
    )
    is_blended = config.linear == "blend" and config.features.weighting != "raw"
    has_plain_layers = config.init.scheme == "he" and not config.pretrain.epochs
    return is_default_layer and is_blended and has_plain_layers and not config.model.module


def check_effects(config: ConfigDict) -> None:
    """Refuses a field that was set, if the run would be the same without it."""
    fields, paper = flattened(config), flattened(paper_config(config.model.kind))
    for names, reason in _without_effect(config):
        for name in (n for n in FIELDS if n in names.split() or f"{n.split('.')[0]}.*" in names):
            if fields[name] not in (FIELDS[name].default, FIELDS[name].value, paper[name]):
                raise InputError(f"{name} has no effect {reason}; leave it out")


def _without_effect(config: ConfigDict) -> Iterator[tuple[str, str]]:
    """Names of fields, where SECTION.* stands for a whole section, and when they do nothing."""
    yield from _of_the_data(config)
    kind, whole = config.model.kind, completed(config, {})
    p = whole.projection
    if kind != "projection":
        names = "linear features.* projection.* model.module model.skip train.refit data.task"
        yield names, f"on model.kind={kind}"
    if kind == "resnet":
        yield _LAYERS, "on a ResNet"
    else:
        yield "model.depth model.drop model.augment model.dtype init.seed", "except on a ResNet"
    if kind != "dbn":
        yield "model.visible", "except on model.kind=dbn"
    if config.model.module:
        shape = "projection.scheme projection.dim projection.nonzeros projection.density"
        options = "projection.mode projection.relu projection.batch_norm projection.init_scale"
        yield f"{shape} {options} {_LAYERS} init.* pretrain.*", "on a model.module of your own"
    if p.mode == "fixed":
        yield f"{_FINE_TUNING} features.dropout", "with projection.mode=fixed"
    if p.scheme != "sparse_jl":
        yield "projection.nonzeros", "except on projection.scheme=sparse_jl"
    if not has_embedding(config):
        yield "projection.pairs", "except on the default network"
    if config.linear != "blend":
        yield "model.skip features.label_counts", "except with linear=blend"
    if config.model.hidden == () and kind != "resnet":
        yield "model.hidden_dropout init.* pretrain.*", "without hidden layers"
    if not config.pretrain.epochs:
        yield "pretrain.learning_rate pretrain.l2", "with pretrain.epochs=0"
    if config.init.scheme != "count_sketch":
        yield "init.gamma", "except on init.scheme=count_sketch"
    is_tuned_by_sgd = kind == "projection" and p.mode == "finetuned" and p.optimizer == "sgd"
    if config.train.optimizer != "sgd" and not is_tuned_by_sgd:
        momentum = "train.nesterov train.momentum_start train.momentum_end train.momentum_epochs"
        yield momentum, "except on the optimizer sgd"
    if config.data.validation_path:
        yield "train.validation_share", "with validation rows of your own"


def _of_the_data(config: ConfigDict) -> Iterator[tuple[str, str]]:
    data = config.data
    sources = "data.path data.test_path data.validation_path data.mirror data.train_days"
    names = {*sources.split(), *_COLUMNS.split(), *(n for n in FIELDS if "synthetic." in n)}
    if data.source:
        yield " ".join({*names, "data.name"}), "with a data.source"
    elif data.name == "file" and config.model.kind == "projection":
        yield "data.mirror data.train_days synthetic.*", "on a file of your own"
    else:
        unread = names - sets.fields_read(data.name, path=data.path)
        yield " ".join(unread), f"on data.name={data.name}"

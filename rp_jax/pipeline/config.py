"""Every config field with its default and its legal values. docs/configs.md says what they mean."""

import difflib
import importlib.resources
import inspect
import itertools
import math
import runpy
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from absl import flags
from ml_collections import ConfigDict, config_flags

from rp_jax.auto.weighting import WEIGHTINGS
from rp_jax.core.errors import InputError
from rp_jax.projections.schemes import SCHEMES, SPARSE_SCHEMES
from rp_jax.training.optimizers import LAZY, Optimizer

MAX_DIM = 65_536
"""Of the projection and of each hidden layer."""

MAX_DENSE_WEIGHTS = 2**29

INITIALIZERS = "gaussian", "achlioptas", "li", "srht", "count_sketch"


class _Rule(NamedTuple):
    holds: Callable[[Any], bool]
    words: str


def _one_of(*choices: str) -> _Rule:
    return _Rule(lambda x: x in choices, f"one of {', '.join(choices)}")


def _between(low: float, high: float) -> _Rule:
    return _Rule(lambda x: low <= x <= high, f"between {low:,} and {high:,}")


def _is_optimizer(name: str) -> bool:
    """Whether Optax has `name`, and it runs on a learning rate and gradients alone."""
    try:
        first = next(iter(inspect.signature(getattr(optax, name)).parameters))
        rule, w = Optimizer(name).at(0.0), jax.ShapeDtypeStruct((2, 2), "float32")
        jax.eval_shape(lambda w: rule.update(w, rule.init(w), w), w)
    except (AttributeError, TypeError, ValueError, StopIteration):
        return False
    return first == "learning_rate" and not name.startswith("scale_by")


_ANY = _Rule(lambda _: True, "")
_COUNT = _between(1, 10**9)
_COUNT_OR_ZERO = _between(0, 10**9)
_FINITE = _Rule(math.isfinite, "finite")
_POSITIVE = _Rule(lambda x: 0 < x < math.inf, "above 0")
_NOT_NEGATIVE = _Rule(lambda x: 0 <= x < math.inf, "0 or more")
_BELOW_ONE = _Rule(lambda x: 0 <= x < 1, "at least 0 and below 1")
_UP_TO_ONE = _Rule(lambda x: 0 < x <= 1, "above 0 and at most 1")
_SIZES = _Rule(
    lambda sizes: all(type(size) is int and 1 <= size <= MAX_DIM for size in sizes),
    f"layer sizes from 1 to {MAX_DIM:,}, such as (256,256)",
)
_SHARES = _Rule(
    lambda shares: all(type(share) is float and 0 < share < 1 for share in shares),
    "shares of train.epochs, such as (0.5,0.75)",
)

_FIELDS: dict[str, tuple[Any, _Rule]] = {
    "seed": (0, _between(0, 2**31 - 1)),
    "verbose": (True, _ANY),
    "linear": ("blend", _one_of("blend", "baseline", "off")),
    "data.name": ("file", _ANY),
    "data.path": ("", _ANY),
    "data.test_path": ("", _ANY),
    "data.mirror": ("", _ANY),
    "data.train_days": (100, _COUNT),
    "synthetic.rows": (1_250_000, _between(10, 10**9)),
    "synthetic.features": (1_000_000, _COUNT),
    "synthetic.density": (1e-5, _UP_TO_ONE),
    "synthetic.significant": (0.2, _between(0, 1)),
    "synthetic.noise_mean": (3.1, _FINITE),
    "synthetic.noise_std": (1.0, _NOT_NEGATIVE),
    "synthetic.seed": (0, _COUNT_OR_ZERO),
    "features.weighting": ("auto", _one_of("auto", "raw", *WEIGHTINGS)),
    "features.dropout": (0.3, _BELOW_ONE),
    "projection.scheme": ("sparse_jl", _one_of(*SCHEMES)),
    "projection.dim": (64, _between(1, MAX_DIM)),
    "projection.nonzeros": (0, _between(0, 255)),
    "projection.density": (0.0, _between(0, 1)),
    "projection.mode": ("finetuned", _one_of("fixed", "finetuned")),
    "projection.relu": (False, _ANY),
    "projection.batch_norm": (False, _ANY),
    "projection.init_scale": (0.01, _POSITIVE),
    "projection.optimizer": ("adagrad", _one_of(*LAZY)),
    "projection.learning_rate": (0.1, _NOT_NEGATIVE),
    "projection.l2": (0.0, _NOT_NEGATIVE),
    "projection.update_share": (1.0, _between(0, 1)),
    "init.scheme": ("he", _one_of("he", *INITIALIZERS)),
    "init.gamma": (0.0, _NOT_NEGATIVE),
    "model.kind": ("projection", _one_of("projection", "resnet", "dbn")),
    "model.depth": (
        110,
        _Rule(lambda x: 8 <= x < 2000 and x % 6 == 2, "6N + 2, such as 14 or 110"),
    ),
    "model.drop": (0.5, _BELOW_ONE),
    "model.augment": (True, _ANY),
    "model.dtype": ("float32", _one_of("float32", "bfloat16")),
    "model.visible": ("gaussian", _one_of("gaussian", "binary")),
    "model.hidden": ((256,), _SIZES),
    "model.input_dropout": (0.0, _BELOW_ONE),
    "model.hidden_dropout": (0.4, _BELOW_ONE),
    "pretrain.epochs": (0, _COUNT_OR_ZERO),
    "pretrain.learning_rate": (1e-3, _POSITIVE),
    "pretrain.l2": (2e-4, _NOT_NEGATIVE),
    "train.optimizer": ("adam", _Rule(_is_optimizer, "an Optax optimizer such as sgd or adam")),
    "train.learning_rate": (3e-4, _POSITIVE),
    "train.decay": (1.0, _UP_TO_ONE),
    "train.rate_drops": ((), _SHARES),
    "train.nesterov": (False, _ANY),
    "train.l2": (1e-4, _NOT_NEGATIVE),
    "train.momentum_start": (0.5, _BELOW_ONE),
    "train.momentum_end": (0.9, _BELOW_ONE),
    "train.momentum_epochs": (10.0, _POSITIVE),
    "train.epochs": (50, _COUNT),
    "train.batch_size": (0, _COUNT_OR_ZERO),
    "train.patience": (2, _COUNT_OR_ZERO),
    "train.validation_share": (0.1, _between(0.001, 0.5)),
    "train.refit": (True, _ANY),
    "train.class_weights": ("", _ANY),
}

_PAPER = {
    "linear": "baseline",
    "features.weighting": "raw",
    "projection.scheme": "count_sketch",
    "projection.dim": 1000,
    "projection.batch_norm": True,
    "projection.init_scale": 1.0,
    "projection.optimizer": "sgd",
    "model.hidden": (3000, 3000),
    "features.dropout": 0.0,
    "model.hidden_dropout": 0.5,
    "train.optimizer": "sgd",
    "projection.learning_rate": 1.0,
    "train.learning_rate": 0.01,
    "train.decay": 0.95,
    "train.l2": 1e-5,
    "train.patience": 10,
    "train.refit": False,
}

_PAPERS: dict[str, dict[str, Any]] = {
    "projection": _PAPER,
    "resnet": {
        "train.optimizer": "sgd",
        "train.learning_rate": 0.1,
        "train.rate_drops": (0.5, 0.75),
        "train.nesterov": True,
        "train.momentum_start": 0.9,
        "train.epochs": 500,
        "train.patience": 0,
    },
    "dbn": {
        "model.input_dropout": 0.2,
        "model.hidden_dropout": 0.5,
        "pretrain.epochs": 30,
        "train.optimizer": "sgd",
        "train.learning_rate": 0.01,
        "train.decay": 0.97,
        "train.l2": 1e-5,
        "train.epochs": 100,
        "train.patience": 0,
    },
}


def default_config() -> ConfigDict:
    """What `rp-jax train` and `RPClassifier` use. It is locked, so a mistyped field raises."""
    config = ConfigDict()
    for name, (default, _) in _FIELDS.items():
        section, _, field = name.rpartition(".")
        if section and section not in config:
            config[section] = ConfigDict()
        (config[section] if section else config)[field] = default
    return config.lock()


def paper_config(kind: str = "projection") -> ConfigDict:
    """The papers' training for a `model.kind`, for their data sets' configs to start from."""
    return updated(default_config(), _PAPERS[kind] | {"model.kind": kind})


def flattened(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """The fields by dotted name."""
    fields: dict[str, Any] = {}
    for name, value in config.items():
        nested = isinstance(value, ConfigDict | Mapping)
        fields |= (
            {f"{name}.{k}": v for k, v in flattened(value).items()} if nested else {name: value}
        )
    return fields


def result_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The dotted fields that a result depends on, given the data."""
    incidental = "verbose", "data.path", "data.test_path", "data.mirror"
    return {name: value for name, value in fields.items() if name not in incidental}


def updated(config: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
    """A copy of `config` with other values for some dotted names."""
    fields = flattened(config) | dict(changes)
    _check_names(fields)
    result = default_config()
    for name, value in fields.items():
        section, _, field = name.rpartition(".")
        (result[section] if section else result)[field] = _typed(name, value)
    return result


def _check_names(names: Iterable[str]) -> None:
    for name in names:
        if name not in _FIELDS:
            close = difflib.get_close_matches(name, _FIELDS, 1)
            hint = f"did you mean {close[0]}?" if close else "docs/configs.md lists the fields"
            raise InputError(f"the config has no field {name}; {hint}")


def _typed(name: str, value: Any) -> Any:
    kind = type(_FIELDS[name][0])
    if getattr(value, "shape", None) == ():
        value = value.item()
    if kind is tuple and isinstance(value, tuple | list | np.ndarray):
        return tuple(x.item() if isinstance(x, np.generic) else x for x in value)
    if (kind, type(value)) == (float, int) or (kind is str and isinstance(value, Path)):
        return kind(value)
    if kind is tuple and type(value) is int:
        return (value,)
    if type(value) is not kind:
        raise InputError(f"{name} must be of type {kind.__name__}, got {value!r}")
    return value


def validated(config: ConfigDict) -> ConfigDict:
    """A complete copy of `config`, if every value is possible."""
    config = updated(config, {})
    for name, value in flattened(config).items():
        if not (rule := _FIELDS[name][1]).holds(value):
            raise InputError(f"{name} must be {rule.words}, got {value!r}")
    p, sizes = config.projection, (config.projection.dim, *config.model.hidden)
    if p.mode == "finetuned" and p.scheme not in SPARSE_SCHEMES:
        raise InputError(f"projection.scheme={p.scheme} is dense; add projection.mode=fixed")
    if p.mode == "finetuned" and p.batch_norm and config.train.batch_size == 1:
        raise InputError("train.batch_size must be at least 2 with projection.batch_norm")
    if config.model.kind == "resnet" and config.pretrain.epochs:
        raise InputError("a ResNet cannot be pretrained; set pretrain.epochs=0")
    if p.density and p.scheme not in ("li", "srht"):
        raise InputError(f"projection.density is for li and srht, not {p.scheme}")
    if (weights := sum(a * b for a, b in itertools.pairwise(sizes))) > MAX_DENSE_WEIGHTS:
        raise InputError(
            f"model.hidden makes {weights:,} weights; the limit is {MAX_DENSE_WEIGHTS:,}"
        )
    return config


def from_file(path: str) -> ConfigDict:
    """Runs a config file's `get_config()`. A missing `configs/NAME.py` is the one we ship."""
    file = Path(path)
    if not file.exists() and file.parent == Path("configs"):
        package = Path(str(importlib.resources.files("rp_jax")))
        shipped = (folder / "configs" / file.name for folder in (package, package.parent))
        file = next(filter(Path.is_file, shipped), file)
    if not file.is_file():
        raise InputError(f"{path}: no such config file")
    try:
        return runpy.run_path(str(file))["get_config"]()
    except Exception as error:  # It is the user's code, and can raise anything.
        raise InputError(
            f"{path}: {type(error).__name__}: {' '.join(str(error).split())}"
        ) from None


def with_flags(config: ConfigDict, argv: Sequence[str]) -> ConfigDict:
    """A copy of `config` with the `--config.FIELD=VALUE` arguments applied."""
    options = [arg.partition("=")[0] for arg in argv if arg.startswith("--")]
    if stray := [arg for arg in options if not arg.startswith(("--config.", "--noconfig."))]:
        raise InputError(
            f"unknown option {stray[0]}; config fields are set as --config.FIELD=VALUE"
        )
    _check_names(option.partition(".")[2] for option in options)
    values, argv = flags.FlagValues(), ["rp_jax", *argv]
    config_flags.DEFINE_config_dict(
        "config", updated(config, {}), flag_values=values, sys_argv=argv
    )
    try:
        _, *rest = values(argv)
    except flags.Error as error:
        raise InputError(" ".join(str(error).split())) from None
    if rest:
        raise InputError(f"unexpected argument {rest[0]}")
    return values["config"].value

"""Making, changing and checking configs."""

import difflib
import importlib.resources
import itertools
import runpy
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags
from ml_collections import ConfigDict

from rp_jax.core.errors import InputError
from rp_jax.pipeline.fields import FIELDS
from rp_jax.projections.schemes import can_fine_tune

MAX_DENSE_WEIGHTS = 2**29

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

PAPERS: dict[str, dict[str, Any]] = {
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
    """What `rp-jax train` and the estimators use. It is locked, so a mistyped field raises."""
    return _nested({name: field.default for name, field in FIELDS.items()})


def paper_config(kind: str = "projection") -> ConfigDict:
    """The papers' training for a `model.kind`, for their data sets' configs to start from."""
    if kind not in PAPERS:
        raise InputError(f"kind must be one of {', '.join(PAPERS)}, got {kind!r}")
    return updated(completed(default_config(), {}), PAPERS[kind] | {"model.kind": kind})


def completed(config: ConfigDict, suggested: Mapping[str, Any]) -> ConfigDict:
    """A copy in which each field that was left to the data has its suggested or usual value."""
    left = [name for name, value in flattened(config).items() if value is None]
    if config.model.hidden_dropout and suggested.get("model.hidden") == ():
        # Whoever sets the hidden layers' dropout expects there to be some.
        suggested = {**suggested, "model.hidden": FIELDS["model.hidden"].value}
    return updated(config, {name: suggested.get(name, FIELDS[name].value) for name in left})


def flattened(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """The fields by dotted name."""
    fields: dict[str, Any] = {}
    for name, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            fields |= {f"{name}.{inner}": x for inner, x in flattened(value).items()}
        else:
            fields[name] = value
    return fields


def code_name(code: Any) -> str:
    """What files record of a user's function or class. It is never imported from that."""
    function = getattr(code, "func", code)  # within a `functools.partial`
    name = getattr(function, "__qualname__", type(function).__qualname__)
    options = [*getattr(code, "args", ()), *getattr(code, "keywords", {}).items()]
    plain = [x for x in options if " at 0x" not in repr(x)]
    return f"{name}{plain or ''}"


def result_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The dotted fields that a result depends on, given the data, as JSON values."""
    paths = "data.path", "data.test_path", "data.validation_path", "data.files", "data.mirror"
    return {name: x for name, x in as_json(fields).items() if name not in ("verbose", *paths)}


def as_json(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields, with the name of any code in place of the code."""
    return {name: code_name(x) if callable(x) else x for name, x in fields.items()}


def updated(config: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
    """A copy of `config` with other values for some dotted names."""
    fields = flattened(default_config()) | flattened(config) | dict(changes)
    _check_names(fields)
    return _nested({name: _typed(name, value) for name, value in fields.items()})


def _nested(fields: Mapping[str, Any]) -> ConfigDict:
    # Types are checked by `_typed`, since a scheme may be a name or a class.
    config = ConfigDict(type_safe=False)
    for name, value in fields.items():
        section, _, field = name.rpartition(".")
        if section and section not in config:
            config[section] = ConfigDict(type_safe=False)
        (config[section] if section else config)[field] = value
    return config.lock()


def _check_names(names: Iterable[str]) -> None:
    for name in names:
        if name not in FIELDS:
            close = difflib.get_close_matches(name, FIELDS, 1)
            hint = f"did you mean {close[0]}?" if close else "docs/configs.md lists the fields"
            raise InputError(f"the config has no field {name}; {hint}")


def _typed(name: str, value: Any) -> Any:
    field, kind = FIELDS[name], type(FIELDS[name].value)
    if (value is None and field.default is None) or (field.takes_code and callable(value)):
        return value
    if field.value is None:
        raise InputError(f"{name} must be a function, set in a config file; got {value!r}")
    if getattr(value, "shape", None) == ():
        value = value.item()
    is_list = isinstance(value, tuple | list | np.ndarray)
    if is_list and field.takes_list:
        return tuple(map(str, value))
    if is_list and kind is tuple:
        return tuple(x.item() if isinstance(x, np.generic) else x for x in value)
    if (kind, type(value)) == (float, int) or (kind is str and isinstance(value, Path)):
        return kind(value)
    if kind is tuple and type(value) in (int, str):
        return (value,)
    if type(value) is not kind:
        raise InputError(f"{name} must be of type {kind.__name__}, got {value!r}")
    return value


def validated(config: ConfigDict) -> ConfigDict:
    """A copy of `config` with every field, if every value is possible."""
    config = updated(config, {})
    for name, value in flattened(config).items():
        rule = FIELDS[name].rule
        if not (value is None or callable(value) or rule.holds(value)):
            raise InputError(f"{name} must be {rule.words}, got {value!r}")
    whole = completed(config, {})
    p, sizes = whole.projection, (whole.projection.dim, *whole.model.hidden)
    scheme = code_name(p.scheme) if callable(p.scheme) else p.scheme
    if p.mode == "finetuned" and p.scheme != "sparse_jl" and not can_fine_tune(p.scheme):
        raise InputError(f"projection.scheme={scheme} is dense; add projection.mode=fixed")
    if p.mode == "finetuned" and p.batch_norm and whole.train.batch_size == 1:
        raise InputError("train.batch_size must be at least 2 with projection.batch_norm")
    if whole.model.kind == "resnet" and whole.pretrain.epochs:
        raise InputError("a ResNet cannot be pretrained; set pretrain.epochs=0")
    if p.density and p.scheme not in ("li", "srht"):
        raise InputError(f"projection.density is for li and srht, not {scheme}")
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
    # As for a script, the files beside it can be imported. They come last, and so hide nothing.
    if (folder := str(file.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    try:
        config = runpy.run_path(str(file))["get_config"]()
    except Exception as error:  # It is the user's code, and can raise anything.
        raise InputError(
            f"{path}: {type(error).__name__}: {' '.join(str(error).split())}"
        ) from None
    if not isinstance(config, ConfigDict | Mapping):
        raise InputError(f"{path}: get_config() must return a config, got {config!r}")
    return updated(config, {})


def with_flags(config: ConfigDict, argv: Sequence[str]) -> ConfigDict:
    """A copy of `config` with the `--config.FIELD=VALUE` arguments applied."""
    if not argv:
        return config
    from ml_collections import config_flags  # Slow to import, and most commands have no flags.

    options = [arg.partition("=")[0] for arg in argv if arg.startswith("--")]
    if stray := [arg for arg in options if not arg.startswith(("--config.", "--noconfig."))]:
        raise InputError(
            f"unknown option {stray[0]}; config fields are set as --config.FIELD=VALUE"
        )
    names = [option.partition(".")[2] for option in options]
    _check_names(names)
    # The flags take their types from these values. A field that takes only code takes no text.
    typed = _nested({n: "" if FIELDS[n].value is None else FIELDS[n].value for n in names})
    values, argv = flags.FlagValues(), ["rp_jax", *argv]
    config_flags.DEFINE_config_dict("config", typed, flag_values=values, sys_argv=argv)
    try:
        _, *rest = values(argv)
    except flags.Error as error:
        raise InputError(" ".join(str(error).split())) from None
    if rest:
        raise InputError(f"unexpected argument {rest[0]}")
    return updated(config, flattened(values["config"].value))

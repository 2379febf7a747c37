"""Every config field with its default and its legal values. docs/configs.md says what they mean."""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from rp_jax.auto.weighting import WEIGHTINGS
from rp_jax.projections.schemes import SCHEMES
from rp_jax.training.optimizers import LAZY, Optimizer

MAX_UNITS = 65_536
"""Of the projection and of each hidden layer."""


class _Rule(NamedTuple):
    holds: Callable[[Any], bool]
    words: str


class Field(NamedTuple):
    """One field of a config.

    Attributes:
        value: Its default, which also gives its type.
        rule: What its values must satisfy.
        follows_data: Whether its default is `None` instead. The default network then chooses it
            from the data, and any other network takes `value`.
        takes_code: Whether it may be a function or a class of the user's.
        takes_list: Whether it may be a list of values.
    """

    value: Any
    rule: _Rule
    follows_data: bool = False
    takes_code: bool = False
    takes_list: bool = False

    @property
    def default(self) -> Any:
        return None if self.follows_data else self.value


def _one_of(*choices: str) -> _Rule:
    return _Rule(lambda x: x in choices, f"one of {', '.join(choices)}")


def _between(low: float, high: float) -> _Rule:
    return _Rule(lambda x: low <= x <= high, f"between {low:,} and {high:,}")


def _is_optimizer(name: str) -> bool:
    """Whether Optax has `name`, and it runs on a learning rate and gradients alone."""
    if name in ("adam", "sgd"):  # Tracing takes a moment, and nearly every run has one of these.
        return True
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
    lambda sizes: all(type(size) is int and 1 <= size <= MAX_UNITS for size in sizes),
    f"layer sizes from 1 to {MAX_UNITS:,}, such as (256,256)",
)
_NAMES = _Rule(lambda names: all(type(name) is str for name in names), "names of columns")
_SHARES = _Rule(
    lambda shares: all(type(share) is float and 0 < share < 1 for share in shares),
    "shares of train.epochs, such as (0.5,0.75)",
)

FIELDS = {
    "seed": Field(0, _between(0, 2**31 - 1)),
    "verbose": Field(True, _ANY),
    "linear": Field("blend", _one_of("blend", "baseline", "off")),
    "data.name": Field("file", _ANY),
    "data.path": Field("", _ANY, takes_list=True),
    "data.test_path": Field("", _ANY, takes_list=True),
    "data.validation_path": Field("", _ANY, takes_list=True),
    "data.source": Field(None, _ANY, takes_code=True),
    "data.task": Field("auto", _one_of("auto", "classes", "regression")),
    "data.positive": Field("", _ANY),
    "data.labels": Field((), _NAMES),
    "data.group": Field("", _ANY),
    "data.text": Field((), _NAMES),
    "data.category": Field((), _NAMES),
    "data.number": Field((), _NAMES),
    "data.ignore": Field((), _NAMES),
    "data.mirror": Field("", _ANY),
    "data.train_days": Field(100, _COUNT),
    "synthetic.rows": Field(1_250_000, _between(10, 10**9)),
    "synthetic.features": Field(1_000_000, _COUNT),
    "synthetic.density": Field(1e-5, _UP_TO_ONE),
    "synthetic.significant": Field(0.2, _between(0, 1)),
    "synthetic.noise_mean": Field(3.1, _FINITE),
    "synthetic.noise_std": Field(1.0, _NOT_NEGATIVE),
    "synthetic.seed": Field(0, _COUNT_OR_ZERO),
    "features.weighting": Field("auto", _one_of("auto", "raw", *WEIGHTINGS)),
    "features.dropout": Field(0.3, _BELOW_ONE, follows_data=True),
    "features.label_counts": Field(True, _ANY),
    "projection.scheme": Field("sparse_jl", _one_of(*SCHEMES), takes_code=True),
    "projection.dim": Field(64, _between(1, MAX_UNITS), follows_data=True),
    "projection.nonzeros": Field(0, _between(0, 255)),
    "projection.density": Field(0.0, _between(0, 1)),
    "projection.mode": Field("finetuned", _one_of("fixed", "finetuned")),
    "projection.relu": Field(False, _ANY, follows_data=True),
    "projection.pairs": Field(0, _between(0, MAX_UNITS), follows_data=True),
    "projection.batch_norm": Field(False, _ANY),
    "projection.init_scale": Field(0.01, _POSITIVE, follows_data=True),
    "projection.optimizer": Field("adagrad", _one_of(*LAZY), follows_data=True),
    "projection.learning_rate": Field(0.1, _NOT_NEGATIVE, follows_data=True),
    "projection.l2": Field(0.0, _NOT_NEGATIVE),
    "projection.weight_decay": Field(0.0, _NOT_NEGATIVE, follows_data=True),
    "projection.update_share": Field(1.0, _between(0, 1)),
    "init.scheme": Field("he", _one_of("he", *SCHEMES), takes_code=True),
    "init.gamma": Field(0.0, _NOT_NEGATIVE),
    "init.seed": Field(-1, _between(-1, 2**31 - 1)),
    "model.kind": Field("projection", _one_of("projection", "resnet", "dbn")),
    "model.module": Field(None, _ANY, takes_code=True),
    "model.skip": Field(0.0, _between(0, 1), follows_data=True),
    "model.depth": Field(
        110,
        _Rule(lambda x: 8 <= x < 2000 and x % 6 == 2, "6N + 2, such as 14 or 110"),
    ),
    "model.drop": Field(0.5, _BELOW_ONE),
    "model.augment": Field(True, _ANY),
    "model.dtype": Field("float32", _one_of("float32", "bfloat16")),
    "model.visible": Field("gaussian", _one_of("gaussian", "binary")),
    "model.hidden": Field((256,), _SIZES, follows_data=True),
    "model.input_dropout": Field(0.0, _BELOW_ONE, follows_data=True),
    "model.hidden_dropout": Field(0.4, _BELOW_ONE, follows_data=True),
    "pretrain.epochs": Field(0, _COUNT_OR_ZERO),
    "pretrain.learning_rate": Field(1e-3, _POSITIVE),
    "pretrain.l2": Field(2e-4, _NOT_NEGATIVE),
    "train.optimizer": Field(
        "adam", _Rule(_is_optimizer, "an Optax optimizer such as sgd or adam")
    ),
    "train.learning_rate": Field(3e-4, _POSITIVE, follows_data=True),
    "train.decay": Field(1.0, _UP_TO_ONE),
    "train.rate_drops": Field((), _SHARES),
    "train.nesterov": Field(False, _ANY),
    "train.l2": Field(1e-4, _NOT_NEGATIVE, follows_data=True),
    "train.weight_decay": Field(0.0, _NOT_NEGATIVE, follows_data=True),
    "train.average": Field(0.0, _BELOW_ONE, follows_data=True),
    "train.loss": Field(None, _ANY, takes_code=True),
    "train.momentum_start": Field(0.5, _BELOW_ONE),
    "train.momentum_end": Field(0.9, _BELOW_ONE),
    "train.momentum_epochs": Field(10.0, _POSITIVE),
    "train.epochs": Field(50, _COUNT, follows_data=True),
    "train.batch_size": Field(0, _COUNT_OR_ZERO),
    "train.patience": Field(2, _COUNT_OR_ZERO, follows_data=True),
    "train.validation_share": Field(0.1, _between(0.001, 0.5), follows_data=True),
    "train.refit": Field(True, _ANY),
    "train.class_weights": Field("", _ANY),
}

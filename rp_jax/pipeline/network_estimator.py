"""From a scikit-learn estimator's arguments and data to a run of the pipeline."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from rp_jax.core.errors import InputError
from rp_jax.data import features
from rp_jax.data.dataset import Dataset, Examples
from rp_jax.data.features.schema import Schema, is_frame
from rp_jax.pipeline import frames, pickles
from rp_jax.pipeline.config import default_config, flattened, updated, validated
from rp_jax.pipeline.effects import check_effects
from rp_jax.pipeline.estimator_inputs import INPUT, checked, new_rows, seed_of
from rp_jax.pipeline.fields import FIELDS
from rp_jax.pipeline.loading import column_kinds, examples_of
from rp_jax.pipeline.training import train_model
from rp_jax.projections.schemes import can_fine_tune
from rp_jax.training import summaries
from rp_jax.training.checkpoints import Stage
from rp_jax.training.tasks import task_of

_ARGUMENT_FIELDS = {
    "n_components": "projection.dim",
    "scheme": "projection.scheme",
    "hidden_layer_sizes": "model.hidden",
    "epochs": "train.epochs",
}
_FOR_DENSE_SCHEMES: dict[str, Any] = {"projection.mode": "fixed", "projection.dim": 1000}
_DATA_FIELDS = "data.positive data.text data.category data.number data.ignore"


class NetworkEstimator(BaseEstimator):
    """What the classifier and the regressor share. They take the same arguments."""

    n_components: int | None
    scheme: Any
    config: Mapping[str, Any] | None
    random_state: Any
    verbose: bool
    _medians: np.ndarray | None = None  # for missing values, if a frame was taken as a matrix

    def _fit(self, X: Any, y: Any, task: str, rows: Mapping[str, Any], **settings: Any) -> Examples:
        """`rows` has `sample_weight`, `groups` and `validation`. Returns the rows trained on."""
        config = self._config()
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        schema, self._column_names = _schema_of(X, config), frames.column_names(X)
        X = validate_data(self, checked(X), **({"skip_check_array": True} if schema else INPUT))
        is_frame_as_matrix = self._column_names and isinstance(X, np.ndarray) and not schema
        self._medians = np.median(X, axis=0) if is_frame_as_matrix else None
        examples = examples_of(
            X, self._labels(y), "the training data", groups=rows["groups"], schema=schema
        )
        if examples.y.ndim == 2:
            examples = dataclasses.replace(examples, label_names=tuple(frames.column_names(y)))
        if schema:
            _warn_of_giveaways(schema, examples)
        counts = _checked_weights(rows["sample_weight"], len(examples.y))
        if counts is not None:
            examples, counts = examples.subset(np.flatnonzero(counts)), counts[counts > 0]
        validation = None
        if rows["validation"] is not None:
            if not isinstance(rows["validation"], tuple | list) or len(rows["validation"]) != 2:
                raise InputError("validation must be a pair (X, y)")
            new, labels = rows["validation"]
            new = self._rows_like_training(new, schema)
            labels = frames.labels_in_order(labels, frames.column_names(y), "the validation labels")
            validation = examples_of(
                new, self._labels(labels), "the validation data", schema=schema
            )
        data = Dataset(
            examples, d=None if schema else X.shape[1], validation=validation, schema=schema
        )
        posed = task_of(examples, task, config.data.positive, counts)
        outcome = train_model(config, data, posed, Stage(), counts=counts, **settings)
        self.model_: Any = outcome.model
        self.history_ = outcome.history
        self.validation_ = summaries.summary(outcome.validation, "validation")
        return examples

    def _labels(self, y: Any) -> np.ndarray:
        raise NotImplementedError

    def _rows(self, X: Any) -> Any:
        check_is_fitted(self)
        return self._rows_like_training(X, self.model_.schema)

    def _rows_like_training(self, X: Any, schema: Schema | None) -> Any:
        if schema:
            return X if is_frame(X) else frames.with_column_names(checked(X), self._column_names)
        if hasattr(self, "feature_names_in_"):
            X = frames.columns_in_order(X, self.feature_names_in_.tolist())
        if self._medians is not None:
            X = frames.with_missing_filled(X, self._medians)
        return new_rows(self, X)

    def _config(self) -> ConfigDict:
        others = flattened(self.config or {})
        if "data.positive" in others:  # A class may be a number, and the field is text.
            others["data.positive"] = str(others["data.positive"])
        fields = {"seed": seed_of(self.random_state), "verbose": bool(self.verbose)}
        if self.scheme is not None and not can_fine_tune(self.scheme):
            fields |= _FOR_DENSE_SCHEMES
        if self.random_state != 0 and "seed" in others:
            raise InputError('give random_state or config["seed"], not both')
        given = {name: f for name, f in _ARGUMENT_FIELDS.items() if getattr(self, name) is not None}
        for name, field in given.items():
            if field in others:
                raise InputError(f'give {name} or config["{field}"], not both')
            fields[field] = getattr(self, name)
        try:
            config = validated(updated(default_config(), fields | others))
        except InputError as error:
            field, _, rest = str(error).partition(" ")
            name = {f: name for name, f in given.items()}.get(field, field)
            raise InputError(f"{name} {rest}") from None
        if config.model.kind != "projection":
            raise InputError(f"model.kind={config.model.kind} is for images; use rp_jax.run")
        for name, value in others.items():
            is_source = name.startswith("data.") and name not in _DATA_FIELDS.split()
            if is_source and value != FIELDS[name].default:
                raise InputError(f"{name} has no effect on an estimator; leave it out")
        check_effects(config)
        return config

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "model_" in state:
            self.model_ = pickles.current_model(self.model_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _schema_of(X: Any, config: ConfigDict) -> Schema | None:
    """How to take the columns of a table, or `None` if `X` is taken as a matrix."""
    kinds = column_kinds(config)
    if is_frame(X) and (kinds or not frames.is_plain_matrix(X)):
        return features.infer_frame_schema(X, kinds=kinds)
    if kinds:
        raise InputError(f"data.{next(iter(kinds.values()))} names columns, and X is no data frame")
    return None


def _warn_of_giveaways(schema: Schema, examples: Examples) -> None:
    for column in features.find_giveaway_columns(schema, examples.X.source, examples.y):
        warnings.warn(
            f"column {column!r} alone gives the label away; if new rows will not have it in time, "
            "drop it from X",
            stacklevel=4,  # the caller of `fit`
        )


def _checked_weights(sample_weight: Any, n: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weight = np.asarray(sample_weight, float)
    if weight.shape != (n,) or not (np.isfinite(weight) & (weight >= 0)).all():
        raise InputError(f"sample_weight must be {n:,} finite numbers, none negative")
    if not weight.any():
        raise InputError("sample_weight is zero for every row")
    return weight

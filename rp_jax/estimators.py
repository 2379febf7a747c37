"""scikit-learn fronts for `project` and for the pipeline behind `rp-jax train`."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np
from ml_collections import ConfigDict
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from rp_jax.auto.fitting import train
from rp_jax.core.errors import InputError
from rp_jax.data.dataset import Examples
from rp_jax.data.files import as_rows
from rp_jax.data.view import View
from rp_jax.pipeline.config import default_config, flattened, updated, validated
from rp_jax.pipeline.recipes import recipe_of
from rp_jax.projections.project import project
from rp_jax.projections.schemes import SPARSE_SCHEMES, jl_dimension, scheme_named

_INPUT = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}
_FIELDS = {
    "n_components": "projection.dim",
    "scheme": "projection.scheme",
    "hidden_layer_sizes": "model.hidden",
    "epochs": "train.epochs",
}
_FOR_DENSE_SCHEMES: dict[str, Any] = {"projection.mode": "fixed", "projection.dim": 1000}


def _seed(random_state: Any) -> int:
    """An integer seeds as it does elsewhere in rp_jax."""
    if isinstance(random_state, int | np.integer) and 0 <= random_state < 2**31:
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31 - 1))


class RandomProjection(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Reduces dimension without storing a matrix. The output is dense, and float32 stays float32.

    Args:
        n_components: k. "auto" takes the Johnson-Lindenstrauss bound for the rows given to `fit`,
            or the number of features if that is less.
        scheme: "sparse_jl", "count_sketch", "li", "srht", "achlioptas" or "gaussian".
        eps: The distortion that "auto" allows.
        scheme_options: Keywords for the scheme, such as `{"nonzeros": 8}`.
        random_state: As in scikit-learn.

    Attributes:
        projection_: The `rp_jax.Projection`.
        n_components_: Its k.
    """

    def __init__(
        self,
        n_components: int | str = "auto",
        *,
        scheme: str = "sparse_jl",
        eps: float = 0.1,
        scheme_options: Mapping[str, Any] | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.scheme = scheme
        self.eps = eps
        self.scheme_options = scheme_options
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        n, d = validate_data(self, X, **_INPUT).shape
        k: Any = (
            min(d, jl_dimension(max(n, 2), self.eps))
            if self.n_components == "auto"
            else self.n_components
        )
        key = jax.random.key(_seed(self.random_state))
        scheme, options = scheme_named(self.scheme), self.scheme_options or {}
        known = list(inspect.signature(scheme).parameters)[3:]
        if not set(options) <= set(known):
            raise InputError(f"scheme_options for {self.scheme} may have {known}, got {[*options]}")
        self.projection_ = scheme(key, d, k, **options)
        self.n_components_ = self._n_features_out = self.projection_.k
        return self

    def transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(
            self, X, reset=False, ensure_all_finite=False, **_INPUT
        )  # `project` checks
        return project(self.projection_, X)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class RPClassifier(ClassifierMixin, BaseEstimator):
    """A random projection network blended with linear SVMs, as `rp-jax train` makes.

    An argument left as `None` takes the default of its config field.

    Args:
        n_components: `projection.dim`.
        scheme: `projection.scheme`. A dense scheme makes the projection fixed, with k = 1000.
        hidden_layer_sizes: `model.hidden`.
        epochs: `train.epochs`, the most to run.
        class_weight: "balanced", or a mapping from labels to weights.
        config: Any other fields by dotted name, such as `{"linear": "off"}`.
        random_state: As in scikit-learn.
        verbose: Whether to show progress.

    Attributes:
        model_: The `rp_jax.Classifier`.
        history_: The network's `curve`, a dict for each epoch, and its `best_epoch`.
        validation_: The held-out metrics of the blend, the network and the linear baseline.
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        scheme: str | None = None,
        hidden_layer_sizes: tuple[int, ...] | None = None,
        epochs: int | None = None,
        class_weight: str | Mapping[Any, float] | None = None,
        config: Mapping[str, Any] | None = None,
        random_state: Any = 0,
        verbose: bool = False,
    ) -> None:
        self.n_components = n_components
        self.scheme = scheme
        self.hidden_layer_sizes = hidden_layer_sizes
        self.epochs = epochs
        self.class_weight = class_weight
        self.config = config
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """`sample_weight` multiplies the class weights. Rows of weight zero are left out."""
        recipe = recipe_of(self._config())
        if self.class_weight is not None:
            recipe = dataclasses.replace(recipe, class_weights=self.class_weight)
        X, y = validate_data(self, X, y, **_INPUT)
        check_classification_targets(y)
        examples, weight = Examples(View(as_rows(X)), y, "the training data"), None
        if sample_weight is not None:
            weight = np.asarray(sample_weight, float)
            if weight.shape != y.shape or not (np.isfinite(weight) & (weight >= 0)).all():
                raise InputError(f"sample_weight must be {len(y):,} finite numbers, none negative")
            if not weight.any():
                raise InputError("sample_weight is zero for every row")
            examples, weight = examples.subset(np.flatnonzero(weight)), weight[weight > 0]
        self.model_, self.history_, held = train(examples, recipe, d=X.shape[1], weight=weight)
        self.classes_, self.validation_ = np.unique(examples.y), held.summary("validation")
        return self

    def _config(self) -> ConfigDict:
        others = flattened(self.config or {})
        fields = {"seed": _seed(self.random_state), "verbose": bool(self.verbose)}
        if self.scheme not in (None, *SPARSE_SCHEMES):
            fields |= _FOR_DENSE_SCHEMES
        if self.random_state != 0 and "seed" in others:
            raise InputError('give random_state or config["seed"], not both')
        given = {name: f for name, f in _FIELDS.items() if getattr(self, name) is not None}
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
        return config

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_log_proba(X).argmax(axis=1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        return np.exp(self.predict_log_proba(X))

    def predict_log_proba(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.model_.predict_log_proba(validate_data(self, X, reset=False, **_INPUT))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

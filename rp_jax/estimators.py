"""scikit-learn fronts for `project` and for the pipeline behind `rp-jax train`."""

import inspect
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np
import scipy.sparse
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    RegressorMixin,
    TransformerMixin,
)
from sklearn.utils import check_array, check_consistent_length
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from rp_jax.core.errors import InputError
from rp_jax.core.forks import check_not_forked
from rp_jax.pipeline import frames, pickles
from rp_jax.pipeline.estimator_inputs import INPUT, checked, new_rows, seed_of
from rp_jax.pipeline.network_estimator import NetworkEstimator
from rp_jax.projections.inverse import least_squares_inverse
from rp_jax.projections.project import project
from rp_jax.projections.schemes import jl_dimension, resolve_scheme


class RandomProjection(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Reduces dimension without storing a matrix. The output is dense, and float32 stays float32.

    Args:
        n_components: k. "auto" takes the Johnson-Lindenstrauss bound for the rows given to `fit`,
            or the number of features if that is less.
        scheme: "sparse_jl", "count_sketch", "li", "srht", "achlioptas", "gaussian", or your own.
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
        scheme: Any = "sparse_jl",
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
        check_not_forked()
        n, d = validate_data(self, checked(X), **INPUT).shape
        k: Any = (
            min(d, jl_dimension(max(n, 2), self.eps))
            if self.n_components == "auto"
            else self.n_components
        )
        key = jax.random.key(seed_of(self.random_state))
        scheme, options = resolve_scheme(self.scheme), self.scheme_options or {}
        known = list(inspect.signature(scheme).parameters)[3:]
        if not set(options) <= set(known):
            raise InputError(f"scheme_options for {self.scheme} may have {known}, got {[*options]}")
        self.projection_ = scheme(key, d, k, **options)
        self._fitted_scheme = self.scheme, dict(options)
        self.n_components_ = self._n_features_out = self.projection_.k
        return self

    def transform(self, X: Any) -> np.ndarray:
        """`[n, k]`. Columns of sparse rows that `fit` never saw are left out."""
        check_is_fitted(self)
        X = new_rows(self, X, ensure_all_finite=False)  # `project` checks that.
        return project(
            self.projection_,
            X if X.shape[1] <= self.n_features_in_ else X[:, : self.n_features_in_],
        )

    def inverse_transform(self, Y: Any) -> np.ndarray:
        """The shortest rows that project to `Y`, as a dense `[n, d]` array."""
        check_is_fitted(self)
        return least_squares_inverse(self.projection_, check_array(Y, **INPUT))

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the projection's arrays, and none of the names inside this package."""
        state = dict(super().__getstate__())
        if "projection_" in state:
            state["projection_"] = [np.asarray(x) for x in jax.tree.leaves(self.projection_)]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "projection_" in state:
            self._fitted_scheme, arrays = pickles.projection_parts(state)
            scheme, options = resolve_scheme(self._fitted_scheme[0]), self._fitted_scheme[1]
            d, k = self.n_features_in_, self.n_components_
            outline = jax.eval_shape(lambda: scheme(jax.random.key(0), d, k, **options))
            self.projection_ = jax.tree.unflatten(
                jax.tree.structure(outline), jax.device_put(arrays)
            )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class RPClassifier(ClassifierMixin, NetworkEstimator):
    """What `rp-jax train` makes for classes, or for several yes/no labels.

    `X` is a matrix, a data frame or a list of strings. An argument left as `None` takes the default
    of its config field.

    A frame is read as `rp-jax train` reads a table, and later frames are matched to it by column
    name. A pandas frame of numbers with none missing is taken as a matrix, unless it has at most 50
    columns and one of them holds whole numbers, which may be ids. A number that is missing later
    then counts as its column's median.

    Args:
        n_components: `projection.dim`.
        scheme: `projection.scheme`. A dense scheme makes the projection fixed, with k = 1000.
        hidden_layer_sizes: `model.hidden`.
        epochs: `train.epochs`, the most to run.
        class_weight: "balanced", or a mapping from labels to weights.
        config: Any other fields by dotted name, such as `{"data.ignore": ["id"]}`.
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
        scheme: Any = None,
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

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        validation: Any = None,
    ) -> Self:
        """Trains on the rows.

        Args:
            X: The rows.
            y: `[n]` classes, or `[n, labels]` zeros and ones with NaN for unknown.
            sample_weight: A row of weight two counts as two copies, and one of zero is left out.
            groups: Validation never parts rows that have the same value here.
            validation: `(X, y)` to choose the model by, in place of a share of these rows.
        """
        rows = {"sample_weight": sample_weight, "groups": groups, "validation": validation}
        settings = {} if self.class_weight is None else {"class_weights": self.class_weight}
        labels = self._fit(X, y, "classes", rows, **settings).y
        self.classes_ = np.unique(labels) if labels.ndim == 1 else np.arange(labels.shape[1])
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class of each row, or `[n, labels]` zeros and ones."""
        p = self.predict_proba(X)
        if self.model_.task.kind == "labels":
            return (p > 0.5).astype(int)
        return self.classes_[p.argmax(axis=1)]

    def predict_proba(self, X: Any) -> np.ndarray:
        return np.exp(self.predict_log_proba(X))

    def predict_log_proba(self, X: Any) -> np.ndarray:
        X = self._rows(X)
        return self.model_.predict_log_proba(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of rows that are right. With several labels, all the known ones must be."""
        check_is_fitted(self)
        task = self.model_.task
        if task.kind != "labels":
            return super().score(X, y, sample_weight)
        if task.names != tuple(map(str, self.classes_)):  # Training's labels had names.
            y = frames.labels_in_order(y, list(task.names), "y")
        truth, predicted = task.encode(self._labels(y), "y"), self.predict(X)
        check_consistent_length(truth, predicted, sample_weight)
        is_unknown = np.isnan(truth)
        is_scored = ~is_unknown.all(axis=1)
        if not is_scored.any():
            raise InputError("y: every label is unknown")
        is_right = ((predicted == truth) | is_unknown).all(axis=1)
        weight = None if sample_weight is None else np.asarray(sample_weight)[is_scored]
        return float(np.average(is_right[is_scored], weights=weight))

    def _labels(self, y: Any) -> np.ndarray:
        if np.ma.is_masked(y) and np.ndim(y) == 2:
            y = y.astype(float).filled(np.nan)
        y = y.toarray() if scipy.sparse.issparse(y) else y
        if np.asarray(y).shape[1:] not in ((), (1,)):
            return check_array(y, dtype=np.float32, ensure_all_finite="allow-nan", input_name="y")
        y = check_array(
            column_or_1d(checked(y), warn=True), ensure_2d=False, dtype=None, input_name="y"
        )
        check_classification_targets(y)
        return y

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


class RPRegressor(RegressorMixin, NetworkEstimator):
    """What `rp-jax train` makes for a number. Its arguments and attributes are `RPClassifier`'s."""

    def __init__(
        self,
        n_components: int | None = None,
        *,
        scheme: Any = None,
        hidden_layer_sizes: tuple[int, ...] | None = None,
        epochs: int | None = None,
        config: Mapping[str, Any] | None = None,
        random_state: Any = 0,
        verbose: bool = False,
    ) -> None:
        self.n_components = n_components
        self.scheme = scheme
        self.hidden_layer_sizes = hidden_layer_sizes
        self.epochs = epochs
        self.config = config
        self.random_state = random_state
        self.verbose = verbose

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        validation: Any = None,
    ) -> Self:
        """As `RPClassifier.fit`, for `[n]` numbers."""
        rows = {"sample_weight": sample_weight, "groups": groups, "validation": validation}
        self._fit(X, y, "regression", rows)
        return self

    def predict(self, X: Any) -> np.ndarray:
        X = self._rows(X)
        return self.model_.predict(X)

    def _labels(self, y: Any) -> np.ndarray:
        y = column_or_1d(checked(y), warn=True)
        try:
            return check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        except ValueError as error:
            raise InputError(f"y must be a finite number in every row: {error}") from None

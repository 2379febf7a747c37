"""Checking the rows and the seed that any scikit-learn estimator of ours is given."""

from typing import Any

import numpy as np
import scipy.sparse
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import validate_data

from rp_jax.core.errors import InputError
from rp_jax.core.sparse import to_checked_csr

INPUT = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}
"""The options of scikit-learn's checks on rows."""


def checked(X: Any) -> Any:
    """Refuses what scikit-learn would convert in silence, or crash on."""
    if np.ma.is_masked(X):
        raise InputError("the array has masked entries; fill them in first")
    return to_checked_csr(X) if scipy.sparse.issparse(X) and X.ndim == 2 else X


def new_rows(estimator: Any, X: Any, **options: Any) -> Any:
    """Rows for a fitted estimator. Sparse rows need not be as wide, as files rarely are."""
    X = checked(X)
    if scipy.sparse.issparse(X) and X.ndim == 2 and X.shape[1] != estimator.n_features_in_:
        return check_array(X, **INPUT, **options)
    return validate_data(estimator, X, reset=False, **INPUT, **options)


def seed_of(random_state: Any) -> int:
    """An integer seeds as it does elsewhere in rp_jax."""
    if isinstance(random_state, int | np.integer) and 0 <= random_state < 2**31:
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31 - 1))

"""Rescaling features before a model sees them."""

import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfTransformer

from rp_jax.auto.weighting import WEIGHTINGS, Statistics
from rp_jax.data.files import as_rows
from rp_jax.data.view import View
from tests.support import documents, random_rows


def test_tf_idf_agrees_with_scikit_learn_on_square_roots():
    X, y = documents(100)
    ours = Statistics(View(as_rows(X)), y, 600).weighting("tf-idf")(as_rows(X)).to_scipy(600)
    np.testing.assert_allclose(
        ours.toarray(), TfidfTransformer().fit_transform(X.sqrt()).toarray(), atol=1e-6
    )


def test_idf_bayes_weights_are_idf_times_the_log_count_ratio():
    X, y = as_rows(np.array([[1, 1, 0], [1, 1, 0], [1, 0, 1], [1, 1, 0]])), np.array([0, 0, 1, 1])
    smoothing = 10 / 9
    p, q = np.array([2, 2, 0]) + smoothing, np.array([2, 1, 1]) + smoothing
    idf = np.log(5 / np.array([5, 4, 2])) + 1
    scale = Statistics(View(X), y, 3).weighting("idf-bayes").scale
    np.testing.assert_allclose(scale, idf * np.abs(np.log(p / q)), atol=1e-6)


@pytest.mark.parametrize("name", WEIGHTINGS)
def test_weightings_survive_empty_rows_constants_and_extremes(name):
    X = as_rows(np.array([[0, 0, 0], [1e30, 5, 0], [-1e-30, 5, 0]]))
    weighting = Statistics(View(X), np.array([0, 1, 0]), 3).weighting(name)
    values = weighting(as_rows(np.array([[0, 0, 0], [3e38, 5, 7]]))).values
    assert np.isfinite(values).all()
    assert values[2] == 0  # a feature that training never saw


def test_a_zero_is_centred_like_any_other_value():
    X = np.array([[4.0, 0], [6, 1]])
    weighting = Statistics(View(as_rows(X)), np.array([0, 1]), 2).weighting("standard")
    zero, tiny = weighting(as_rows(np.array([[0, 1], [1e-9, 1]]))).to_scipy(2).toarray()
    np.testing.assert_allclose(zero, tiny, rtol=1e-6)
    assert zero[0] < 0


@pytest.mark.parametrize("name", WEIGHTINGS)
def test_weightings_keep_signs_and_give_rows_a_mean_square_length_of_one(name):
    X = as_rows(7 * random_rows(200, 40))
    weighted = Statistics(View(X), np.arange(200) % 2, 40).weighting(name)(X)
    assert (weighted.values * X.values >= 0).all()
    assert np.square(weighted.values).sum() / 200 == pytest.approx(1, abs=0.04)  # Some are empty.


@pytest.mark.parametrize("name", ["plain", "standard", "tf-idf"])
@pytest.mark.parametrize(("offset", "unit", "odd"), [(0, 1, 999999), (1.7e9, 6e5, 0)])
def test_one_odd_value_hardly_moves_the_other_rows(name, offset, unit, odd):
    X = np.random.default_rng(0).standard_normal((5000, 4))
    X[:, 0] = offset + unit * X[:, 0]
    spoiled = X.copy()
    spoiled[0, 0] = odd
    clean, moved = (
        Statistics(View(as_rows(rows)), np.arange(5000) % 2, 4).weighting(name)(as_rows(X)).values
        for rows in (X, spoiled)
    )
    assert np.linalg.norm(moved - clean) < 0.06 * np.linalg.norm(clean)

import pickle

import numpy as np
import pytest
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import rp_jax as rp
from rp_jax.estimators import RandomProjection, RPClassifier
from rp_jax.projections.schemes import SCHEMES
from tests.support import KEY, documents, random_rows


@parametrize_with_checks([RandomProjection(), RPClassifier()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_random_projection_is_project(scheme):
    X = random_rows(20, 700)
    estimator = pickle.loads(
        pickle.dumps(RandomProjection(72, scheme=scheme, random_state=0).fit(X))
    )
    np.testing.assert_array_equal(
        estimator.transform(X), rp.project(SCHEMES[scheme](KEY, 700, 72), X)
    )
    assert estimator.get_feature_names_out()[-1] == "randomprojection71"


def test_auto_takes_the_bound_and_loses_no_feature():
    estimator = RandomProjection(eps=0.5).fit(random_rows(20, 5000))
    assert estimator.n_components_ == rp.jl_dimension(20, 0.5)
    assert estimator.transform(np.eye(5000)).any(axis=1).all()


def test_grid_search_behind_a_hashing_vectorizer():
    X, y = documents(600)
    texts, labels = (
        [" ".join(f"w{j}" for j in row.indices) for row in X],
        np.array(["ham", "spam"])[y],
    )
    pipeline = make_pipeline(
        HashingVectorizer(), RPClassifier(32, hidden_layer_sizes=(16,), epochs=4)
    )
    search = GridSearchCV(pipeline, {"rpclassifier__scheme": ["sparse_jl", "srht"]}, cv=2)
    search.fit(texts, labels)
    assert search.cv_results_["mean_test_score"].min() > 0.85
    assert pickle.loads(pickle.dumps(search)).predict(["w1 w2", "w21 w22"]).tolist() == [
        "ham",
        "spam",
    ]

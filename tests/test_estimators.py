import pickle

import numpy as np
import pytest
import scipy.sparse
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import rp_jax as rp
from rp_jax.estimators import RandomProjection, RPClassifier
from rp_jax.projections.schemes import SCHEMES
from tests.support import KEY, documents, random_rows


def unreachable(estimator):
    reason = "repeated rows change the validation rows and the batches"
    return {f"check_sample_weight_equivalence_on_{x}_data": reason for x in ("dense", "sparse")}


@parametrize_with_checks([RandomProjection(), RPClassifier()], expected_failed_checks=unreachable)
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


def quick(**arguments):
    return RPClassifier(32, hidden_layer_sizes=(np.int64(16),), epochs=4, **arguments)


def test_row_weights_act_as_class_weights_and_zero_leaves_a_row_out():
    X, y = documents(600)
    by_class = quick(class_weight={0: 1, 1: 9, "absent": 2}).fit(X, y)
    more = scipy.sparse.vstack([X, X[:50]]), np.r_[y, [2] * 50], np.r_[1 + 8 * y, [0] * 50]
    by_row = quick().fit(*more)
    np.testing.assert_allclose(by_row.predict_proba(X), by_class.predict_proba(X), atol=1e-3)
    assert by_row.predict_proba(X)[:, 1].mean() > quick().fit(X, y).predict_proba(X)[:, 1].mean()
    assert by_row.validation_["baseline_validation_error"] < 0.15


@pytest.mark.parametrize(
    ("estimator", "cause"),
    [
        (RPClassifier(epochs=9, config={"train": {"epochs": 2}}), "epochs or config"),
        (RPClassifier(random_state=2, config={"seed": 1}), "not both"),
        (RPClassifier("auto"), "n_components must be of type int"),
        (RandomProjection(8, scheme_options={"density": 0.1}), "nonzeros"),
    ],
)
def test_errors_name_the_argument(estimator, cause):
    with pytest.raises(rp.InputError, match=cause):
        estimator.fit(*documents(20))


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

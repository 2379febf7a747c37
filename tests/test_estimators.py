import dataclasses
import multiprocessing
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import rp_jax as rp
from rp_jax.estimators import RandomProjection, RPClassifier, RPRegressor
from rp_jax.projections.schemes import SCHEMES
from tests.support import KEY, documents, random_rows

SHORT = {"epochs": 2, "config": {"train.refit": False}}


# The checks use many sizes of data. One small batch size lets them share compiled steps.
TINY = {
    "n_components": 4,
    "hidden_layer_sizes": (),
    "epochs": 1,
    "config": {"train.refit": False, "train.batch_size": 4},
}


@parametrize_with_checks([RandomProjection(), RPClassifier(**TINY), RPRegressor(**TINY)])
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
    return RPClassifier(32, hidden_layer_sizes=(np.int64(16),), **SHORT, **arguments)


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
        HashingVectorizer(), RPClassifier(32, hidden_layer_sizes=(16,), **SHORT)
    )
    search = GridSearchCV(pipeline, {"rpclassifier__scheme": ["sparse_jl", "srht"]}, cv=2)
    search.fit(texts, labels)
    assert search.cv_results_["mean_test_score"].min() > 0.85
    assert pickle.loads(pickle.dumps(search)).predict(["w1 w2", "w21 w22"]).tolist() == [
        "ham",
        "spam",
    ]


def table(n, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"size": rng.standard_normal(n), "city": rng.choice(["NA", "007", None], n)})
    return X, 50 + 10 * X["size"] + 30 * (X["city"] == "007")


def test_a_frame_is_matched_by_name_even_after_pickling():
    (X, y), (new, truth) = table(400, 0), table(100, 1)
    fitted = RPRegressor(**SHORT).fit(X, y)
    assert fitted.score(new, truth) > 0.95
    restored, expected = pickle.loads(pickle.dumps(fitted)), fitted.predict(new)
    recased = new[["city", "size"]].rename(columns=str.upper).assign(extra=1)
    for same in (recased, new.to_numpy(), new.to_numpy().tolist(), pa.table(new)):
        np.testing.assert_allclose(restored.predict(same), expected, rtol=1e-6)
    for other, cause in ((new[["size"]], "'city'"), (np.ones((3, 1)), "2 columns")):
        with pytest.raises(rp.InputError, match=cause):
            restored.predict(other)


def test_strings_with_several_labels_and_own_validation_rows():
    X, y = documents(600, 3)
    texts = [" ".join(f"w{j}" for j in row.indices) for row in X]
    labels = np.ma.masked_array(np.eye(3)[y], np.arange(1800).reshape(-1, 3) % 7 == 0)
    validation = pd.Series(texts[500:]), labels[500:]
    fitted = RPClassifier(**SHORT).fit(texts[:500], labels[:500], validation=validation)
    assert fitted.validation_["validation_rows"] == 100
    assert fitted.validation_["validation_auc"] > 0.9
    restored = pickle.loads(pickle.dumps(fitted))
    assert (restored.predict_proba(np.array(texts)) == fitted.predict_proba(texts)).all()
    with pytest.raises(rp.InputError, match="list of strings"):
        fitted.predict(X)


@pytest.fixture(scope="module")
def fitted():
    return quick().fit(*documents(600))


def test_a_wide_frame_of_numbers_is_a_matrix_with_names(fitted):
    X, y = documents(600)
    frame = pd.DataFrame(X.toarray()).add_prefix("x")
    from_frame = quick().fit(frame, y)
    for same in (frame, frame.iloc[:, ::-1].rename(columns=str.upper)):
        np.testing.assert_allclose(from_frame.predict_proba(same), fitted.predict_proba(X), 1e-5)
    missing = frame[:9].mask(frame[:9] == 0)  # Every column's median is zero.
    np.testing.assert_allclose(from_frame.predict_proba(missing), fitted.predict_proba(X[:9]), 1e-5)
    with pytest.raises(rp.InputError, match="no column 'x0'"):
        from_frame.predict(frame.iloc[:, 1:])


def test_only_sparse_rows_may_have_another_width(fitted):
    X = documents(20, d=300, seed=1)[0]
    padded = scipy.sparse.hstack([X, np.zeros((20, 300))])
    wider = scipy.sparse.hstack([padded, np.ones((20, 5))])
    for apply in (fitted.predict_proba, RandomProjection(8).fit(padded).transform):
        for other in (X, wider):
            np.testing.assert_allclose(apply(other), apply(padded), atol=1e-6)
        with pytest.raises(ValueError, match="300 features"):
            apply(X.toarray())


def test_masked_entries_are_refused(fitted):
    X = np.ma.masked_equal(documents(20)[0].toarray(), 1)
    for call in (fitted.predict, fitted.model_.predict, RandomProjection(8).fit):
        with pytest.raises(rp.InputError, match="masked"):
            call(X)
    with pytest.raises(rp.InputError, match="masked"):
        RPRegressor().fit(X.data, np.ma.masked_equal(np.arange(20), 3))


def test_blocks_of_outputs_are_small_however_many_classes_there_are(fitted, monkeypatch):
    X = documents(100)[0]
    expected = fitted.predict_proba(X)
    monkeypatch.setattr("rp_jax.pipeline.model._MOST_OUTPUTS", 32)
    assert max(block.by_blend["model"].size for block in fitted.model_.blocks(X)) <= 32
    np.testing.assert_allclose(fitted.predict_proba(X), expected, atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_is_told_at_once_to_use_spawn(fitted):
    def work():
        with pytest.raises(rp.InputError, match="spawn"):
            fitted.predict(documents(2)[0])

    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0


def test_inverse_transform_is_the_pseudoinverse():
    X = random_rows(5, 60)
    estimator = RandomProjection(16, random_state=0).fit(X)
    Y = estimator.transform(X)
    expected = Y @ np.linalg.pinv(estimator.transform(np.eye(60)))
    np.testing.assert_allclose(estimator.inverse_transform(Y), expected, atol=1e-3)


@pytest.mark.parametrize("dtype", ["datetime64[D]", "datetime64[ns]", "timedelta64[s]", "S2"])
def test_classes_that_json_lacks_survive_pickling(fitted, dtype):
    classes, X = np.array([7, 80]).astype(dtype), documents(20)[0]
    task = dataclasses.replace(fitted.model_.task, classes=classes)
    restored = pickle.loads(pickle.dumps(dataclasses.replace(fitted.model_, task=task)))
    np.testing.assert_array_equal(restored.predict(X), classes[fitted.predict(X)], strict=True)


def test_label_columns_are_matched_by_name_and_unknown_ones_are_not_scored():
    X, y = documents(600, 3)
    labels = pd.DataFrame(np.eye(3)[y], columns=["a", "b", "c"])
    fitted = quick().fit(X[:500], labels[:500], validation=(X[500:], labels[500:][["c", "a", "b"]]))
    assert fitted.validation_["validation_auc"] > 0.9
    truth = pd.DataFrame(fitted.predict(X[:4]), columns=labels.columns, dtype=float)
    truth.loc[0, "a"] = truth.loc[1] = np.nan
    truth.loc[2, "b"] = 1 - truth.loc[2, "b"]
    assert fitted.score(X[:4], truth[["b", "c", "a"]]) == pytest.approx(2 / 3)
    assert fitted.score(X[:4], truth.to_numpy(), [1, 9, 2, 1]) == pytest.approx(1 / 2)


def test_a_column_that_gives_the_label_away_is_named():
    y = np.arange(200) % 2
    X = pd.DataFrame({"refund": np.where(y, "paid", "none"), "size": np.sin(np.arange(200))})
    with pytest.warns(UserWarning, match="'refund' alone gives the label away") as caught:
        RPClassifier(**TINY).fit(X, y)
    assert caught[0].filename == __file__


def test_a_regressors_labels_that_are_no_numbers_are_named():
    for y in (["$1", "$2", "$3"], [1, np.nan, 2]):
        with pytest.raises(rp.InputError, match="y must be a finite number"):
            RPRegressor(**TINY).fit(np.eye(3), y)

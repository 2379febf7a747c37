import copyreg

import numpy as np
import pytest
import scipy.sparse
import scipy.special
import sklearn.metrics
from rp_jax.auto.evaluation import Evaluation
from rp_jax.auto.influence import influential
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.svm import LinearSVC

import rp_jax as rp
from rp_jax.auto import labels, svm
from rp_jax.auto.blend import fit_blend
from rp_jax.auto.fitting import train
from rp_jax.auto.weighting import WEIGHTINGS, Statistics, Weighting
from rp_jax.data.dataset import Examples
from rp_jax.data.files import as_rows
from rp_jax.data.sets.synthetic import synthetic
from rp_jax.data.view import View
from rp_jax.pipeline.recipes import recipe_of
from tests.support import documents, quick_config, random_rows


def trained(X, y, **changes):
    return train(
        Examples(View(as_rows(X)), y, "rows"), recipe_of(quick_config(**changes))
    ).classifier


@pytest.mark.parametrize("classes", [2, 3])
def test_svm_agrees_with_liblinear(classes, monkeypatch):
    monkeypatch.setattr(svm, "_TOLERANCE", 1e-4)
    X, y = documents(300, classes)
    weight = np.linspace(0.5, 2, 300)
    [w] = svm.solve(View(as_rows(X)), y, weight, d=600, classes=classes, C=[0.1, 0.01])
    ours = svm.scores(as_rows(X), w).reshape(300, 2, -1)
    for i, C in enumerate([0.1, 0.01]):
        theirs = LinearSVC(C=C, dual=False, tol=1e-8).fit(X, y, weight * 1.0).decision_function(X)
        np.testing.assert_allclose(ours[:, i], theirs.reshape(300, -1), atol=2e-3)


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


def test_blend_recovers_true_weights_and_ignores_a_useless_member():
    rng = np.random.default_rng(0)
    scores = rng.standard_normal((3, 20_000, 1))
    y = (rng.random(20_000) < scipy.special.expit(2 * scores[0] + scores[1] - 1).ravel()).astype(
        int
    )
    blend, _ = fit_blend(scores, y, np.ones(len(y)), np.ones(3))
    np.testing.assert_allclose([*blend.weights, *blend.bias], [2, 1, 0, -1], atol=0.08)


def test_metrics_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, 4000)
    p = scipy.special.expit(3 * y - 1 + rng.standard_normal(4000))
    metrics = Evaluation(y, {"model": np.log(np.c_[1 - p, p])}).metrics("model")
    negatives = np.sort(p[y == 0])[::-1]
    assert metrics == pytest.approx(
        {
            "error": 1 - sklearn.metrics.accuracy_score(y, p > 0.5),
            "loss": sklearn.metrics.log_loss(y, p),
            "auc": sklearn.metrics.roc_auc_score(y, p),
            "detection_at_1pct": np.mean(p[y == 1] > negatives[len(negatives) // 100]),
            "detection_at_0.1pct": np.mean(p[y == 1] > negatives[len(negatives) // 1000]),
        }
    )
    tied = np.clip(p.round(1), 0.01, 0.99)
    auc = Evaluation(y, {"model": np.log(np.c_[1 - tied, tied])}).metrics("model")["auc"]
    assert auc == pytest.approx(sklearn.metrics.roc_auc_score(y, tied))
    assert Evaluation(0 * y, {"model": np.log(np.c_[1 - p, p])}).metrics("model")["auc"] is None


def test_folds_are_disjoint_stratified_and_keep_rare_classes_in_training():
    y = np.repeat([0, 1, 2, 3], [80, 20, 2, 1])
    folds = labels.validation_folds(y, 0.2, 5, seed=0)
    assert sorted(np.concatenate(folds)) == list(range(102))
    for fold in folds:
        assert np.bincount(y[fold])[:2].tolist() == [16, 4]
        assert set(np.delete(y, fold)) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("y", "cause"),
    [
        ([1, 1], "only one class"),
        ([0.5, 1], "continuous"),
        ([0, np.nan], "row 1"),
        (range(200), "continuous"),
    ],
)
def test_labels_that_are_not_classes(y, cause):
    with pytest.raises(rp.InputError, match=cause):
        labels.classes_of(Examples(None, np.array(y), "rows"))


def test_class_weights():
    classes, y = np.array([-1, 1]), np.array([0, 0, 0, 1])
    for spec in ("balanced", "+1:3", {1.0: 3}):
        np.testing.assert_allclose(labels.row_weights(classes, y, spec), [2 / 3] * 3 + [2])
    for spec in ("2:1", "1:0", "even"):
        with pytest.raises(rp.InputError, match="class weights"):
            labels.row_weights(classes, y, spec)


def test_learns_three_classes_with_calibrated_probabilities_and_explains_them():
    (X, y), (new, truth) = documents(2400, 3), documents(3000, 3, seed=1)
    model = trained(X, names := np.array([7, -2, 40])[y])
    right = model.predict(new) == np.array([7, -2, 40])[truth]
    assert right.mean() > 0.96  # 3.2% of rows have no topical word
    assert abs(model.predict_proba(new).max(axis=1).mean() - right.mean()) < 0.015
    for feature in influential(model, Examples(View(as_rows(X)), names, "rows")):
        assert feature.label == [7, -2, 40][(feature.id - 1) // 20]
    wider = scipy.sparse.hstack([new[:5], np.ones((5, 3))])
    np.testing.assert_allclose(model.predict_proba(wider), model.predict_proba(new)[:5], atol=1e-5)
    assert model.predict(new[:0]).shape == (0,)


def test_the_network_solves_what_no_linear_model_can_in_any_units():
    x = np.random.default_rng(0).standard_normal((1500, 2))
    X, y = x * [1e4, 1e-3] + [2e6, -5], x[:, 0] * x[:, 1] > 0
    fields = {"train__epochs": 12, "train__learning_rate": 0.01}
    models = (trained(X[:1000], y[:1000], seed=seed, **fields) for seed in range(3))
    assert np.median([np.mean(model.predict(X[1000:]) == y[1000:]) for model in models]) > 0.92


def test_features_whose_size_is_the_signal_are_not_standardised():
    data = synthetic(
        rows=5000, features=4000, density=2.5e-3, significant=0.2, noise_mean=3, noise_std=1, seed=0
    )
    (X, y), (new, truth) = ((part.X[:].to_scipy(4000), part.y) for part in (data.train, data.test))
    reference = LinearSVC(C=0.1).fit(X, y).score(new, truth)
    assert np.mean(trained(X, y).predict(new) == truth) > reference - 0.015


def test_a_weighting_unpickles_from_the_tuple_that_saved_estimators_hold():
    weighting = copyreg.__newobj__(Weighting, np.zeros(0, "f"), np.float32([2, 3]), False)
    assert weighting(as_rows(np.ones((1, 2)))).values.tolist() == [2, 3]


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

"""What the default training learns, and that its figures are true of the model that it keeps."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.svm import LinearSVC

import rp_jax as rp
from rp_jax.auto import fitting
from rp_jax.data import view
from rp_jax.data.dataset import Dataset
from rp_jax.data.sets.synthetic import synthetic
from rp_jax.estimators import RPClassifier
from rp_jax.pipeline.influence import influential
from rp_jax.pipeline.loading import examples_of
from rp_jax.pipeline.training import train_model
from rp_jax.system import devices
from rp_jax.training.checkpoints import Stage
from rp_jax.training.tasks import task_of
from tests.support import documents, quick_config


def trained(X, y, **changes):
    rows = examples_of(X, y, "rows")
    return train_model(quick_config(**changes), Dataset(rows), task_of(rows), Stage())


def error(model, X, y):
    return np.mean(model.predict(X) != y)


def test_learns_three_classes_with_calibrated_probabilities_and_explains_them():
    (X, y), (new, truth) = documents(2400, 3), documents(3000, 3, seed=1)
    names = np.array([7, -2, 40])
    model = trained(X, names[y]).model
    wrong = error(model, new, names[truth])
    assert wrong < 0.04  # 3.2% of rows have no topical word
    assert abs(1 - model.predict_proba(new).max(axis=1).mean() - wrong) < 0.015
    for feature in influential(model, examples_of(X, names[y], "rows")):
        assert feature.label == str(names[(feature.id - 1) // 20])
    wider = scipy.sparse.hstack([new[:5], np.ones((5, 3))])
    np.testing.assert_allclose(model.predict_proba(wider), model.predict_proba(new)[:5], atol=1e-5)
    assert model.predict(new[:0]).shape == (0,)


def test_the_network_solves_what_no_linear_model_can_in_any_units():
    x = np.random.default_rng(0).standard_normal((1500, 2))
    X, y = x * [1e4, 1e-3] + [2e6, -5], x[:, 0] * x[:, 1] > 0
    model = RPClassifier(config={"train.refit": False}).fit(X[:1000], y[:1000])
    assert error(model, X[1000:], y[1000:]) < 0.08


@pytest.mark.parametrize("as_table", [False, True])
def test_rows_that_agree_by_chance_are_still_learnt(as_table):
    X = np.random.default_rng(0).integers(2, size=(600, 2))
    y = X[:, 0] ^ X[:, 1]
    X = pd.DataFrame(np.array(["no", "yes"])[X], columns=["a", "b"]) if as_table else X
    model = RPClassifier(config={"train.refit": False}).fit(X, y)
    assert error(model, X, y) == model.validation_["validation_error"] == 0


def test_features_whose_size_is_the_signal_are_not_standardised():
    data = synthetic(
        rows=5000, features=4000, density=2.5e-3, significant=0.2, noise_mean=3, noise_std=1, seed=0
    )
    (X, y), (new, truth) = ((part.X[:].to_scipy(4000), part.y) for part in (data.train, data.test))
    reference = error(LinearSVC(C=0.1).fit(X, y), new, truth)
    assert error(trained(X, y).model, new, truth) < reference + 0.015


@pytest.mark.parametrize(("offset", "unit", "odd"), [(0, 1, 999999), (1.7e9, 6e5, 0)])
def test_one_odd_value_does_not_spoil_the_model(offset, unit, odd):
    X = np.random.default_rng(0).standard_normal((2000, 5))
    y, X[:, 0] = X[:, 0] > 0, offset + unit * X[:, 0]
    X[0, 0] = odd
    outcome = trained(X[:1000], y[:1000])
    assert outcome.validation["model"].error() < 0.04
    assert error(outcome.model, X[1000:], y[1000:]) < 0.04


def test_a_refit_is_kept_only_if_it_does_as_well_as_validation_showed(monkeypatch):
    (X, y), (new, truth) = documents(600), documents(500, seed=1)
    assert trained(X, y).is_refitted
    train_linear = fitting.train_linear
    monkeypatch.setattr(
        fitting, "train_linear", lambda *a: [m._replace(w=-m.w) for m in train_linear(*a)]
    )
    outcome = trained(X, y)
    assert not outcome.is_refitted
    assert error(outcome.model, new, truth) < 0.1


def test_copies_do_not_flatter_validation():
    X, y = documents(600)
    y = np.where(np.random.default_rng(0).random(600) < 0.25, 1 - y, y)
    once, thrice = trained(X, y), trained(X[np.arange(1800) % 600], np.tile(y, 3))
    assert thrice.validation["model"].error() > 0.2
    np.testing.assert_allclose(thrice.model.predict_proba(X), once.model.predict_proba(X), 1e-4)


def test_five_positives_in_many_rows_are_validated_and_found():
    def rows(y, seed):
        ids = np.random.default_rng(seed).integers(500, size=4 * len(y))
        entries = np.ones(len(ids)), (np.arange(len(ids)) // 4, ids)
        return scipy.sparse.hstack([scipy.sparse.csr_array(entries, (len(y), 500)), np.c_[y, y, y]])

    y = 1 * (np.arange(10_000) % 2000 == 7)
    outcome = trained(rows(y, 0), y)
    assert outcome.validation["model"].metrics()["auc"] > 0.99
    assert outcome.model.predict(rows(np.ones(200), 1)).mean() > 0.9


def test_label_counts_learn_pairs_of_ids_and_validate_honestly():
    rng = np.random.default_rng(0)
    pairs = rng.integers(60, size=(300, 2))[which := rng.integers(300, size=2000)]
    X = pd.DataFrame({"user": pairs[:, 0], "app": pairs[:, 1], "hour": rng.integers(60, size=2000)})
    y = rng.integers(2, size=300)[which]
    model = RPClassifier(epochs=2, config={"train.refit": False}).fit(X[:1500], y[:1500])
    assert model.model_.ensemble.count_model is not None
    assert error(model, X[1500:], y[1500:]) < model.validation_["validation_error"] + 0.05 < 0.15


def test_ids_that_are_shifted_by_one_are_refused():
    X, y = documents(600)
    model = trained(X, y, train__refit=False).model
    with pytest.raises(rp.InputError, match="shifted by one"):
        model.predict(X[:, 1:])
    with_stray_id = scipy.sparse.hstack([np.eye(600, 1), X[:, 1:]])
    assert (model.predict(with_stray_id) == model.predict(X)).all()


def test_an_id_0_that_training_lacked_by_chance_is_no_shift():
    X, y = documents(600)
    X = X.multiply(np.arange(600) != 4).tocsr()
    model = trained(X, y, train__refit=False).model
    for row in range(20):
        new = scipy.sparse.csr_array(np.c_[1, X[row, 1:].toarray()])
        assert model.predict(new) == model.predict(X[row])


@pytest.mark.parametrize("target", ["number", "labels"])
def test_word_counts_are_weighted_by_class_only_if_there_are_classes(target):
    X, y = documents(300)
    y = y + np.linspace(0, 0.5, 300) if target == "number" else np.c_[y, 1 - y, y * np.nan]
    model = trained(X, y, linear="off", train__refit=False, train__epochs=1).model
    assert model.ensemble.network_input == "tf-idf"
    with pytest.raises(rp.InputError, match="bayes compares classes"):
        trained(X, y, features__weighting="bayes")


def test_several_devices_train_on_large_rows_that_centring_makes_longer(monkeypatch):
    monkeypatch.setattr(view, "MOST_IN_MEMORY", 100)
    monkeypatch.setattr(devices, "are_several", lambda: True)
    X = np.random.default_rng(0).standard_normal((700, 100))
    X[np.arange(700)[:, None] % 12 == np.arange(100) % 12] = 0
    quick = {"train.refit": False, "train.epochs": 1, "train.batch_size": 32}
    outcome = trained(X, X[:, 0] > 0, linear="off", features__dropout=0.0, **quick)
    assert outcome.model.ensemble.weightings["standard"].center.any()
    assert np.isfinite(outcome.validation["model"].loss())

"""The linear models, and blending them with a network."""

import itertools
import os
import signal
import threading

import numpy as np
import pytest
import scipy.special
from sklearn.linear_model import Ridge
from sklearn.svm import LinearSVC

from rp_jax.auto import svm
from rp_jax.auto.blend import fit_blend
from rp_jax.data.files import as_rows
from rp_jax.data.view import View
from rp_jax.estimators import RPClassifier
from rp_jax.training.tasks import Classes, Labels, Number
from tests.support import documents

COSTS = [0.1, 0.01]
WEIGHT = np.linspace(0.5, 2, 300, dtype=np.float32)


@pytest.fixture
def solved(monkeypatch):
    """From a task and its targets to `[n, COSTS, outputs]` scores, solved to the last digits."""
    monkeypatch.setattr(svm, "_TOLERANCE", 1e-4)
    monkeypatch.setattr(svm, "_RIDGE_TOLERANCE", 1e-4)

    def scores(X, task, targets):
        [w] = svm.solve(View(as_rows(X)), task, targets, WEIGHT, d=X.shape[1], C=COSTS)
        [alone] = svm.solve(View(as_rows(X)), task, targets, WEIGHT, d=X.shape[1], C=COSTS[:1])
        np.testing.assert_allclose(alone, w[:, : task.outputs], atol=2e-3)  # One needs no lanes.
        return svm.scores(as_rows(X), w).reshape(len(targets), len(COSTS), -1)

    return scores


def liblinear(C):
    return LinearSVC(C=C, dual=False, tol=1e-8)


@pytest.mark.parametrize("classes", [2, 3])
def test_svm_agrees_with_liblinear(classes, solved):
    X, y = documents(300, classes)
    ours = solved(X, Classes(np.arange(classes)), y)
    for i, C in enumerate(COSTS):
        theirs = liblinear(C).fit(X, y, WEIGHT).decision_function(X)
        np.testing.assert_allclose(ours[:, i], theirs.reshape(300, -1), atol=2e-3)


def test_each_label_is_solved_on_the_rows_where_it_is_known(solved):
    X, y = documents(300, 3)
    targets = np.eye(3, dtype=np.float32)[y]
    targets[np.random.default_rng(0).random(targets.shape) < 0.3] = np.nan
    ours = solved(X, Labels(tuple("abc")), targets)
    for label, column in enumerate(targets.T):
        known = ~np.isnan(column)
        theirs = liblinear(COSTS[0]).fit(X[known], column[known], WEIGHT[known])
        np.testing.assert_allclose(ours[:, 0, label], theirs.decision_function(X), atol=2e-3)


def test_ridge_agrees_with_scikit_learn(solved):
    X, y = documents(300)
    targets = (y + np.random.default_rng(0).standard_normal(300)).astype(np.float32)
    ours = solved(X, Number(0, 1), targets)
    with_bias = np.c_[X.toarray(), np.ones(300)]  # Our bias is penalised like any weight.
    for i, C in enumerate(COSTS):
        theirs = Ridge(1 / (2 * C), fit_intercept=False).fit(with_bias, targets, WEIGHT)
        np.testing.assert_allclose(ours[:, i, 0], theirs.predict(with_bias), atol=2e-3)


def test_blend_recovers_true_weights_and_ignores_a_useless_member():
    rng = np.random.default_rng(0)
    scores = rng.standard_normal((3, 20_000, 1))
    y = 1 * (rng.random(20_000) < scipy.special.expit(2 * scores[0] + scores[1] - 1).ravel())
    blend, _ = fit_blend(Classes(np.arange(2)), scores, y, np.ones(len(y)), np.ones(3))
    np.testing.assert_allclose([*blend.weights, *blend.bias], [2, 1, 0, -1], atol=0.08)


def test_ctrl_c_ends_the_solves_in_every_thread(monkeypatch):
    passes, running, give_up = itertools.count(), [], threading.Event()
    solve_together = svm._solve_together

    def never_settles(*arguments):
        # Python can miss a signal that comes just as it starts to wait, so press late, and again.
        if next(passes) % 200 == 5:
            os.kill(os.getpid(), signal.SIGINT)
        return 0 if give_up.wait(0.05) else 10**9

    def watched(*arguments):
        running.append(ended := threading.Event())
        try:
            return solve_together(*arguments)
        finally:
            ended.set()

    monkeypatch.setattr(svm, "_descend", never_settles)
    monkeypatch.setattr(svm, "_solve_together", watched)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            RPClassifier().fit(*documents(100))
        assert all(ended.wait(10) for ended in running)  # Left alone, each would take 50 s.
    finally:
        give_up.set()
        signal.signal(signal.SIGINT, before)

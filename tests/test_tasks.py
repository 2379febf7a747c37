"""Which target some labels pose, and how its rows are weighted."""

import jax.numpy as jnp
import numpy as np
import pytest

import rp_jax as rp
from rp_jax.data.dataset import Examples
from rp_jax.training.class_weights import row_weights
from rp_jax.training.tasks import UNSEEN, Classes, Labels, Number, task_of


def task_for(y, *arguments):
    return task_of(Examples(None, np.array(y), "rows"), *arguments)


@pytest.mark.parametrize(
    ("y", "asked", "kind"),
    [
        (["b", "a"], "auto", "classes"),
        ([3.0, -1.0], "auto", "classes"),
        ([3.0, 0.5], "auto", "regression"),
        ([3, 1], "regression", "regression"),
        ([[1, 0], [np.nan, 1]], "auto", "labels"),
    ],
)
def test_the_labels_decide_the_task_unless_it_is_asked_for(y, asked, kind):
    assert task_for(y, asked).kind == kind


@pytest.mark.parametrize(
    ("y", "arguments", "cause"),
    [
        ([1, 1], (), "only one class"),
        ([0.5, 1], ("classes",), "continuous"),
        ([0, np.nan], (), "row 2"),
        (range(200), (), "--task regression"),
        (["1.5", "tall"], ("regression",), "needs numbers"),
        (np.eye(2), ("regression",), "one label a row"),
        (np.full((2, 2), np.nan), (), "every label is unknown"),
        ([0, 1, 2], ("auto", "1"), "two classes"),
        ([0.5, 1], ("auto", "1"), "two classes"),
        (["ham", "spam"], ("auto", "eggs"), "eggs is not among the classes ham, spam"),
    ],
)
def test_labels_that_pose_no_task(y, arguments, cause):
    with pytest.raises(rp.InputError, match=cause):
        task_for(y, *arguments)


def test_the_rarer_class_is_detected_unless_another_is_named():
    assert task_for([-1, 1, 1]).positive == 0
    assert task_for([-1, -1, 1]).positive == 1
    assert task_for([-1, 1, 1], "auto", "+1").positive == 1


@pytest.mark.parametrize(
    ("classes", "given", "targets"),
    [
        ([-1, 1], [1.0, 0.0, -1.0, 7.0], [1, UNSEEN, 0, UNSEEN]),
        ([2, 10], ["10", "2", "x"], [1, 0, UNSEEN]),
        (["+1", "-1"], [1.0, -1.0], [0, 1]),
        ([-1, 1], ["+1", "-1", "other"], [1, 0, UNSEEN]),
        (["007", "7"], ["7", "007", "07"], [1, 0, UNSEEN]),
    ],
)
def test_a_class_is_found_whether_a_file_gives_it_as_text_or_as_a_number(classes, given, targets):
    assert Classes(np.array(classes)).encode(np.array(given), "rows").tolist() == targets


def test_numbers_come_back_in_their_own_units():
    y = 1.7e9 + np.random.default_rng(0).standard_normal(100)
    task = task_for(y)
    np.testing.assert_allclose(task.decode(task.encode(y, "rows")[:, None]), y, rtol=0, atol=1e-5)


def test_each_of_several_labels_is_yes_no_or_unknown():
    with pytest.raises(rp.InputError, match=r"row 2 has 2\.0 for label b"):
        Labels(("a", "b")).encode(np.array([[0, np.nan], [1, 2]]), "rows")


@pytest.mark.parametrize(
    ("task", "targets"),
    [
        (Classes(np.arange(2)), [0, 1]),
        (Classes(np.arange(3)), [2, 0]),
        (Number(0, 1), [0.5, -2]),
        (Labels(("a", "b")), [[1, np.nan], [0, 1]]),
    ],
)
def test_training_and_evaluation_share_a_loss_that_stays_finite(task, targets):
    outputs = 200 * np.random.default_rng(0).standard_normal((2, task.outputs))
    on_device = task.row_losses(jnp.asarray(outputs), jnp.asarray(targets))
    assert np.isfinite(on_device).all()
    np.testing.assert_allclose(on_device, task.row_losses(outputs, np.array(targets)), 1e-5, 1e-5)


def test_class_weights():
    task, targets = Classes(np.array([-1, 1])), np.array([0, 0, 0, 1])
    for asked in ("balanced", "+1:3", {1.0: 3}):
        np.testing.assert_allclose(row_weights(task, targets, asked), [2 / 3] * 3 + [2])
    for asked in ("2:1", "1:0", "even"):
        with pytest.raises(rp.InputError, match="class weights"):
            row_weights(task, targets, asked)
    with pytest.raises(rp.InputError, match="one class a row"):
        row_weights(Number(0, 1), targets, "balanced")

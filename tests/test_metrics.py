"""The metrics, against scikit-learn's."""

import json

import numpy as np
import pytest
import scipy.special
from sklearn import metrics as reference

from rp_jax.training import metrics, summaries
from rp_jax.training.metrics import Measured, measure
from rp_jax.training.tasks import UNSEEN, Classes, Labels, Number


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("positive", [0, 1])
@pytest.mark.parametrize("decimals", [0, 9], ids=["tied", "distinct"])
def test_two_classes(rng, positive, decimals):
    y, weight = rng.integers(0, 2, 4000), rng.integers(1, 4, 4000)
    logits = (3 * y - 1 + rng.standard_normal(4000)).round(decimals)
    truth, score = y == positive, logits if positive else -logits
    options = {"sample_weight": weight}
    false_rate, recall, _ = reference.roc_curve(truth, score, drop_intermediate=False, **options)
    assert measure(Classes(np.arange(2), positive), logits[:, None], y, weight).metrics() == (
        pytest.approx(
            {
                "error": 1 - reference.accuracy_score(y, logits > 0, **options),
                "loss": reference.log_loss(y, scipy.special.expit(logits), **options),
                "auc": reference.roc_auc_score(truth, score, **options),
                "average_precision": reference.average_precision_score(truth, score, **options),
                "detection_at_1pct": recall[false_rate <= 0.01].max(),
                "detection_at_0.1pct": recall[false_rate <= 0.001].max(),
            }
        )
    )


def test_many_classes_added_in_blocks(rng):
    y = rng.integers(0, 4, 900)
    logits = 2 * np.eye(4)[y] + rng.standard_normal((900, 4))
    p, measured = scipy.special.softmax(logits, axis=1), Measured(Classes(np.array(list("abcd"))))
    for rows in np.array_split(np.arange(900), 7):
        measured.add(logits[rows], y[rows], np.ones(len(rows)))
    found = measured.finish().metrics()
    assert found["loss"] == pytest.approx(reference.log_loss(y, p))
    assert found["auc"] == pytest.approx(reference.roc_auc_score(np.eye(4)[y], p, average="micro"))
    precision, recall, _, rows = reference.precision_recall_fscore_support(
        y, p.argmax(axis=1), average=None
    )
    ours = [list(of_class.values()) for of_class in measured.by_class().values()]
    np.testing.assert_allclose(ours, np.c_[rows, precision, recall])
    assert (measured.confusion() == reference.confusion_matrix(y, p.argmax(axis=1))).all()


def test_a_sample_gives_about_the_same_auc_when_there_are_too_many_outputs(rng, monkeypatch):
    y = np.arange(8000) % 4
    arguments = Classes(np.arange(4)), np.eye(4)[y] + rng.standard_normal((8000, 4)), y
    exact = measure(*arguments).metrics()["auc"]
    monkeypatch.setattr(metrics, "_MOST_RANKED", 8000)
    assert measure(*arguments).metrics()["auc"] == pytest.approx(exact, abs=0.02)


def test_a_number(rng):
    y = 50 + 7 * rng.standard_normal(500)
    predicted, task = y + rng.standard_normal(500), Number(48, 6)
    outputs = task.encode(predicted, "rows")[:, None]
    found = measure(task, outputs, task.encode(y, "rows")).metrics()
    assert found.pop("error") is None
    assert found == pytest.approx(
        {
            "loss": reference.mean_squared_error(y, predicted),
            "rmse": reference.root_mean_squared_error(y, predicted),
            "mae": reference.mean_absolute_error(y, predicted),
            "r2": reference.r2_score(y, predicted),
        },
        rel=1e-5,
    )


def test_several_labels_of_which_some_are_unknown(rng):
    y = rng.integers(0, 2, (600, 3)).astype(np.float32)
    logits = 2 * y - 1 + rng.standard_normal(y.shape)
    y[rng.random(y.shape) < 0.3] = np.nan
    known = ~np.isnan(y)
    each = [(y[known[:, j], j], logits[known[:, j], j]) for j in range(3)]
    assert measure(Labels(tuple("abc")), logits, y).metrics() == pytest.approx(
        {
            "error": np.mean((logits > 0)[known] != y[known]),
            "loss": reference.log_loss(y[known], scipy.special.expit(logits[known])),
            "auc": np.mean([reference.roc_auc_score(*pair) for pair in each]),
            "average_precision": np.mean([reference.average_precision_score(*p) for p in each]),
        }
    )


@pytest.mark.parametrize("outputs", [[[9.0], [9.0]], [[0, 9.0, 0], [0, 9.0, 0]]])
def test_a_class_that_training_lacked_is_an_error_and_has_no_loss(outputs):
    task = Classes(np.arange(max(2, len(outputs[0]))))
    measured = measure(task, np.array(outputs), np.array([1, UNSEEN]))
    assert measured.error() == measured.by_class()["1"]["precision"] == 0.5
    assert measured.loss() < 1e-3


@pytest.mark.parametrize(
    ("task", "targets", "absent"),
    [
        (Classes(np.arange(2)), [0, 0], "auc"),
        (Number(0, 1), [1.0, 1.0], "r2"),
        (Labels(("a", "b")), np.full((2, 2), np.nan), "loss"),
    ],
)
def test_a_metric_that_the_rows_cannot_give_is_null(task, targets, absent):
    measured = measure(task, np.zeros((2, task.outputs)), np.array(targets))
    fields = json.loads(json.dumps(summaries.summary({"model": measured}, "test"), allow_nan=False))
    assert fields[f"test_{absent}"] is None
    assert "-" in summaries.overall_table(fields, "test")[1]

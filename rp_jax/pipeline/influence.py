"""Which features a model leans on."""

from typing import Any, NamedTuple

import numpy as np

from rp_jax.core.sparse import Csr
from rp_jax.cpu.selection import keep_entries, take_rows
from rp_jax.data.dataset import Examples
from rp_jax.data.ids import distinct_ids
from rp_jax.pipeline.model import Classifier, Model
from rp_jax.training.tasks import Classes

_SAMPLE_ROWS, _SAMPLE_NONZEROS = 5000, 10**6
_TRIED_ROWS, _TRIED_NONZEROS = 32, 3000  # for each feature


class Influence(NamedTuple):
    """What a feature does in the rows that have it.

    Attributes:
        id: As written.
        share: Of the training rows that have it.
        label: The class or label that it speaks for most, or "higher" or "lower" for a number.
        effect: The mean rise that it causes in those log-odds, or the mean change in the number.
    """

    id: int
    share: float
    label: str
    effect: float


def influential(model: Model, train: Examples, *, count: int = 20) -> list[Influence]:
    """The features with the largest share times effect, found by taking them out of sampled rows.

    That treats every member of the model alike. Only features that go with the labels are tried.
    """
    size = max(200, min(_SAMPLE_ROWS, _SAMPLE_NONZEROS * len(train.y) // train.X.nnz))
    chosen = np.random.default_rng(0).permutation(len(train.y))[:size]
    sample = train.X[chosen]
    ids, numbers = distinct_ids(sample.ids)
    if not len(ids):
        return []
    by_feature = sample._replace(ids=numbers).to_scipy(len(ids)).tocsc().astype(float)
    truth = model.task.as_columns(model.task.encode(train.y[chosen], train.name))
    features = np.argsort(-_association(by_feature, truth), kind="stable")[: 4 * count]

    having = [by_feature.indices[by_feature.indptr[j] : by_feature.indptr[j + 1]] for j in features]
    most = max(1, min(_TRIED_ROWS, _TRIED_NONZEROS * sample.n // sample.nnz))
    owner = np.repeat(np.arange(len(features)), [len(rows[:most]) for rows in having])
    X = take_rows(sample, np.concatenate([rows[:most] for rows in having]))
    without = keep_entries(X, X.ids != np.repeat(ids[features][owner], np.diff(X.indptr)))
    both, names = _readable_outputs(model, Csr.concatenate([X, without]))
    change = both[: X.n] - both[X.n :]

    found = []
    for i, rows in enumerate(having):
        effects = change[owner == i].mean(axis=0)
        label, share = str(names[effects.argmax()]), len(rows) / sample.n
        found.append(Influence(int(ids[features[i]]), share, label, float(effects.max())))
    return sorted(found, key=lambda feature: -feature.share * feature.effect)[:count]


def _association(X: Any, truth: np.ndarray) -> np.ndarray:
    """For each column of a CSC matrix, how much it varies with any column of `truth`."""
    known = np.sum(~np.isnan(truth), axis=0)
    centred = np.nan_to_num(truth - np.nansum(truth, axis=0) / np.maximum(known, 1))
    size = np.sqrt(np.asarray(X.power(2).sum(axis=0)).ravel() / np.diff(X.indptr))
    pieces = np.array_split(centred, 1 + centred.shape[1] // 32, axis=1)
    return sum(np.abs(X.T @ piece).sum(axis=1) for piece in pieces) / np.maximum(size, 1e-30)


def _readable_outputs(model: Model, X: Csr) -> tuple[np.ndarray, list[str]]:
    """`[n, names]` numbers that rise when a row speaks for that name, and the names."""
    if not isinstance(model, Classifier):
        numbers = model.predict(X)
        return np.c_[numbers, -numbers], ["higher", "lower"]
    log_p = model.predict_log_proba(X)
    if isinstance(model.task, Classes):
        log_odds = (log_p - log_p.mean(axis=1, keepdims=True)) / (1 - 1 / log_p.shape[1])
    else:
        log_odds = log_p - np.log(-np.expm1(np.minimum(log_p, -1e-12)))
    return log_odds, model.classes.tolist()

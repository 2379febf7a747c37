"""Which features a classifier leans on."""

from typing import Any, NamedTuple

import numpy as np

from rp_jax.auto.labels import class_indices
from rp_jax.auto.model import Classifier
from rp_jax.core.sparse import Csr
from rp_jax.cpu.selection import keep_entries, take_rows
from rp_jax.data.dataset import Examples


class Influence(NamedTuple):
    """What a feature does in the rows that have it.

    Attributes:
        id: As written.
        share: Of the training rows that have it.
        label: The class that it speaks for most.
        effect: The mean rise that it causes in that class's log-odds.
    """

    id: int
    share: float
    label: Any
    effect: float


def influential(model: Classifier, train: Examples, *, count: int = 20) -> list[Influence]:
    """The features with the largest share × effect, found by taking them out of sampled rows.

    That treats the whole blend alike. Only the features that differ most between classes are tried.
    """
    rng = np.random.default_rng(0)
    rows = rng.permutation(n := len(train.y))[: max(200, min(5000, 10**6 * n // train.X.nnz))]
    sample, y = train.X[rows], class_indices(model.classes, train.y[rows], train.name)
    by_feature = model.vocabulary.encode(sample).to_scipy(len(model.vocabulary)).tocsc()
    present = np.flatnonzero(np.diff(by_feature.indptr))
    Z = by_feature[:, present].astype(float)
    size = np.sqrt(np.asarray(Z.power(2).sum(axis=0)).ravel() / np.diff(Z.indptr))
    gaps = np.zeros(len(present))
    for label in np.unique(y):
        gaps += np.abs(Z.T @ ((y == label) - np.mean(y == label))) / size
    features = present[np.argsort(-gaps, kind="stable")[: 4 * count]]
    having = [by_feature.indices[by_feature.indptr[j] : by_feature.indptr[j + 1]] for j in features]
    if not having:
        return []
    tried = [rows[: max(1, min(32, 10**4 * sample.n // sample.nnz))] for rows in having]
    owner = np.repeat(np.arange(len(features)), [len(rows) for rows in tried])
    ids = model.vocabulary.ids[features]
    X: Csr = take_rows(sample, np.concatenate(tried))
    without = keep_entries(X, X.ids != np.repeat(ids[owner], np.diff(X.indptr)))
    change = model.predict_log_proba(X) - model.predict_log_proba(without)
    change = (change - change.mean(axis=1, keepdims=True)) / (1 - 1 / len(model.classes))
    found = []
    for i, rows in enumerate(having):
        effects = change[owner == i].mean(axis=0)
        label = model.classes[effects.argmax()]
        found.append(Influence(int(ids[i]), len(rows) / sample.n, label, float(effects.max())))
    return sorted(found, key=lambda feature: -feature.share * feature.effect)[:count]

"""How good a classifier is on labelled rows."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from rp_jax.auto.labels import class_indices
from rp_jax.auto.model import Predictor

TITLES = {"model": "model", "network": "network alone", "baseline": "linear baseline"}

_FALSE_POSITIVE_RATES = {"detection_at_1pct": 0.01, "detection_at_0.1pct": 0.001}
_COLUMNS = {
    "error": ("error", ".2%"),
    "loss": ("log loss", ".4f"),
    "auc": ("AUC", ".4f"),
    "detection_at_1pct": ("detected at 1% FP", ".1%"),
    "detection_at_0.1pct": ("at 0.1% FP", ".1%"),
}


class Evaluation(NamedTuple):
    """Class indices, each blend's `[n, classes]` log-probabilities, and the share of unseen ids."""

    y: np.ndarray
    log_p: dict[str, np.ndarray]
    unseen_share: float = 0.0

    def roc(self, blend: str) -> tuple[np.ndarray, np.ndarray] | None:
        """False and true positive rates for the last class, or with more than two, pooled."""
        log_p = self.log_p[blend]
        if log_p.shape[1] == 2:
            truth, score = self.y == 1, log_p[:, 1] - log_p[:, 0]
        else:
            truth, score = (self.y[:, None] == np.arange(log_p.shape[1])).ravel(), log_p.ravel()
        if truth.all() or not truth.any():
            return None
        # Not scikit-learn's, whose import would be a third of `rp-jax evaluate` on a small file.
        order = np.argsort(-score)
        ends = np.r_[np.diff(score[order]) != 0, True]  # of runs of tied scores
        false, true = (np.r_[0, np.cumsum(t[order])[ends]] for t in (~truth, truth))
        return false / false[-1], true / true[-1]

    def metrics(self, blend: str) -> dict[str, float | None]:
        """Error, log loss, AUC and detection rates. The last three need both classes."""
        log_p, roc = self.log_p[blend], self.roc(blend)
        return {
            "error": float(np.mean(log_p.argmax(axis=1) != self.y)),
            "loss": -float(log_p[np.arange(len(self.y)), self.y].mean()),
            "auc": float(np.trapezoid(roc[1], roc[0])) if roc else None,
        } | {
            name: float(roc[1][roc[0] <= rate].max()) if roc else None
            for name, rate in _FALSE_POSITIVE_RATES.items()
        }

    def summary(self, part: str) -> dict[str, Any]:
        """Every blend's metrics as in results.json: `test_error`, `baseline_test_error`, ..."""
        return {f"{part}_rows": len(self.y)} | {
            _field(blend, part, name): value
            for blend in self.log_p
            for name, value in self.metrics(blend).items()
        }

    def confusion(self) -> np.ndarray:
        """`[true, predicted]` counts."""
        log_p = self.log_p["model"]
        size = log_p.shape[1]
        return np.bincount(self.y * size + log_p.argmax(axis=1), minlength=size**2).reshape(
            size, size
        )


def _field(blend: str, part: str, metric: str) -> str:
    return f"{part}_{metric}" if blend == "model" else f"{blend}_{part}_{metric}"


def table(summary: dict[str, Any], part: str) -> list[list[str]]:
    """A summary for people to read: a header, then a row for each blend."""
    rows = [["", *(title for title, _ in _COLUMNS.values())]]
    for blend, title in TITLES.items():
        if _field(blend, part, "error") in summary:
            cells = ((summary[_field(blend, part, m)], form) for m, (_, form) in _COLUMNS.items())
            rows.append([title, *("-" if x is None else format(x, form) for x, form in cells)])
    return rows


def evaluate(model: Predictor, blocks: Iterable[tuple[Any, ...]], name: str) -> Evaluation:
    """Scores labelled rows a block at a time. `name` is for errors."""
    ys, parts, rows, unseen, nnz = [], [], 0, 0, 0
    for X, y, *_ in blocks:
        ys.append(class_indices(model.classes, y, name, rows))
        scores = model.scores(X)
        parts.append(scores.values)
        rows, unseen, nnz = rows + len(y), unseen + scores.unseen, nnz + getattr(X, "nnz", 0)
    values = np.concatenate(parts, axis=1)
    log_p = {name: blend.log_probabilities(values) for name, blend in model.blends.items()}
    return Evaluation(np.concatenate(ys), log_p, unseen / max(nnz, 1))

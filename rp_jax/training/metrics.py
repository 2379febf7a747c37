"""How good a model's outputs are, for each kind of task."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from rp_jax.training.tasks import UNSEEN, Classes, Labels, Number, Task

_FALSE_POSITIVE_RATES = {"detection_at_1pct": 0.01, "detection_at_0.1pct": 0.001}
_MOST_RANKED = 1 << 22  # outputs; with many classes and rows, AUC and its like take a sample


class Ranking(NamedTuple):
    """The counts of false and true positives as a threshold falls through the distinct scores."""

    false: np.ndarray
    true: np.ndarray

    @classmethod
    def of(cls, truth: np.ndarray, score: np.ndarray, weight: np.ndarray) -> "Ranking | None":
        """`None` unless both answers occur. scikit-learn has this too, but is slow to import."""
        if truth.all() or not truth.any():
            return None
        order = np.argsort(-score)
        is_last_of_tie = np.r_[np.diff(score[order]) != 0, True]
        false, true = (np.cumsum((t * weight)[order], dtype=float) for t in (~truth, truth))
        return cls(np.r_[0, false[is_last_of_tie]], np.r_[0, true[is_last_of_tie]])

    def roc(self) -> tuple[np.ndarray, np.ndarray]:
        return self.false / self.false[-1], self.true / self.true[-1]

    def metrics(self) -> dict[str, float]:
        false_rate, recall = self.roc()
        precision = self.true[1:] / (self.true + self.false)[1:]
        return {
            "auc": float(np.trapezoid(recall, false_rate)),
            "average_precision": float(np.diff(recall) @ precision),
            **{n: float(recall[false_rate <= r].max()) for n, r in _FALSE_POSITIVE_RATES.items()},
        }


class Measured:
    """One predictor's results on some rows, which are added a block at a time.

    Attributes:
        targets: Of all rows.
        weight: How many rows each stands for.
        losses: Each row's.
        decisions: Each row's predicted class, or for other tasks its outputs.
    """

    def __init__(self, task: Task) -> None:
        self.task = task
        self._blocks: list[tuple[np.ndarray, ...]] = []
        self._ranked: list[tuple[np.ndarray, np.ndarray]] = []  # rows and their outputs
        self._rows, self._share = 0, 1.0

    def add(self, outputs: np.ndarray, targets: np.ndarray, weight: np.ndarray) -> None:
        task, decisions = self.task, outputs
        if isinstance(task, Classes):
            decisions = outputs.argmax(axis=1) if outputs.shape[1] > 1 else 1 * (outputs[:, 0] > 0)
            self._keep_for_ranking(outputs)
        losses = task.row_losses(outputs.astype(float), targets)
        self._blocks.append((targets, weight, losses, decisions))
        self._rows += len(targets)

    def finish(self) -> "Measured":
        columns = map(np.concatenate, zip(*self._blocks, strict=True))
        self.targets, self.weight, self.losses, self.decisions = columns
        self._blocks = []
        return self

    def _keep_for_ranking(self, outputs: np.ndarray) -> None:
        self._ranked.append((self._rows + np.arange(len(outputs)), outputs))
        if outputs.shape[1] > 2:
            total = (self._rows + len(outputs)) * outputs.shape[1]
            while total * self._share > _MOST_RANKED:
                self._share /= 2
            # Multiples of the golden ratio spread evenly, whatever order the classes come in.
            chosen = [rows * 0.6180339887498949 % 1 < self._share for rows, _ in self._ranked]
            self._ranked = [(r[c], z[c]) for (r, z), c in zip(self._ranked, chosen, strict=True)]

    def ranking(self) -> Ranking | None:
        """For the positive class. With more classes, or several labels, all are pooled."""
        task = self.task
        if isinstance(task, Labels):
            is_known = ~np.isnan(self.targets)
            weight = np.broadcast_to(self.weight[:, None], is_known.shape)[is_known]
            return Ranking.of(self.targets[is_known] == 1, self.decisions[is_known], weight)
        if not isinstance(task, Classes):
            return None
        rows, outputs = map(np.concatenate, zip(*self._ranked, strict=True))
        log_p, targets = task.log_probabilities(outputs), self.targets[rows]
        if len(task.classes) == 2:
            log_odds = log_p[:, task.positive] - log_p[:, 1 - task.positive]
            return Ranking.of(targets == task.positive, log_odds, self.weight[rows])
        truth = targets[:, None] == np.arange(len(task.classes))
        return Ranking.of(truth.ravel(), log_p.ravel(), self.weight[rows].repeat(truth.shape[1]))

    def error(self) -> float | None:
        """The share of wrong classes, or of wrong answers among the known labels."""
        if isinstance(self.task, Classes):
            return self._mean(self.decisions != self.targets)
        if isinstance(self.task, Labels):
            is_wrong = ~np.isnan(self.targets) & (self.targets != (self.decisions > 0))
            return self._mean_over_known(is_wrong.sum(axis=1))
        return None

    def loss(self) -> float | None:
        """The log loss over the known classes or labels, or the mean squared error."""
        if isinstance(self.task, Number):
            return 2 * self._mean(self.losses) * self.task.scale**2
        if isinstance(self.task, Labels):
            return self._mean_over_known(self.losses)
        is_seen = self.targets != UNSEEN
        return self._mean(is_seen * self.losses) / self._mean(is_seen) if is_seen.any() else None

    def metrics(self) -> dict[str, float | None]:
        """A metric that these rows cannot give, such as AUC with one class, is `None`."""
        found = {"error": self.error(), "loss": self.loss()}
        if isinstance(self.task, Number):
            errors = self.decisions[:, 0].astype(float) - self.targets
            variance = self._mean((self.targets - self._mean(self.targets)) ** 2)
            return found | {
                "rmse": self.task.scale * self._mean(errors**2) ** 0.5,
                "mae": self.task.scale * self._mean(np.abs(errors)),
                "r2": 1 - self._mean(errors**2) / variance if variance > 1e-12 else None,
            }
        names = ["auc", "average_precision"]
        if isinstance(self.task, Labels):
            each = [row for row in self.by_class().values() if row["auc"] is not None]
            return found | {
                n: float(np.mean([r[n] for r in each])) if each else None for n in names
            }
        ranking = self.ranking()
        return found | (
            ranking.metrics() if ranking else dict.fromkeys([*names, *_FALSE_POSITIVE_RATES])
        )

    def confusion(self) -> np.ndarray:
        """`[true, predicted]` counts of the classes that training had."""
        assert isinstance(self.task, Classes)
        size, is_seen = len(self.task.classes), self.targets != UNSEEN
        cells = (self.targets * size + self.decisions)[is_seen]
        return np.bincount(cells, self.weight[is_seen], size**2).reshape(size, size)

    def by_class(self) -> dict[str, dict[str, Any]]:
        """The rows, precision and recall of each class or label. A label also has its AUC."""
        if isinstance(self.task, Classes):
            confusion = self.confusion()
            predicted = np.bincount(self.decisions, self.weight, len(confusion))
            counts = zip(confusion.diagonal(), predicted, confusion.sum(axis=1), strict=True)
            return dict(zip(map(str, self.task.classes), map(_rates, counts), strict=True))
        found = {}
        for column, name in enumerate(self.task.names if isinstance(self.task, Labels) else ()):
            is_known = ~np.isnan(self.targets[:, column])
            truth, score = self.targets[is_known, column] == 1, self.decisions[is_known, column]
            weight = self.weight[is_known]
            ranking = Ranking.of(truth, score, weight)
            ranked = ranking.metrics() if ranking else {}
            found[name] = _rates(weight @ x for x in (truth & (score > 0), score > 0, truth))
            found[name] |= {metric: ranked.get(metric) for metric in ("auc", "average_precision")}
        return found

    def _mean(self, values: np.ndarray) -> float:
        return float(np.average(values.astype(float), weights=self.weight))

    def _mean_over_known(self, sums: np.ndarray) -> float | None:
        known = self._mean(np.sum(~np.isnan(self.targets), axis=1))
        return self._mean(sums) / known if known else None


def _rates(counts: Iterable[float]) -> dict[str, Any]:
    right, predicted, actual = map(float, counts)
    return {
        "rows": round(actual),
        "precision": right / predicted if predicted else None,
        "recall": right / actual if actual else None,
    }


def measure(
    task: Task, outputs: np.ndarray, targets: np.ndarray, weight: np.ndarray | None = None
) -> Measured:
    """The results of `[n, outputs]` that are all in memory."""
    measured = Measured(task)
    measured.add(outputs, targets, np.ones(len(targets)) if weight is None else weight)
    return measured.finish()

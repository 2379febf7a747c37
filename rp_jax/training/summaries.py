"""Measured results as the fields of results.json, and as tables for people to read."""

from typing import Any

import numpy as np

from rp_jax.training.metrics import Measured
from rp_jax.training.tasks import UNSEEN, Classes, Number

TITLES = {"model": "model", "network": "network alone", "baseline": "linear baseline"}

_COLUMNS = {
    "error": ("error", ".2%"),
    "loss": ("log loss", ".4f"),
    "rmse": ("root mean squared error", ".4g"),
    "mae": ("mean absolute error", ".4g"),
    "r2": ("R²", ".4f"),
    "auc": ("AUC", ".4f"),
    "average_precision": ("average precision", ".4f"),
    "detection_at_1pct": ("detected at 1% FP", ".1%"),
    "detection_at_0.1pct": ("at 0.1% FP", ".1%"),
}


def summary(results: dict[str, Measured], part: str) -> dict[str, Any]:
    """The metrics as results.json names them: `test_error`, `baseline_test_error` and so on."""
    model = results["model"]
    fields: dict[str, Any] = {f"{part}_rows": round(float(model.weight.sum()))}
    for who, measured in results.items():
        fields |= {_field(who, part, name): x for name, x in measured.metrics().items()}
    if isinstance(model.task, Classes):
        fields[f"{part}_unseen_label_rows"] = int(np.sum(model.targets == UNSEEN))
        if len(model.task.classes) == 2:
            fields["positive_class"] = str(model.task.classes[model.task.positive])
    if not isinstance(model.task, Number):
        fields[f"{part}_by_class"] = model.by_class()
    return fields


def _field(who: str, part: str, metric: str) -> str:
    return f"{part}_{metric}" if who == "model" else f"{who}_{part}_{metric}"


def overall_table(fields: dict[str, Any], part: str) -> list[list[str]]:
    """A `summary` for people to read: a header, then a row for each predictor."""
    columns = {name: column for name, column in _COLUMNS.items() if f"{part}_{name}" in fields}
    if "rmse" in columns:
        del columns["error"]
        columns["loss"] = "mean squared error", ".4g"
    rows = [["", *(title for title, _ in columns.values())]]
    for who, title in TITLES.items():
        if _field(who, part, "loss") in fields:
            cells = (_cell(fields[_field(who, part, n)], form) for n, (_, form) in columns.items())
            rows.append([title, *cells])
    return rows


def class_table(fields: dict[str, Any], part: str) -> list[list[str]]:
    """The same for each class or label. It is empty for regression."""
    forms = {"rows": ",", "precision": ".1%", "recall": ".1%"}
    by_class = fields.get(f"{part}_by_class", {})
    rows = [
        [name, *(_cell(x, forms.get(metric, ".4f")) for metric, x in metrics.items())]
        for name, metrics in by_class.items()
    ]
    header = [_COLUMNS.get(m, [m])[0] for m in next(iter(by_class.values()), ())]
    if "AUC" in header:  # Only yes/no labels have one each. Their rows are those with a yes.
        return [["label", "yes rows", *header[1:]], *rows]
    return [["class", *header], *rows] if rows else []


def _cell(value: float | None, form: str) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if form.endswith("g") and 1e4 <= value < 1e15 else format(value, form)

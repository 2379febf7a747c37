"""The self-contained HTML report of a run."""

import base64
import importlib.resources
import io
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from rp_jax.data.dataset import Examples
from rp_jax.data.readers import tables
from rp_jax.data.readers.opening import Paths, part_files
from rp_jax.pipeline.influence import influential
from rp_jax.pipeline.training import Outcome
from rp_jax.training import summaries
from rp_jax.training.loop import History
from rp_jax.training.metrics import Measured
from rp_jax.training.tasks import Classes, Number

_MOST_POINTS = 1000
_MOST_CLASSES_SHOWN = 25


def _image(figure: Figure) -> str:
    """A data address for an `<img>`."""
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _learning_curves(history: History) -> str:
    column = {name: [row[name] for row in history.curve] for name in history.curve[0]}
    titles = {"train_loss": "training loss, with dropout", "validation_loss": "validation loss"}
    figure = Figure((9, 3.2))
    figure.subplots_adjust(0.08, 0.16, 0.99, 0.96, wspace=0.25)
    for axes, (name, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        axes.plot(column["epoch"], column[name], ".-")
        axes.axvline(history.best_epoch, color="black", linestyle=":")
        axes.set(xlabel="epoch", ylabel=title)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return _image(figure)


def _square_figure() -> tuple[Figure, Any]:
    figure = Figure((5, 3.6))
    figure.subplots_adjust(0.16, 0.14, 0.95, 0.96)
    return figure, figure.subplots()


def _roc(results: dict[str, Measured]) -> str | None:
    figure, axes = _square_figure()
    for blend, measured in results.items():
        if (ranking := measured.ranking()) is None:
            return None
        false, true = ranking.roc()
        rates = np.geomspace(max(1e-4, false[false > 0].min() / 2), 1, 300)
        heights = true[false.searchsorted(rates, "right") - 1]
        axes.semilogx(rates, heights, label=summaries.TITLES[blend])
    axes.set(xlabel="false positive rate", ylabel="true positive rate", ylim=(0, 1.01))
    axes.minorticks_off()
    axes.xaxis.set_major_formatter(lambda x, _: f"{100 * x:g}%")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False, loc="lower right")
    return _image(figure)


def _predicted_against_true(task: Number, measured: Measured) -> str:
    rows = slice(None, None, 1 + len(measured.targets) // _MOST_POINTS)
    true = task.decode(measured.targets[rows, None])
    predicted = task.decode(measured.decisions[rows])
    figure, axes = _square_figure()
    axes.plot(true, predicted, ".", alpha=0.4)
    axes.axline((task.center, task.center), slope=1, color="black", linestyle=":")
    axes.set(xlabel="label", ylabel="prediction")
    return _image(figure)


def _confusion(task: Classes, measured: Measured) -> dict[str, list[Any]]:
    """Among the classes with the most mistakes."""
    counts = measured.confusion().round().astype(int)
    mistakes = counts.sum(axis=0) + counts.sum(axis=1) - 2 * counts.diagonal()
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:_MOST_CLASSES_SHOWN])
    return {"labels": task.classes[shown].tolist(), "rows": counts[np.ix_(shown, shown)].tolist()}


def page(
    outcome: Outcome,
    train: Examples,
    paths: Paths,
    results: dict[str, Measured],
    fields: dict[str, Any],
    part: str,
) -> str:
    """The report.

    Args:
        outcome: What training gave.
        train: The training rows.
        paths: Their files, in which the names of a table's features are looked up.
        results: For the rows to report on.
        fields: The contents of results.json.
        part: Whether those are the "test" or the "validation" rows.
    """
    model, task = outcome.model, outcome.model.task
    features, names = influential(model, train), {}
    if model.schema and paths:
        names = tables.feature_names(part_files(paths), model.schema, [f.id for f in features])
    source = importlib.resources.files("rp_jax.pipeline").joinpath("report.html").read_text("utf-8")
    return jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined).render(
        model=model,
        train=train,
        part=part,
        fields=fields,
        overall=summaries.overall_table(fields, part),
        by_class=summaries.class_table(fields, part),
        curves=_learning_curves(outcome.history),
        roc=None if isinstance(task, Number) else _roc(results),
        scatter=isinstance(task, Number) and _predicted_against_true(task, results["model"]),
        confusion=isinstance(task, Classes) and _confusion(task, results["model"]),
        features=features,
        names=names,
    )

"""The self-contained HTML report of a run."""

import base64
import importlib.resources
import io

import jinja2
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from rp_jax.auto.evaluation import TITLES, Evaluation, table
from rp_jax.auto.influence import Influence
from rp_jax.auto.model import Classifier
from rp_jax.data.dataset import Examples
from rp_jax.training.loop import History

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
    figure = Figure((9, 3.2))
    figure.subplots_adjust(0.08, 0.16, 0.99, 0.96, wspace=0.25)
    loss, error = figure.subplots(1, 2)
    column = {name: [row[name] for row in history.curve] for name in history.curve[0]}
    loss.plot(
        column["epoch"], column["train_loss"], ".-", color="C7", label="training, with dropout"
    )
    loss.plot(column["epoch"], column["validation_loss"], ".-", label="validation, calibrated")
    error.plot(column["epoch"], column["validation_error"], ".-")
    error.yaxis.set_major_formatter(PercentFormatter(1))
    for axes, title in ((loss, "log loss"), (error, "validation error")):
        axes.axvline(history.best_epoch, color="black", linestyle=":", label="best epoch")
        axes.set(xlabel="epoch", ylabel=title)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    loss.legend(frameon=False)
    return _image(figure)


def _roc(evaluation: Evaluation) -> str | None:
    figure = Figure((5, 3.6))
    figure.subplots_adjust(0.14, 0.14, 0.95, 0.96)
    axes = figure.subplots()
    for blend in evaluation.log_p:
        if (roc := evaluation.roc(blend)) is None:
            return None
        rates = np.geomspace(max(1e-4, roc[0][roc[0] > 0].min() / 2), 1, 300)
        axes.semilogx(rates, roc[1][roc[0].searchsorted(rates, "right") - 1], label=TITLES[blend])
    axes.set(xlabel="false positive rate", ylabel="true positive rate", ylim=(0, 1.01))
    axes.xaxis.set_major_formatter(lambda x, _: f"{100 * x:g}%")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False, loc="lower right")
    return _image(figure)


def page(
    model: Classifier,
    train: Examples,
    history: History,
    evaluation: Evaluation,
    part: str,
    features: list[Influence],
) -> str:
    """The report for `evaluation`, which is of the "test" or "validation" rows as `part` says."""
    confusion = evaluation.confusion()
    mistakes = confusion.sum(axis=0) + confusion.sum(axis=1) - 2 * confusion.diagonal()
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:_MOST_CLASSES_SHOWN])
    source = (
        importlib.resources.files("rp_jax.pipeline")
        .joinpath("report.html")
        .read_text(encoding="utf-8")
    )
    return jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined).render(
        model=model,
        train=train,
        part=part,
        evaluation=evaluation,
        table=table(evaluation.summary(part), part),
        curves=_learning_curves(history),
        roc=_roc(evaluation),
        labels=model.classes[shown].tolist(),
        confusion=confusion[np.ix_(shown, shown)].tolist(),
        features=features,
    )

"""Figures 3 and 4 of the RP-layer paper: error on the synthetic data against ρ and against ψ."""

import functools
import warnings
from pathlib import Path

from matplotlib.figure import Figure
from ml_collections import ConfigDict
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC

from experiments import table4
from experiments.common import SCHEMES, Experiment, main, training
from experiments.networks import SHRINK, network
from experiments.tables import Results, markdown, percent, points
from rp_jax.data.sets.synthetic import synthetic
from rp_jax.pipeline.config import updated
from rp_jax.sweep import Cell, Result

BY_DENSITY = {rho: (rho, 0.2) for rho in (1e-6, 3e-6, 1e-5, 3e-5, 1e-4)}
BY_SHARE = {psi: (1e-4, psi) for psi in (0.01, 0.02, 0.05, 0.1, 0.2)}
GRID = list(dict.fromkeys([*BY_DENSITY.values(), *BY_SHARE.values()]))

# The paper's choice of LIBLINEAR's solvers: both dual and L2-regularised, the SVM with L2 loss.
_LOGISTIC = functools.partial(LogisticRegression, solver="liblinear", dual=True, random_state=0)
_SVM = functools.partial(LinearSVC, dual=True, max_iter=100, random_state=0)

# LIBLINEAR fits no intercept unless asked to, and scikit-learn fits one unless asked not to.
LINEAR = {
    "logistic": _LOGISTIC,
    "svm": _SVM,
    "logistic-no-intercept": functools.partial(_LOGISTIC, fit_intercept=False),
    "svm-no-intercept": functools.partial(_SVM, fit_intercept=False),
}
TITLES = SCHEMES | {
    "logistic": "Logistic regression",
    "svm": "Linear SVM",
    "logistic-no-intercept": "Logistic, no intercept",
    "svm-no-intercept": "SVM, no intercept",
}
_COSTS = 1e-4, 1e-3, 1e-2, 0.1, 1


def liblinear(name: str, settings: dict, _: Path) -> Result:
    """C is chosen on a tenth of the training rows, and the model refitted on all."""
    data = synthetic(**settings)
    X, X_test = (part.X[:].to_scipy(data.d).astype(float) for part in (data.train, data.test))
    y, cut = data.train.y, len(data.train.y) * 9 // 10

    def validation_accuracy(C: float) -> float:
        return LINEAR[name](C=C).fit(X[:cut], y[:cut]).score(X[cut:], y[cut:])

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        C = max(_COSTS, key=validation_accuracy)
        model = LINEAR[name](C=C).fit(X, y)
    return {"test_error": 1 - model.score(X_test, data.test.y), "C": C}


def cell_name(model: str, rho: float, psi: float) -> str:
    return f"rho{rho:g}-psi{psi:g}-{model}"


def _config(experiment: Experiment, scheme: str, rho: float, psi: float) -> ConfigDict:
    density = rho * (SHRINK if experiment.is_reduced else 1)
    changes = {"synthetic.density": density, "synthetic.significant": psi, "linear": "off"}
    return updated(network(experiment, "synthetic", scheme), changes)


def _cell(experiment: Experiment, model: str, rho: float, psi: float) -> Cell:
    name = cell_name(model, rho, psi)
    if model in SCHEMES:
        return training(name, _config(experiment, model, rho, psi))
    settings = _config(experiment, "li", rho, psi).synthetic.to_dict()
    return Cell(name, settings, functools.partial(liblinear, model, settings))


def _models_in(results: Results) -> list[str]:
    return [model for model in TITLES if any(cell_name(model, *at) in results for at in GRID)]


def table(results: Results) -> str:
    models = _models_in(results)
    rows = [["Error (%) at ρ, ψ", *(TITLES[model] for model in models)]]
    for rho, psi in GRID:
        errors = [percent(results.get(cell_name(model, rho, psi))) for model in models]
        rows.append([f"{rho:g}, {psi}", *errors])
    return markdown(rows)


def figure(experiment: Experiment, results: Results) -> Figure:
    figure = Figure((11, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for axes, series in ((left, BY_DENSITY), (right, BY_SHARE)):
        for model in _models_in(results):
            line = points({x: results.get(cell_name(model, *at)) for x, at in series.items()})
            style = "o-" if model in SCHEMES else "^:" if "no-intercept" in model else "s--"
            colour = f"C{list(TITLES).index(model)}"
            axes.plot(*line, style, color=colour, label=TITLES[model], markersize=4)
    # The paper's figures give no numbers, but its Table 4 has two of their points.
    li, count_sketch = table4.PAPER["synthetic"][::3]
    left.plot([1e-5] * 2, [li, count_sketch], "k*", label="Paper: Li, Count Sketch")
    left.set(xscale="log", title="Figure 3: ψ = 0.2", ylabel="test error (%)")
    left.set_xlabel("density ρ, as at d = 10⁶")
    right.set(xscale="log", title="Figure 4: ρ = 10⁻⁴", xlabel="share of significant features ψ")
    figure.legend(*left.get_legend_handles_labels(), frameon=False, loc="outside right center")
    config = _config(experiment, "li", 1e-5, 0.2)
    size = f"{config.synthetic.rows:,} rows, d = {config.synthetic.features:,}"
    figure.suptitle(f"{size}, k = {config.projection.dim}, hidden layers {config.model.hidden}")
    return figure


def figures3_4(experiment: Experiment) -> None:
    results = experiment.run(_cell(experiment, model, *at) for at in GRID for model in TITLES)
    experiment.write_figure("figures3_4", figure(experiment, results))
    experiment.write_text("figures3_4", table(results))


if __name__ == "__main__":
    main(figures3_4)

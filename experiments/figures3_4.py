"""Figures 3 and 4 of the RP-layer paper: error on the synthetic data against ρ and against ψ."""

import functools
import warnings
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from ml_collections import ConfigDict
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC

from experiments import table4
from experiments.common import SCHEMES, Study, main, percent, points, training
from experiments.networks import SHRINK, network
from rp_jax.data.sets.synthetic import synthetic
from rp_jax.pipeline.config import updated
from rp_jax.sweep import Cell, Result

BY_DENSITY = {rho: (rho, 0.2) for rho in (1e-6, 3e-6, 1e-5, 3e-5, 1e-4)}
BY_SHARE = {psi: (1e-4, psi) for psi in (0.01, 0.02, 0.05, 0.1, 0.2)}

# The paper's choice of LIBLINEAR's solvers: both dual and L2-regularised, the SVM with L2 loss.
LINEAR = {
    "logistic": functools.partial(LogisticRegression, solver="liblinear", dual=True),
    "svm": functools.partial(LinearSVC, dual=True, max_iter=100),
}
TITLES = SCHEMES | {"logistic": "Logistic regression", "svm": "Linear SVM"}


def liblinear(name: str, settings: dict, _: Path) -> Result:
    """C is chosen on a tenth of the training rows, and the model refitted on all."""
    data = synthetic(**settings)
    (X, y), (new, truth) = (
        (part.X[:].to_scipy(data.d), part.y) for part in (data.train, data.test)
    )
    cut = len(y) * 9 // 10

    def accuracy(C: float, train: slice, X_test: object, y_test: np.ndarray) -> float:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return LINEAR[name](C=C, random_state=0).fit(X[train], y[train]).score(X_test, y_test)

    C = max((1e-3, 1e-2, 0.1, 1), key=lambda C: accuracy(C, slice(cut), X[cut:], y[cut:]))
    return {"test_error": 1 - accuracy(C, slice(None), new, truth), "C": C}


def _config(study: Study, scheme: str, rho: float, psi: float) -> ConfigDict:
    density = rho * (SHRINK if study.is_reduced else 1)
    changes = {"synthetic.density": density, "synthetic.significant": psi, "linear": "off"}
    return updated(network(study, "synthetic", scheme), changes)


def _cell(study: Study, model: str, rho: float, psi: float) -> Cell:
    name = f"rho{rho:g}-psi{psi:g}-{model}"
    if model in SCHEMES:
        return training(name, _config(study, model, rho, psi))
    settings = _config(study, "li", rho, psi).synthetic.to_dict()
    return Cell(name, settings, functools.partial(liblinear, model, settings))


def figures3_4(study: Study) -> None:
    settings = list(dict.fromkeys([*BY_DENSITY.values(), *BY_SHARE.values()]))
    cells = {(model, at): _cell(study, model, *at) for at in settings for model in TITLES}
    finished = study.run(cells.values())
    results = {key: finished.get(cell.name) for key, cell in cells.items()}
    figure = Figure((10, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for axes, series in ((left, BY_DENSITY), (right, BY_SHARE)):
        for model, title in TITLES.items():
            line = points({x: results[model, at] for x, at in series.items()})
            axes.plot(*line, "o-" if model in SCHEMES else "s--", label=title, markersize=4)
    # Its figures give no numbers, but Table 4 has two of their points.
    li, count_sketch = table4.PAPER["synthetic"][::3]
    left.plot([1e-5] * 2, [li, count_sketch], "k*", label="Paper: Li, Count Sketch")
    left.set(xscale="log", title="Figure 3: ψ = 0.2", ylabel="test error (%)")
    left.set_xlabel("density ρ, as at d = 10⁶")
    right.set(xscale="log", title="Figure 4: ρ = 10⁻⁴", xlabel="share of significant features ψ")
    left.legend(frameon=False, fontsize=8, loc="lower left")
    config = _config(study, "li", 1e-5, 0.2)
    size = f"{config.synthetic.rows:,} rows, d = {config.synthetic.features:,}"
    figure.suptitle(f"{size}, k = {config.projection.dim}, hidden layers {config.model.hidden}")
    study.write_figure("figures3_4", figure)
    rows = [[f"{at[0]:g}, {at[1]}", *(percent(results[m, at]) for m in TITLES)] for at in settings]
    study.write_table("figures3_4", [["ρ, ψ", *TITLES.values()], *rows])


if __name__ == "__main__":
    main(figures3_4)

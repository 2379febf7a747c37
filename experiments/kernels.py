"""How SRHT's initial kernels differ from He's, at the shapes of the initialization paper's ResNet.

A 3×3 convolution is a matrix with n = 9 × input channels rows, and a column for each filter. The
table has each statistic's mean over seeds with its 95% interval. Both presets are at full size.
"""

import functools
import math
from pathlib import Path

import jax
import numpy as np
import scipy.stats

import rp_jax as rp
from experiments.common import Experiment, main
from experiments.tables import Results, markdown, t_interval
from rp_jax.sweep import Cell, Result

SHAPES = (27, 16), (144, 16), (144, 32), (288, 32), (288, 64), (576, 64)
EXAMPLES = 45_000
"""CIFAR's training images in an epoch, the N of q = log²N / n."""

SEEDS = 200
INITIALIZERS = {
    "He": jax.nn.initializers.variance_scaling(2.0, "fan_in", "normal"),
    "SRHT": rp.initializers.srht(examples=EXAMPLES, exact=True),
}
TITLES = {
    "largest_singular_value": "Largest singular value",
    "smallest_singular_value": "Smallest",
    "norm_spread": "Spread of filter norms",
    "correlation": "Correlation",
    "kurtosis": "Excess kurtosis",
}


def statistics(W: np.ndarray) -> dict[str, float]:
    """Of one `[n, filters]` kernel."""
    singular_values = np.linalg.svd(W, compute_uv=False)
    norms = np.linalg.norm(W, axis=0)
    cosines = (W.T @ W / np.outer(norms, norms))[np.triu_indices(len(norms), 1)]
    return {
        "largest_singular_value": singular_values[0],
        "smallest_singular_value": singular_values[-1],
        "norm_spread": norms.std() / norms.mean(),
        "correlation": np.sqrt(np.mean(cosines**2)),
        "kurtosis": scipy.stats.kurtosis(W, axis=None),
    }


def measure(initializer: str, shape: tuple[int, int], _: Path) -> Result:
    """Each statistic's mean and the half width of its interval."""
    draw = jax.jit(lambda seed: INITIALIZERS[initializer](jax.random.key(seed), shape))
    samples = [statistics(np.asarray(draw(seed), float)) for seed in range(SEEDS)]
    return {name: t_interval([sample[name] for sample in samples]) for name in TITLES}


def _name(initializer: str, shape: tuple[int, int]) -> str:
    return f"kernel-{shape[0]}x{shape[1]}-{initializer.lower()}"


def table(results: Results) -> str:
    rows = [["n × filters", "Weights", *TITLES.values()]]
    for shape in SHAPES:
        q = min(1, math.log(EXAMPLES) ** 2 / shape[0])
        for initializer in INITIALIZERS:
            if found := results.get(_name(initializer, shape)):
                title = f"SRHT, q = {q:.2f}" if initializer == "SRHT" else initializer
                values = ["{:.3f} ± {:.3f}".format(*found[name]) for name in TITLES]
                rows.append([f"{shape[0]} × {shape[1]}", title, *values])
    return markdown(rows)


def kernels(experiment: Experiment) -> None:
    settings = {"seeds": SEEDS, "examples": EXAMPLES}
    results = experiment.run(
        Cell(_name(initializer, shape), settings, functools.partial(measure, initializer, shape))
        for shape in SHAPES
        for initializer in INITIALIZERS
    )
    experiment.write_text("kernels", table(results))


if __name__ == "__main__":
    main(kernels)

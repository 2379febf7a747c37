"""Turning results into the text of tables and the points of plots."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy.stats

from rp_jax.sweep import Result

Results = Mapping[str, Result]
"""The finished cells, by name."""

SEEDS_FOR_AN_INTERVAL = 5


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """A table whose first row is its header."""
    lines = [f"| {' | '.join(row)} |" for row in rows]
    rule = "|---|" + "--:|" * (len(rows[0]) - 1)
    return "\n".join([lines[0], rule, *lines[1:]])


def percent(result: Result | None, field: str = "test_error") -> str:
    if result is None:
        return "not run"
    return "diverged" if result.get("diverged") else f"{100 * result[field]:.2f}"


def t_interval(values: Sequence[float]) -> tuple[float, float]:
    """The mean, and half the width of Student's 95% interval for it."""
    half_width = scipy.stats.t.ppf(0.975, len(values) - 1) * scipy.stats.sem(values)
    return float(np.mean(values)), float(half_width)


def mean_with_interval(values: Sequence[float], digits: int = 2) -> str:
    """The mean over seeds, with its interval if there are enough of them."""
    if len(values) < SEEDS_FOR_AN_INTERVAL:
        return f"{np.mean(values):.{digits}f}"
    mean, half_width = t_interval(values)
    return f"{mean:.{digits}f} ± {half_width:.{digits}f}"


def points(results: Mapping[Any, Result | None], field: str = "test_error") -> tuple[list, list]:
    """The x and the errors in percent of the cells that have one."""
    found = {x: 100 * result[field] for x, result in results.items() if result and field in result}
    return list(found), list(found.values())

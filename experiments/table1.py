"""Table 1 of the RP-layer paper: its complexities, beside how our times grow.

Each size is multiplied by eight in turn. A time that then grows 8ᵉ times has the exponent e.
"""

import functools
import math
from pathlib import Path

import jax
import numpy as np

import rp_jax as rp
from experiments.benchmarks.data import generated
from experiments.benchmarks.timing import median
from experiments.common import SCHEMES, Experiment, main
from experiments.tables import Results, markdown
from rp_jax.projections.schemes import resolve_scheme
from rp_jax.sweep import Cell, Result

PAPER = {
    "gaussian": {"building": "dk", "dense": "ndk", "sparse": "nnz·k"},
    "achlioptas": {"building": "dk", "dense": "ndk", "sparse": "nnz·k"},
    "li": {"building": "√d·k", "dense": "n√d·k", "sparse": "nnz·k"},
    "srht": {"building": "dk + d log d", "dense": "nd log k", "sparse": "nd log k"},
    "count_sketch": {"building": "d", "dense": "nd", "sparse": "nnz"},
}

SIZES = {  # where each size starts, in the reduced preset
    "building": {"d": 2**20, "k": 256},
    "dense": {"n": 512, "d": 4096, "k": 256},
    "sparse": {"nnz": 2**20, "d": 2**20, "k": 256},
}


def seconds(scheme: str, work: str, *, d: int, k: int, n: int = 2048, nnz: int = 0) -> float:
    build = functools.partial(resolve_scheme(scheme), jax.random.key(0), d, k)
    if work == "building":
        return median(build, budget=0.1)
    X = generated(n, d, nnz // n) if nnz else np.random.default_rng(0).random((n, d), np.float32)
    return median(functools.partial(rp.project, build(), X), budget=0.2)


def exponents(scheme: str, work: str, sizes: dict[str, int], _: Path) -> Result:
    start = seconds(scheme, work, **sizes)
    grown = {name: seconds(scheme, work, **sizes | {name: 8 * x}) for name, x in sizes.items()}
    return {name: math.log(time / start, 8) for name, time in grown.items()}


def table(results: Results) -> str:
    rows = [["Paper; our exponents", "Building", "Dense rows", "Sparse rows"]]
    for scheme, title in SCHEMES.items():
        row = [title]
        for work, stated in PAPER[scheme].items():
            ours = "not run"
            if found := results.get(f"scaling-{scheme}-{work}"):
                # Adding zero turns -0.0 into 0.0.
                ours = ", ".join(f"{size} {round(found[size], 1) + 0.0}" for size in SIZES[work])
            row.append(f"O({stated}); {ours}")
        rows.append(row)
    return markdown(rows)


def table1(experiment: Experiment) -> None:
    cells, factor = [], 1 if experiment.is_reduced else 4
    for scheme in SCHEMES:
        for work, reduced in SIZES.items():
            sizes = {name: factor * size for name, size in reduced.items()}
            run = functools.partial(exponents, scheme, work, sizes)
            cells.append(Cell(f"scaling-{scheme}-{work}", sizes, run))
    experiment.write_text("table1", table(experiment.run(cells)))


if __name__ == "__main__":
    main(table1)

"""The RP-layer paper's claim that SRHT and Count Sketch best balance projection time and error.

Each scheme projects the first training rows of the data sets of Table 3. Run `table3` with the same
options first: the errors are those of its finished cells.
"""

import functools
import json
import time
from collections.abc import Iterable
from pathlib import Path

import jax
from ml_collections import ConfigDict

import rp_jax as rp
from experiments import table3
from experiments.common import SCHEMES, Experiment, main
from experiments.networks import cell, network
from experiments.tables import Results, markdown, percent
from rp_jax.pipeline.loading import load_data
from rp_jax.sweep import Cell, Result

ROWS = 4096


def cost(config: ConfigDict, _: Path) -> Result:
    """The least CPU time of three projections, after one that compiles."""
    data = load_data(config)
    rows = data.train.X[:ROWS]
    d = data.d or int(rows.ids.max()) + 1
    X = rows.to_scipy(d)
    if config.data.name == "mnist":  # Images are dense, and SRHT then takes the fast transform.
        X = X.toarray()
    p = getattr(rp, config.projection.scheme)(jax.random.key(0), d, config.projection.dim)
    seconds = []
    for _ in range(4):
        started = time.process_time()
        rp.project(p, X)
        seconds.append(time.process_time() - started)
    return {"microseconds_a_row": 1e6 * min(seconds[1:]) / X.shape[0], "d": d}


def table(results: Results, sets: Iterable[str]) -> str:
    rows = [["CPU time a row; error (%)", *SCHEMES.values()]]
    for data in sets:
        row = [data]
        for scheme in SCHEMES:
            timed = results.get(f"{data}-{scheme}-cost")
            time_text = f"{timed['microseconds_a_row']:.1f} µs" if timed else "not run"
            row.append(f"{time_text}; {percent(results.get(f'{data}-{scheme}-fixed'))}")
        rows.append(row)
    return markdown(rows)


def balance(experiment: Experiment) -> None:
    sets, cells, errors = table3.sets_of(experiment, table3.PAPER), [], {}
    for data in sets:
        for scheme in SCHEMES:
            config = network(experiment, data, scheme)
            run = functools.partial(cost, config)
            settings = {"rows": ROWS, "k": config.projection.dim}
            cells.append(Cell(f"{data}-{scheme}-cost", settings, run))
            trained = cell(experiment, data, scheme)
            if (file := trained.result_file(experiment.root)).exists():
                errors[trained.name] = json.loads(file.read_bytes())
    experiment.write_text("balance", table(experiment.run(cells) | errors, sets))


if __name__ == "__main__":
    main(balance)

"""Rewrites the tables of docs/reproduction.md, and its plots, from experiments/results.

python -m experiments.manual

A table stands between the lines <!-- table: NAME --> and <!-- end -->.
"""

import re
from pathlib import Path

from matplotlib.figure import Figure

from experiments import (
    balance,
    figure5,
    figures3_4,
    finetuning,
    initialization,
    kernels,
    layers,
    pretraining,
    records,
    table1,
    table3,
    table4,
)
from experiments.common import Experiment, save_figure
from experiments.tables import Results
from rp_jax.core.errors import InputError
from rp_jax.study import Outcome
from rp_jax.system.files import atomic_write

PAGE = Path(__file__).parent.parent / "docs/reproduction.md"

_OWN_SETS = "imdb", "phishing_urls"
_BLOCK = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _study(results: Results, data: str) -> Outcome:
    if study := initialization.outcome(results, data, "reduced"):
        return study
    raise InputError(f"{records.FOLDER} lacks some runs of the initialization study on {data}")


def tables() -> dict[str, str]:
    paper, reduced = records.load("paper"), records.load("reduced")
    mnist_errors = {
        name: run for name, run in paper.items() if re.fullmatch("mnist-.*-fixed", name)
    }
    return {
        "table1": table1.table(reduced),
        "table3": table3.table(paper, table3.PAPER, table3.COLUMNS, table3.PAPER),
        "table3-reduced": table3.table(reduced, _OWN_SETS, table3.COLUMNS, {}),
        "table4": table3.table(paper, table4.PAPER, table4.COLUMNS, table4.PAPER),
        "table4-reduced": table3.table(reduced, _OWN_SETS, table4.COLUMNS, {}),
        "balance": balance.table(reduced | mnist_errors, ["mnist", *_OWN_SETS]),
        "finetuning": finetuning.table(reduced),
        "layers": layers.table(reduced),
        "pretraining": pretraining.table(paper),
        "figures3_4": figures3_4.table(reduced),
        "figure5": figure5.table(Experiment("reduced"), reduced),
        "kernels": kernels.table(paper),
        "initialization-cifar10": str(_study(reduced, "cifar10")),
        "initialization-mnist": str(_study(reduced, "mnist")),
    }


def figures() -> dict[str, Figure]:
    experiment, reduced = Experiment("reduced"), records.load("reduced")
    return {
        "figures3_4": figures3_4.figure(experiment, reduced),
        "figure5": figure5.figure(experiment, reduced),
        "initialization-cifar10": _study(reduced, "cifar10").figure(),
        "initialization-mnist": _study(reduced, "mnist").figure(),
    }


def with_tables(page: str) -> str:
    """The page with every table as the committed results make it."""
    made = tables()
    return _BLOCK.sub(lambda block: f"{block[1]}\n{made[block[2]]}\n\n{block[3]}", page)


if __name__ == "__main__":
    text = with_tables(PAGE.read_text(encoding="utf-8"))
    with atomic_write(PAGE) as file:
        file.write(text)
    for name, figure in figures().items():
        save_figure(figure, PAGE.parent / f"figures/{name}-reduced.png")

"""Rewrites the tables of docs/reproduction.md, and its plot of baselines, from experiments/results.

python -m experiments.manual

A table stands between the lines <!-- table: NAME --> and <!-- end -->.
"""

import re
from pathlib import Path

from experiments import (
    balance,
    figures3_4,
    finetuning,
    initialization,
    kernels,
    pretraining,
    records,
    table1,
    table3,
    table4,
)
from experiments.common import Experiment, save_figure
from experiments.tables import Results
from rp_jax.study import Comparison, comparison_table
from rp_jax.system.files import atomic_write

PAGE = Path(__file__).parent.parent / "docs/reproduction.md"

_OWN_SETS = "imdb", "phishing_urls"
_BLOCK = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _study(results: Results, data: str) -> str:
    """From each run's curve if those are recorded, and else from the transcribed summary."""
    if outcome := initialization.outcome(results, data, "reduced"):
        return str(outcome)
    summary = results[f"initialization-{data}"]
    rows = [Comparison(**row) for row in summary["comparisons"]]
    return comparison_table(summary["reference"], rows)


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
        "pretraining": pretraining.table(paper),
        "figures3_4": figures3_4.table(reduced),
        "kernels": kernels.table(paper),
        "initialization-cifar10": _study(reduced, "cifar10"),
        "initialization-mnist": _study(reduced, "mnist"),
    }


def with_tables(page: str) -> str:
    """The page with every table as the committed results make it."""
    made = tables()
    return _BLOCK.sub(lambda block: f"{block[1]}\n{made[block[2]]}\n\n{block[3]}", page)


if __name__ == "__main__":
    text = with_tables(PAGE.read_text(encoding="utf-8"))
    with atomic_write(PAGE) as file:
        file.write(text)
    figure = figures3_4.figure(Experiment("reduced"), records.load("reduced"))
    save_figure(figure, PAGE.parent / "figures/baselines-reduced.png")

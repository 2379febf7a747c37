"""Table 4 of the RP-layer paper: test error (%) with fine-tuning, and the paper's in brackets."""

from experiments.common import SCHEMES, Experiment, main
from experiments.table3 import run_table

LAYERS = {"fixed": "fixed", "linear": "fine-tuned", "relu": "with ReLU"}

PAPER = {
    "mnist": (1.11, 1.10, 1.25, 1.34, 1.22, 1.41),
    "synthetic": (27.49, 26.55, 30.59, 20.42, 20.16, 27.16),
    "webspam": (0.36, 0.35, 0.38, 0.32, 0.25, 0.33),
    "url": (3.75, 3.30, 3.78, 0.96, 0.75, 0.81),
}

COLUMNS = {
    (scheme, layer): f"{SCHEMES[scheme]}, {title}"
    for scheme in ("li", "count_sketch")
    for layer, title in LAYERS.items()
}


def table4(experiment: Experiment) -> None:
    run_table(experiment, "table4", COLUMNS, PAPER)


if __name__ == "__main__":
    main(table4)

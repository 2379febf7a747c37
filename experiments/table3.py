"""Table 3 of the RP-layer paper: test error (%) with a fixed layer, and the paper's in brackets."""

from collections.abc import Iterable

from experiments.common import SCHEMES, Experiment, main
from experiments.networks import cell, own_sets
from experiments.tables import Results, markdown, percent

PAPER = {
    "mnist": (1.06, 0.94, 1.11, 1.04, 1.34),
    "webspam": (0.38, 0.40, 0.36, 0.40, 0.32),
    "url": (1.03, 1.12, 3.75, 1.01, 0.96),
    "kdda": (10.86, 10.88, 11.95, 10.86, 11.49),
    "kddb": (10.51, 10.49, 10.98, 10.49, 10.54),
}

Columns = dict[tuple[str, str], str]
"""The title of the column for each scheme and kind of layer."""

COLUMNS: Columns = {(scheme, "fixed"): title for scheme, title in SCHEMES.items()}


def table(results: Results, sets: Iterable[str], columns: Columns, paper: dict[str, tuple]) -> str:
    """A row for each data set, with the linear baseline last."""
    rows = [["Error (%)", *columns.values(), "Linear SVM"]]
    for data in sets:
        ours = [percent(results.get(f"{data}-{scheme}-{layer}")) for scheme, layer in columns]
        if data in paper:
            ours = [f"{a} ({b:.2f})" for a, b in zip(ours, paper[data], strict=True)]
        baseline = results.get(f"{data}-count_sketch-fixed", {})
        has_one = "baseline_test_error" in baseline
        rows.append([data, *ours, percent(baseline, "baseline_test_error") if has_one else ""])
    return markdown(rows)


def sets_of(experiment: Experiment, paper: Iterable[str]) -> list[str]:
    """The reduced preset takes the data folder's own sets in place of the large downloads."""
    small = [data for data in paper if data in ("mnist", "synthetic")]
    return [*small, *own_sets(experiment)] if experiment.is_reduced else list(paper)


def run_table(experiment: Experiment, name: str, columns: Columns, paper: dict[str, tuple]) -> None:
    sets = sets_of(experiment, paper)
    results = experiment.run(cell(experiment, data, *column) for data in sets for column in columns)
    experiment.write_text(name, table(results, sets, columns, paper))


def table3(experiment: Experiment) -> None:
    run_table(experiment, "table3", COLUMNS, PAPER)


if __name__ == "__main__":
    main(table3)

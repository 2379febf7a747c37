"""Table 3 of the RP-layer paper: test error (%) with a fixed layer, and the paper's in brackets."""

from experiments.common import SCHEMES, Study, main, percent
from experiments.networks import cell, own_sets

PAPER = {
    "mnist": (1.06, 0.94, 1.11, 1.04, 1.34),
    "webspam": (0.38, 0.40, 0.36, 0.40, 0.32),
    "url": (1.03, 1.12, 3.75, 1.01, 0.96),
    "kdda": (10.86, 10.88, 11.95, 10.86, 11.49),
    "kddb": (10.51, 10.49, 10.98, 10.49, 10.54),
}


def compare(
    study: Study, name: str, columns: dict[tuple[str, str], str], paper: dict[str, tuple]
) -> None:
    """A row for each data set and a column for each (scheme, layer), then the linear baseline.

    The reduced preset takes the data folder's own sets in place of the large downloads.
    """
    small = [data for data in paper if data in ("mnist", "synthetic")]
    sets = [*small, *own_sets(study)] if study.is_reduced else list(paper)
    cells = {(data, column): cell(study, data, *column) for data in sets for column in columns}
    results = study.run(cells.values())
    rows = [["Error (%)", *columns.values(), "Linear SVM"]]
    for data in sets:
        ours = [percent(results.get(cells[data, column].name)) for column in columns]
        if data in paper:
            ours = [f"{a} ({b:.2f})" for a, b in zip(ours, paper[data], strict=True)]
        baseline = results.get(cells[data, ("count_sketch", "fixed")].name, {})
        has_one = "baseline_test_error" in baseline
        rows.append([data, *ours, percent(baseline, "baseline_test_error") if has_one else ""])
    study.write_table(name, rows)


def table3(study: Study) -> None:
    compare(study, "table3", {(scheme, "fixed"): title for scheme, title in SCHEMES.items()}, PAPER)


if __name__ == "__main__":
    main(table3)

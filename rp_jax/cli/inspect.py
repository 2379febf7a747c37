"""`rp-jax inspect`."""

from pathlib import Path

from rp_jax.data.files import check_not_table, files_read, merge_small_blocks, stream
from rp_jax.pipeline import inspection
from rp_jax.projections.schemes import jl_dimension
from rp_jax.system.files import atomic_write, check_distinct
from rp_jax.system.terminal import format_table

_LABELS_SHOWN = 12


def run(file: str, plot: str) -> None:
    path = Path(plot or f"{'stdin' if file == '-' else Path(file).name}.distortion.png")
    check_distinct(str(path), files_read(file))
    check_not_table(file)
    found = inspection.survey(merge_small_blocks(stream(file, need_labels=False, part="train")))
    labels = [
        f"{label}: {count:,} ({count / found.rows:.1%})"
        for label, count in found.labels.most_common(_LABELS_SHOWN)
    ]
    if more := len(found.labels) - len(labels):
        is_partial = len(found.labels) == inspection.MOST_LABELS_COUNTED
        labels.append(f"and {'at least ' if is_partial else ''}{more:,} more")
    print(f"rows      {found.rows:,}")
    print(f"features  {found.d:,} (ids up to {found.d - 1:,}; {found.distinct:,} in use)")
    mean = found.nonzeros / found.rows
    print(f"nonzeros  {found.nonzeros:,} ({mean:.1f} a row, at most {found.longest:,})")
    print(f"density   {mean / found.d:.3g}")
    print(f"labels    {', '.join(labels) or 'none, or several for each row'}", flush=True)
    results = inspection.trials(found.sample, found.d)
    if not results:
        print("No two rows differ, so there are no distances to distort.")
        return
    table = [["scheme", *(f"k={k}" for k in inspection.DIMS), "features lost", "ms per 1,000 rows"]]
    for last in (trial for trial in results if trial.k == 1024):
        errors = (f"{t.distortion:.1%}" for t in results if t.scheme == last.scheme)
        table.append([last.scheme, *errors, f"{last.lost:.1%}", f"{1000 * last.seconds:.1f}"])
    print(f"\nError in squared distance that 99% of pairs stay within, on {found.sample.n:,} rows.")
    print(f"The last two columns are for k=1024.\n{format_table(table)}\n")
    if not any(trial.scheme == "srht" for trial in results):
        print("srht is left out, because it takes only ids below 2³¹.")
    best = inspection.recommend(results)
    print(f"Recommended: --scheme {best.scheme} --dim {best.k} (error {best.distortion:.1%}).")
    if best.k >= found.distinct:
        print(f"With only {found.distinct:,} features in use, the rows are smaller unprojected.")
    eps = inspection.GOOD_ENOUGH
    bound = jl_dimension(found.rows, eps)
    print(f"The Johnson-Lindenstrauss bound for {eps:.0%} on every pair is k={bound:,}.")
    figure = inspection.plot(results)
    kind = path.suffix[1:].lower()
    with atomic_write(path, "wb") as out:
        figure.savefig(out, format=kind if kind in ("svg", "pdf") else "png", dpi=150)
    print(f"Plot: {path}")

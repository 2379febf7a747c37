"""Trains a config with every combination of some fields' values, and tabulates the results.

python -m experiments.grid configs/demo.py --over train.learning_rate 0.01 0.1 --over seed 0 1 2 3 4

--config.FIELD=VALUE sets a field for every run. Runs that differ only in `seed` share a row, which
has their mean and, from five seeds on, its 95% interval.
"""

import functools
import itertools
import urllib.parse
from collections.abc import Mapping, Sequence
from pathlib import Path

from experiments.common import Experiment, parser, run_script, training
from experiments.tables import markdown, mean_with_interval
from rp_jax.core.errors import InputError
from rp_jax.pipeline.config import as_json, flattened, from_file, validated, with_flags
from rp_jax.pipeline.effects import without_leftovers
from rp_jax.sweep import Cell, Result

_METRICS = {  # with each one's title, factor and digits
    "validation_loss": ("Validation loss", 1, 4),
    "validation_error": ("Validation error (%)", 100, 2),
    "test_error": ("Test error (%)", 100, 2),
}


def _label(values: Mapping[str, str]) -> str:
    return ",".join(f"{field}={value}" for field, value in values.items())


def _cell(file: str, flags: Sequence[str], values: Mapping[str, str]) -> Cell:
    own_flags = [f"--config.{field}={value}" for field, value in values.items()]
    base = from_file(file)
    config = validated(without_leftovers(with_flags(base, [*flags, *own_flags]), base))
    name = urllib.parse.quote(_label(values), safe="=,()")  # A value may be a path.
    # The paths count too, or another file of rows would get this one's results.
    return training(name, config)._replace(settings=as_json(flattened(config)) | {"verbose": None})


def _summary(runs: Sequence[Result]) -> list[str]:
    if any(run.get("diverged") for run in runs):
        return ["diverged"] * len(_METRICS)
    texts = []
    for metric, (_, factor, digits) in _METRICS.items():
        values = [factor * run[metric] for run in runs if run.get(metric) is not None]
        texts.append(mean_with_interval(values, digits) if values else "")
    return texts


def grid(
    experiment: Experiment, *, file: str, flags: Sequence[str], over: Sequence[Sequence[str]]
) -> None:
    choices = {field: values for field, *values in over}
    if len(choices) < len(over) or not all(choices.values()):
        raise InputError("give each --over a field of its own and then its values")
    rows: dict[str, list[Cell]] = {}
    for combination in itertools.product(*choices.values()):
        values = dict(zip(choices, combination, strict=True))
        label = _label({field: value for field, value in values.items() if field != "seed"})
        rows.setdefault(label or "all seeds", []).append(_cell(file, flags, values))
    results = experiment.run(cell for cells in rows.values() for cell in cells)
    table = [["Settings", "Runs", *(title for title, _, _ in _METRICS.values())]]
    for label, cells in rows.items():
        runs = [results[cell.name] for cell in cells if cell.name in results]
        table.append([label, f"{len(runs)} of {len(cells)}", *_summary(runs)])
    experiment.write_text("grid", markdown(table))


def main(argv: Sequence[str] | None = None) -> None:
    options = parser(__doc__)
    options.add_argument("file", help="a config file")
    options.add_argument(
        "--over", action="append", nargs="+", required=True, metavar=("FIELD", "VALUE")
    )
    known, flags = options.parse_known_args(argv)
    arguments = {"output": Path("runs/grid")} | vars(known)
    file, over = arguments.pop("file"), arguments.pop("over")
    experiment = Experiment(preset=Path(file).stem, **arguments)
    run_script(functools.partial(grid, file=file, flags=flags, over=over), experiment)


if __name__ == "__main__":
    main()

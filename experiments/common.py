"""What the scripts for the tables and figures share: their options, cells and output."""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from ml_collections import ConfigDict

import rp_jax as rp
from experiments import records
from rp_jax.pipeline.config import flattened, from_file, result_fields, updated
from rp_jax.pipeline.migrations import identifying_fields
from rp_jax.sweep import Cell, Result, selected, sweep
from rp_jax.system.files import atomic_write
from rp_jax.system.terminal import short_errors

SCHEMES = {
    "gaussian": "Gaussian",
    "achlioptas": "Achlioptas",
    "li": "Li",
    "srht": "SRHT",
    "count_sketch": "Count Sketch",
}


@dataclasses.dataclass
class Experiment:
    """One call of a script. `parser` describes the options."""

    preset: str = "reduced"
    data: Path | None = None
    output: Path = Path("runs/reproduction")
    only: str = ""
    shard: tuple[int, int] = (0, 1)
    list_cells: bool = False
    record: bool = False
    missing: list[str] = dataclasses.field(default_factory=list)

    @property
    def is_reduced(self) -> bool:
        return self.preset == "reduced"

    @property
    def root(self) -> Path:
        """The folder that holds the cells' folders."""
        return self.output / self.preset

    def local(self, data: str) -> Path | str:
        """The data folder's copy of a set, if it has one."""
        paths = [self.data / name for name in (data, f"{data}.npz")] if self.data else []
        return next((path for path in paths if path.exists()), "")

    def run(self, cells: Iterable[Cell]) -> dict[str, Result]:
        """Runs this process's share of the cells, and returns the results of all finished ones."""
        cells = [records.with_provenance(cell) for cell in cells]
        mine = selected(cells, self.only, self.shard)
        if self.list_cells:
            for cell in mine:
                print(cell.name, "finished" if cell.result_file(self.root).exists() else "to do")
            sys.exit()
        results = sweep(cells, self.root, only=self.only, shard=self.shard, wait=True)
        self.missing += [cell.name for cell in mine if cell.name not in results]
        if self.record:
            for cell in mine:
                if cell.name in results:
                    records.save(self.preset, cell.name, results[cell.name], cell.settings)
        return results

    def write_text(self, name: str, text: str) -> None:
        with atomic_write(self.output / f"{name}-{self.preset}.md") as file:
            print(text, file=file)
        print(text)

    def write_figure(self, name: str, figure: Figure) -> None:
        save_figure(figure, self.output / f"{name}-{self.preset}.png")


def save_figure(figure: Figure, path: Path) -> None:
    for axes in figure.axes:
        axes.grid(alpha=0.25)
    with atomic_write(path, "wb") as file:
        figure.savefig(file, format="png", dpi=110)
    print(f"Wrote {path}")


def shard(text: str) -> tuple[int, int]:
    """Reads "I/N". argparse names this function if it cannot."""
    index, count = map(int, text.split("/"))
    return index, count


def parser(description: str | None) -> argparse.ArgumentParser:
    """The options of every script. Those that are not given keep `Experiment`'s defaults."""
    options = argparse.ArgumentParser(
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    add = options.add_argument
    add("--output", type=Path, help="where runs and tables go")
    add("--only", metavar="REGEX", help="run only the cells whose names match")
    add("--shard", type=shard, metavar="I/N", help="run every N-th cell, from 0/N")
    add("--list", dest="list_cells", action="store_true", help="print the cells and run nothing")
    return options


def main(script: Callable[[Experiment], None], argv: Sequence[str] | None = None) -> None:
    """Runs one of the papers' scripts with the command line's options."""
    options = parser(sys.modules[script.__module__].__doc__)
    options.add_argument("--preset", choices=("reduced", "paper"), help="default: reduced")
    options.add_argument("--data", type=Path, help="a folder of local sets; others are downloaded")
    options.add_argument("--record", action="store_true", help="save to experiments/results")
    run_script(script, Experiment(**vars(options.parse_args(argv))))


def run_script(script: Callable[[Experiment], None], experiment: Experiment) -> None:
    """Fails at the end if any cell that this process was asked for has no result."""
    with short_errors():
        script(experiment)
    if missing := experiment.missing:
        sys.exit(f"error: {len(missing)} cells could not run, such as {missing[0]}")


_from_file = functools.cache(from_file)  # `updated` makes a copy.


def shipped(name: str, changes: Mapping[str, Any] | None = None) -> ConfigDict:
    """configs/NAME.py, with other values for some dotted names."""
    return updated(_from_file(f"configs/{name}.py"), changes or {})


def settings_of(config: ConfigDict) -> dict[str, Any]:
    """The fields that a result depends on."""
    return identifying_fields(result_fields(flattened(config)))


def training(name: str, config: ConfigDict) -> Cell:
    """The cell that runs a config."""
    return Cell(name, settings_of(config), functools.partial(rp.run, config))

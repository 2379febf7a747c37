"""What the scripts for the tables and figures share: their options, cells and output."""

import argparse
import dataclasses
import functools
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from ml_collections import ConfigDict

import rp_jax as rp
from rp_jax.pipeline.config import flattened, from_file, result_fields, updated
from rp_jax.sweep import Cell, Result, sweep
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
class Study:
    """A script's options."""

    preset: str
    data: Path | None
    output: Path
    only: str
    shard: tuple[int, int]
    is_whole: bool = True

    @property
    def is_reduced(self) -> bool:
        return self.preset == "reduced"

    def local(self, data: str) -> Path | str:
        """The data folder's copy of a set, if it has one."""
        paths = [self.data / name for name in (data, f"{data}.npz")] if self.data else []
        return next((path for path in paths if path.exists()), "")

    def run(self, cells: Iterable[Cell]) -> dict[str, Result]:
        cells = list(cells)
        results = sweep(cells, self.output / self.preset, only=self.only, shard=self.shard)
        mine = [c.name for c in cells if re.search(self.only, c.name)][
            self.shard[0] :: self.shard[1]
        ]
        self.is_whole &= set(mine) <= set(results)
        return results

    def write_table(self, name: str, rows: Sequence[Sequence[str]]) -> None:
        """Prints and saves a Markdown table whose first row is its header."""
        lines = [f"| {' | '.join(row)} |" for row in rows]
        rule = "|---|" + "--:|" * (len(rows[0]) - 1)
        self.write_text(name, "\n".join([lines[0], rule, *lines[1:]]))

    def write_text(self, name: str, text: str) -> None:
        with atomic_write(self.output / f"{name}-{self.preset}.md") as file:
            print(text, file=file)
        print(text)

    def write_figure(self, name: str, figure: Figure) -> None:
        for axes in figure.axes:
            axes.grid(alpha=0.25)
        with atomic_write(path := self.output / f"{name}-{self.preset}.png", "wb") as file:
            figure.savefig(file, format="png", dpi=110)
        print(f"Wrote {path}")


def _shard(text: str) -> tuple[int, int]:
    index, count = map(int, text.split("/"))
    if not 0 <= index < count:
        raise ValueError(text)
    return index, count


def main(script: Callable[[Study], None], argv: Sequence[str] | None = None) -> None:
    """Runs a script. It fails at the end if any cell that it was asked for has no result."""
    parser = argparse.ArgumentParser(description=sys.modules[script.__module__].__doc__)
    parser.add_argument("--preset", choices=("reduced", "paper"), default="reduced")
    parser.add_argument("--data", type=Path, help="a folder of local data sets; others are fetched")
    parser.add_argument("--output", type=Path, default=Path("runs/reproduction"))
    parser.add_argument("--only", default="", metavar="REGEX", help="run only cells that match")
    parser.add_argument("--shard", type=_shard, default=(0, 1), metavar="I/N", help="from 0/N")
    study = Study(**vars(parser.parse_args(argv)))
    with short_errors():
        script(study)
    if not study.is_whole:
        sys.exit("error: some cells have no result yet")


def shipped(name: str, changes: Mapping[str, Any] | None = None) -> ConfigDict:
    """configs/NAME.py, with other values for some dotted names."""
    return updated(from_file(f"configs/{name}.py"), changes or {})


def settings_of(config: ConfigDict) -> dict[str, Any]:
    """The fields that a result depends on."""
    return result_fields(flattened(config))


def training(name: str, config: ConfigDict) -> Cell:
    """The cell that runs a config."""
    return Cell(name, settings_of(config), functools.partial(rp.run, config))


def percent(result: Result | None, field: str = "test_error") -> str:
    if result is None:
        return "not run"
    return "diverged" if result.get("diverged") else f"{100 * result[field]:.2f}"


def points(results: Mapping[Any, Result | None], field: str = "test_error") -> tuple[list, list]:
    """The x and the errors in percent of the cells that have one."""
    found = {x: 100 * result[field] for x, result in results.items() if result and field in result}
    return list(found), list(found.values())

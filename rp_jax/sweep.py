"""Running many experiments so that none is done twice, in one process or across a job array."""

import collections
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from rp_jax.core.errors import DivergedError, InputError
from rp_jax.system.files import write_json

Result = dict[str, Any]


class Cell(NamedTuple):
    """One experiment.

    Attributes:
        name: Unique in its sweep. It names the cell's folder, together with a digest of `settings`.
        settings: JSON values that the result depends on. If they change, the cell runs again.
        run: From that folder to a result of JSON values.
    """

    name: str
    settings: Mapping[str, Any]
    run: Callable[[Path], Result]

    def result_file(self, root: Path) -> Path:
        try:
            digest = zlib.crc32(json.dumps(self.settings, sort_keys=True).encode())
        except TypeError as error:
            raise InputError(f"settings must be JSON values: {error}") from None
        return root / f"{self.name}-{digest:08x}" / "cell.json"


def selected(cells: Iterable[Cell], only: str = "", shard: tuple[int, int] = (0, 1)) -> list[Cell]:
    """The cells that `sweep` would run with these arguments, finished or not."""
    cells, (index, count) = list(cells), shard
    names = [cell.name for cell in cells]
    if repeated := [name for name, times in collections.Counter(names).items() if times > 1]:
        raise InputError(f"two cells are named {repeated[0]}")
    if not 0 <= index < count:
        raise InputError(f"there is no shard {index} of {count}; they count from 0")
    try:
        matching = [cell for cell in cells if re.search(only, cell.name)]
    except re.error as error:
        raise InputError(f"only={only!r} is not a regular expression: {error}") from None
    if only and not matching:
        raise InputError(f"only={only!r} matches no cell; names are like {', '.join(names[:3])}")
    return matching[index::count]


def sweep(
    cells: Iterable[Cell],
    root: str | Path,
    *,
    only: str = "",
    shard: tuple[int, int] = (0, 1),
    wait: bool = False,
) -> dict[str, Result]:
    """Runs the cells that are neither finished nor running elsewhere.

    Args:
        cells: The experiments.
        root: Holds a folder for each. Sweeps that share it share their common cells.
        only: Run only cells whose names match this regular expression. At least one must.
        shard: `(i, n)` runs every n-th of those, from the i-th.
        wait: Whether to wait at the end for those of them that another process is running. If
            that process dies, this one takes the cell over.

    Returns:
        By name, the result of every finished cell, whoever ran it. One that diverged has
        `{"diverged": True}`. One whose input is missing or wrong is reported and left out.
    """
    cells, root = list(cells), Path(root)
    elsewhere = []
    for cell in selected(cells, only, shard):
        try:
            _run(cell, root, blocking=False)
        except filelock.Timeout:
            elsewhere.append(cell)
    if wait:
        for cell in elsewhere:
            _run(cell, root, blocking=True)
    files = {cell.name: cell.result_file(root) for cell in cells}
    return {name: json.loads(file.read_bytes()) for name, file in files.items() if file.exists()}


def _run(cell: Cell, root: Path, *, blocking: bool) -> None:
    file = cell.result_file(root)
    file.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(file.with_suffix(".lock"), blocking=blocking):
        if file.exists():
            return
        print(f"Running {cell.name}", file=sys.stderr)
        try:
            write_json(file, cell.run(file.parent))
        except DivergedError:
            write_json(file, {"diverged": True})
        except InputError as error:
            print(f"{cell.name}: not run: {error}", file=sys.stderr)

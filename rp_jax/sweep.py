"""Running many experiments so that none is done twice, in one process or across a job array."""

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


def sweep(
    cells: Iterable[Cell], root: Path, *, only: str = "", shard: tuple[int, int] = (0, 1)
) -> dict[str, Result]:
    """Runs the cells that are neither finished nor running elsewhere.

    Args:
        cells: The experiments.
        root: Holds a folder for each. Sweeps that share it share their common cells.
        only: Run only cells whose names match this regular expression.
        shard: `(i, n)` runs every n-th of those, from the i-th.

    Returns:
        By name, the result of every finished cell, whoever ran it. One that diverged has
        `{"diverged": True}`. One whose input is missing or wrong is reported and left out.
    """
    cells = list(cells)
    for cell in [cell for cell in cells if re.search(only, cell.name)][shard[0] :: shard[1]]:
        try:
            _run(cell, cell.result_file(root))
        except InputError as error:
            print(f"{cell.name}: not run: {error}", file=sys.stderr)
    files = {cell.name: cell.result_file(root) for cell in cells}
    return {name: json.loads(file.read_bytes()) for name, file in files.items() if file.exists()}


def _run(cell: Cell, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(file.with_suffix(".lock"), blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        return
    try:
        if not file.exists():
            print(f"Running {cell.name}", file=sys.stderr)
            write_json(file, cell.run(file.parent))
    except DivergedError:
        write_json(file, {"diverged": True})
    finally:
        lock.release()

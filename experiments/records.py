"""The committed results: one JSON file for each run, at experiments/results/PRESET/CELL.json.

Beside its figures, a file has the `hardware` and `commit` that made them, and a `source` that says
whether a script wrote it or it was transcribed.
"""

import functools
import json
import os
import platform
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from rp_jax.core.errors import DivergedError
from rp_jax.sweep import Cell, Result
from rp_jax.system.files import write_json

FOLDER = Path(__file__).parent / "results"


@functools.cache
def provenance() -> dict[str, str]:
    """This machine, and the checkout's commit, marked "-dirty" if tracked files have changed."""
    command = ["git", "describe", "--always", "--dirty"]
    try:
        commit = subprocess.check_output(
            command, cwd=Path(__file__).parent, text=True, stderr=subprocess.DEVNULL
        )
    except (OSError, subprocess.CalledProcessError):
        commit = "unknown"
    hardware = f"{os.process_cpu_count()} × {platform.machine()} CPU core"
    if jax.default_backend() != "cpu":
        hardware = f"{jax.device_count()} × {jax.devices()[0].device_kind}, {hardware}"
    return {"hardware": hardware, "commit": commit.strip()}


def with_provenance(cell: Cell) -> Cell:
    """The same cell, whose result also says where it ran."""

    def run(folder: Path) -> Result:
        where = provenance()  # Before the run, since the checkout may change during it.
        try:
            return cell.run(folder) | where
        except DivergedError:
            return {"diverged": True} | where

    return cell._replace(run=run)


def save(preset: str, name: str, result: Result, settings: Mapping[str, Any]) -> None:
    write_json(FOLDER / preset / f"{name}.json", result | {"source": "run", "settings": settings})


def load(preset: str) -> dict[str, Result]:
    """Every committed result of a preset, by the name of its cell."""
    folder = FOLDER / preset
    return {
        file.relative_to(folder).as_posix().removesuffix(".json"): json.loads(file.read_bytes())
        for file in sorted(folder.rglob("*.json"))
    }

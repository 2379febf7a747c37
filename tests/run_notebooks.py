"""Runs each notebook in a folder of its own, and fails unless it shows plots and no warning."""

import sys
import tempfile
import time
from pathlib import Path

import nbclient
import nbformat

for path in sorted((Path(__file__).parent.parent / "experiments/notebooks").glob("*.ipynb")):
    started, notebook = time.perf_counter(), nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        nbclient.execute(notebook, cwd=folder, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    plots = sum("image/png" in output.get("data", {}) for output in outputs)
    warnings = [output.text for output in outputs if "Warning" in output.get("text", "")]
    print(f"{path.name}: {plots} plots in {time.perf_counter() - started:.0f} s")
    if plots < 2 or warnings:
        sys.exit(f"error: {path.name} shows too few plots, or warnings: {warnings}")

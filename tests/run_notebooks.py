"""Runs each notebook in a folder of its own, and fails unless it shows plots and no warning.

python tests/run_notebooks.py [--save] [NOTEBOOK ...]

With --save, each notebook keeps its new outputs, less the progress lines on standard error.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import nbclient
import nbformat

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--save", action="store_true")
parser.add_argument("notebooks", nargs="*", type=Path)
arguments = parser.parse_args()
shipped = sorted((Path(__file__).parent.parent / "experiments/notebooks").glob("*.ipynb"))

for path in arguments.notebooks or shipped:
    started, notebook = time.perf_counter(), nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        nbclient.execute(notebook, cwd=folder, timeout=600, record_timing=False)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    outputs = [output for cell in cells for output in cell.outputs]
    plots = sum("image/png" in output.get("data", {}) for output in outputs)
    warnings = [output.text for output in outputs if "Warning" in output.get("text", "")]
    print(f"{path.name}: {plots} plots in {time.perf_counter() - started:.0f} s")
    if not plots or warnings:
        sys.exit(f"error: {path.name} shows no plot, or warnings: {warnings}")
    if arguments.save:
        for cell in cells:
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        nbformat.write(notebook, path)

"""The notebooks' install cell, with pip and the kernel replaced. `make notebooks` runs the rest."""

import importlib.metadata
import importlib.util
import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

NOTEBOOKS = sorted((Path(__file__).parent.parent / "experiments/notebooks").glob("*.ipynb"))


def install_cell(path):
    cells = json.loads(path.read_bytes())["cells"]
    return "".join(next(cell for cell in cells if cell["id"] == "install")["source"])


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_keeps_its_plots_and_installs_like_the_others(path):
    assert b'"image/png"' in path.read_bytes()
    assert install_cell(path) == install_cell(NOTEBOOKS[0])


@pytest.mark.parametrize(
    ("plugin", "extras"),
    [("jax_cuda12_plugin", ["jax[cuda12]"]), ("libtpu", ["jax[tpu]"]), ("numpy", [])],
)
def test_the_cell_installs_an_upload_with_the_plugin_and_restarts(plugin, extras, tmp_path):
    package, shell, pip = Mock(), Mock(), Mock(return_value=Mock(returncode=0))
    package.name = plugin
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        patch.setattr(importlib.metadata, "distributions", lambda: [package])
        patch.setattr(importlib.util, "find_spec", lambda _: None)
        patch.setattr(subprocess, "run", pip)
        with pytest.raises(SystemExit, match="Set REPOSITORY"):
            exec(install_cell(NOTEBOOKS[0]), {})
        for module in ("google", "google.colab", "google.colab.files"):
            patch.setitem(sys.modules, module, Mock(upload=lambda: {"main.zip": b""}))
        with pytest.raises(SystemExit, match="restarts"):
            exec(install_cell(NOTEBOOKS[0]), {"get_ipython": lambda: shell})
    assert pip.call_args.args[0][5:] == [str(tmp_path / "main.zip"), *extras]
    shell.kernel.do_shutdown.assert_called_once_with(restart=True)

"""Folders, array files and their neighbours, and writing outputs."""

import gzip
import io
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import rp_jax as rp
from rp_jax.cli import main
from rp_jax.data import files
from rp_jax.system.files import atomic_write, read_json, write_json
from rp_jax.system.terminal import short_errors
from tests.support import random_rows

X = random_rows(6, 8, 0.5)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "files").mkdir()
    monkeypatch.chdir(folder)


@pytest.fixture
def here(tmp_path):
    return tmp_path / "files"


def test_part_files_read_as_one_file_in_the_order_of_their_numbers(here):
    parts = {"part-2": "1,2 1:1\n", "part-3": "", "part-4": "# none\n", "part-10": " 2:1\n2 3:1"}
    for name, text in (parts | {"_SUCCESS": "x", ".part-2.crc": "\0"}).items():
        (here / name).write_text(text)
    for paths in (here, list(parts)):
        examples = files.read(paths)
        assert examples.X[:].ids.tolist() == [1, 2, 3]
        assert examples.y.tolist() == [[1, 1], [0, 0], [0, 1]]
    (here / "part-11").write_text("1 1:1\n1 1:x\n")
    with pytest.raises(rp.InputError, match="part-11:2: "):
        files.read(here)


def test_folders_that_cannot_be_read_as_one_file(here):
    with pytest.raises(rp.InputError, match="holds no data files"):
        files.read(here)
    (here / "a.svm").write_text("1 1:1\n")
    np.save("b.npy", np.ones((1, 1)))
    with pytest.raises(rp.InputError, match=r"LIBSVM text and .*b\.npy is an array"):
        files.read(here)
    (here / "day=1").mkdir()
    with pytest.raises(rp.InputError, match="holds the folder day=1"):
        files.read(here)


@pytest.mark.parametrize("is_dense", [False, True])
def test_matrix_market_reads_as_scipy_wrote_it(here, is_dense):
    scipy.io.mmwrite("x.mtx", X.toarray() if is_dense else X)
    np.save("x.labels.npy", np.arange(6))
    text = (here / "x.mtx").read_bytes()
    (here / "x.mtx.gz").write_bytes(gzip.compress(text))
    for name in ("x.mtx", "x.mtx.gz"):
        examples = files.read(name)
        np.testing.assert_allclose(examples.X[:].to_scipy(8).toarray(), X.toarray(), rtol=1e-6)
        assert examples.width == (8 if is_dense else None)
    (here / "x.mtx").write_bytes(text[: text.rindex(b"\n", 0, -30)])
    with pytest.raises(rp.InputError, match=r"x\.mtx: damaged or cut short"):
        files.read("x.mtx")


@pytest.mark.parametrize("line", ["2 2 0,75", "2 2.5 1", "2 2 1\0", "2 2 1D+02"])
def test_matrix_market_lines_that_scipy_would_misread(here, line):
    header = "%%MatrixMarket matrix coordinate real general\r\n% note\r\n2 2 2\r\n"
    (here / "x.mtx").write_text(f"{header}1 1 1\r\n{line}")
    with pytest.raises(rp.InputError, match=r"x\.mtx:5: expected 'row column real-value'"):
        files.read("x.mtx")


def test_several_labels_and_groups_beside_an_array_or_in_it(here):
    Y = np.array([[0, 1, np.nan], [1, np.nan, 0]] * 3)
    scipy.sparse.save_npz("a.npz", X)
    np.save("a.labels.npy", Y)
    np.save("a.groups.npy", ["x", "y", "x", "", "", "z"])
    np.savez("b.npz", X=X.toarray(), y=Y, groups=[5, 5, 6, 6, 7, 7])
    data = files.own_files("a.npz", validation="b.npz")
    for examples in (data.train, data.validation):
        np.testing.assert_array_equal(examples.y, Y)
        assert (examples.y.dtype, examples.label_names) == (np.float32, ("0", "1", "2"))
    assert (data.train.groups[0] == data.train.groups[2], len(set(data.train.groups))) == (True, 5)
    assert data.validation.groups.tolist() == [5, 5, 6, 6, 7, 7]
    assert (data.train.width, data.validation.width) == (None, 8)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"X": np.ones((2, 2)), "y": np.eye(2)}, r"b\.npz has 2 columns, but a\.npz has 3"),
        ({"X": np.ones((2, 3)), "y": [0, 1]}, "training had 2 labels a row, and this has 1"),
    ],
)
def test_arrays_of_another_shape_are_refused(other, cause):
    np.savez("a.npz", X=np.ones((2, 3)), y=np.eye(2))
    np.savez("b.npz", **other)
    with pytest.raises(rp.InputError, match=cause):
        files.own_files("a.npz", "b.npz")
    with pytest.raises(rp.InputError, match=r"not as many as a\.npz's"):
        files.read(["a.npz", "b.npz"])


def test_a_pickled_matrix_is_not_called_damaged():
    np.save("x.npy", X)
    with pytest.raises(rp.InputError, match=r"x\.npy: it holds pickled .* scipy\.sparse\.save_npz"):
        files.read("x.npy")


def test_labels_that_are_not_needed_may_be_unreadable():
    np.savez("x.npz", X=np.ones((2, 2)), y=np.array([None, 1]), groups=[1])
    [block] = files.stream("x.npz", need_labels=False)
    np.testing.assert_array_equal(block.y, [np.nan, np.nan])


def test_standard_output_escapes_what_its_encoding_lacks(monkeypatch):
    out = io.TextIOWrapper(io.BytesIO(), "ascii", "surrogateescape")
    monkeypatch.setattr(sys, "stdout", out)
    with short_errors():
        print("café", end="")
    assert out.buffer.getvalue() == rb"caf\xe9"


def test_a_dense_npy_streams_from_its_memory_map():
    np.save("x.npy", np.ones((3, 2)))
    [block] = files.stream("x.npy", need_labels=False, dense=True)
    assert isinstance(block.X, np.memmap)


def test_tables_and_numbered_features_are_not_confused(here):
    (here / "t.csv").write_text("label,text\n" + "a,hi there\nb,bye now\n" * 3)
    (here / "rows.csv").write_text("1 1:1\n")
    assert files.read("rows.csv").X[:].ids.tolist() == [1]
    with pytest.raises(rp.InputError, match="is LIBSVM text, but training read a table"):
        files.own_files("t.csv", "rows.csv")
    with pytest.raises(rp.InputError, match="is a table, but the model was not trained on one"):
        files.own_files("rows.csv", "t.csv")
    with pytest.raises(rp.InputError, match="only a table has named columns"):
        files.own_files("rows.csv", options=files.ReadOptions(labels=("label",)))
    for command in (["inspect"], ["project", "--dim=4", "-o", "o.npy"]):
        with pytest.raises(SystemExit, match=r"t\.csv is a table, .* numpy\.save"):
            main([*command, "t.csv"])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_file_name_that_is_not_utf8(here):
    (here / (name := os.fsdecode(b"caf\xe9.svm"))).write_text("1 1:1\n")
    assert files.read(name).name == r"caf\xe9.svm"
    write_json(here / "a.json", {"path": name})
    assert read_json(here / "a.json") == {"path": name}


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_an_output_keeps_its_permissions_and_is_private_until_then(here, mode):
    (path := here / "out").touch()
    path.chmod(mode)
    with atomic_write(path) as file:
        file.write("new")
        assert not os.fstat(file.fileno()).st_mode & 0o077
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", mode)


def test_project_appends_to_a_file_that_the_shell_opened(here):
    (here / "a.svm").write_text("1 1:1\n0 2:1\n")
    (path := here / "all").write_bytes(b"earlier")
    with path.open("ab") as file:
        for output in (f"/dev/fd/{file.fileno()}", "plain.npy"):
            main(["project", "a.svm", "--dim=8", "-o", output])
    assert path.read_bytes().startswith(b"earlier")
    np.testing.assert_array_equal(np.load(io.BytesIO(path.read_bytes()[7:])), np.load("plain.npy"))


WRITER = """
import pathlib, signal, sys
from rp_jax.system.files import atomic_write
signal.signal(signal.SIGHUP, signal.SIG_DFL)
with atomic_write(pathlib.Path("/dev/stdout")) as file:
    file.write("started")
with atomic_write(pathlib.Path("out")) as file:
    file.write("new")
    signal.raise_signal(int(sys.argv[1]))
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_stopped_write_leaves_the_old_file_and_nothing_else(here, tmp_path, number):
    (here / "out").write_text("old")
    (log := tmp_path / "log").write_text("earlier, ")
    environment = os.environ | {"PYTHONPATH": rp.__path__[0] + "/.."}
    with log.open("a") as appended:
        command = [sys.executable, "-c", WRITER, str(int(number))]
        done = subprocess.run(command, stdout=appended, env=environment, check=False)
    assert (done.returncode, (here / "out").read_text()) == (-number, "old")
    assert log.read_text() == "earlier, started"
    if number == signal.SIGKILL:  # The next write tidies up.
        write_json(here / "out", {})
    assert [path.name for path in here.iterdir()] == ["out"]

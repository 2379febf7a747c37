"""What earlier releases stored opens whole, and a damaged model file gives one short error.

The files in tests/models were written by the release of their format. Never make them again.
"""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import rp_jax as rp
from experiments import common
from rp_jax.pipeline.config import completed, from_file, updated
from rp_jax.pipeline.run_identity import default_folder
from tests.runs import assert_same_run, curve, stopped
from tests.support import documents, python, quick_config, rp_jax

MODELS = Path(__file__).with_name("models")

TABLE = MODELS / "table-format2"  # with every part: a schema, a skip connection and label counts

SMALL = {"data.path": "rows.svm", "model.hidden": (8,), "projection.dim": 8, "train.epochs": 3}
SHORT = {"projection.dim": 4, "train.epochs": 3}
FIXED = {"projection.mode": "fixed", "projection.scheme": "srht", "pretrain.epochs": 1}
DBN = {"data.path": "images.npz", "model.hidden": (4,), "pretrain.epochs": 1, "train.epochs": 3}

# The configs of the workdirs whole-NAME and stopped-NAME.
RUNS = {
    "paper": updated(rp.paper_config(), SMALL | {"projection.learning_rate": 0.1}),
    "paper-fixed": updated(rp.paper_config(), SMALL | FIXED | {"linear": "off"}),
    "dbn": updated(rp.paper_config("dbn"), DBN | {"train.batch_size": 16}),
    "default": updated(rp.default_config(), {"data.path": "rows.svm"} | SHORT),
}


@pytest.fixture
def workdirs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tarfile.open(MODELS / "workdirs-format1.tar.xz") as archive:
        archive.extractall(filter="data")


def stored_results(workdir):
    return json.loads(Path(workdir, "results.json").read_text())


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_workdir_reports_its_results(name, workdirs, stop_after, capsys):
    steps, before = stop_after(0), {path: path.read_bytes() for path in Path().glob("whole-*/*")}
    expected = stored_results(f"whole-{name}")
    assert rp.run(RUNS[name], f"whole-{name}") == expected
    assert f"{expected['validation_error']:.2%}" in capsys.readouterr().out
    assert not steps
    assert all(path.read_bytes() == content for path, content in before.items())
    with pytest.raises(rp.InputError, match="seed was 0"):
        rp.run(updated(RUNS[name], {"seed": 1}), f"whole-{name}")


@pytest.mark.parametrize(("name", "left"), [("paper", 18), ("paper-fixed", 24), ("dbn", 8)])
def test_a_stopped_paper_run_ends_with_the_network_it_would_have(name, left, workdirs, stop_after):
    steps = stop_after(0)
    rp.run(RUNS[name], f"stopped-{name}")
    assert len(steps) == left
    with np.load(f"stopped-{name}/model.npz") as ours, np.load(f"whole-{name}/model.npz") as old:
        for array in (array for array in old if array.startswith("network/")):
            np.testing.assert_allclose(ours[array], old[array], 1e-3, 1e-4, err_msg=array)


def test_a_stopped_default_run_keeps_its_settings_and_folds_when_stopped_again(
    workdirs, stop_after
):
    stop_after(5)
    stopped(RUNS["default"], "stopped-default")
    flags = (f"--config.{name}={value}" for name, value in SHORT.items())
    rp_jax("train", "rows.svm", "--workdir", "stopped-default", *flags)
    old, new = rp.load("whole-default"), rp.load("stopped-default")
    assert (new.architecture, new.ensemble.network_input) == (old.architecture, "idf-bayes")
    training_losses = (curve(name)[:, 1] for name in ("stopped-default", "whole-default"))
    np.testing.assert_allclose(*training_losses, rtol=1e-3)
    X, y = documents(600, seed=1)
    assert np.mean(new.predict(X) == y) > np.mean(old.predict(X) == y) - 0.01


def test_a_run_stopped_after_pretraining_resumes(workdirs, stop_after):
    for copy in ("w", "twice"):
        shutil.copytree(MODELS / "stopped-format1", copy)
    config = quick_config(data__path="rows.svm", pretrain__epochs=6, train__refit=False)
    steps = stop_after(0)
    rp.run(config, "w")
    assert len(steps) == 10
    stop_after(4)
    stopped(config, "twice")
    rp.run(config, "twice")
    assert_same_run("w", "twice", atol=1e-5)


def test_runs_are_still_found_in_the_folders_that_they_were_given(workdirs):
    url = from_file("configs/url_countsketch.py")
    assert default_folder("url", url) == Path("runs/url-4223e3a2")
    assert common.training("url", url).result_file(Path()).parent.name == "url-69804161"
    earlier = default_folder("mine", completed(RUNS["default"], {}))
    assert default_folder("mine", RUNS["default"]) != earlier
    shutil.copytree("stopped-default", earlier)
    assert default_folder("mine", RUNS["default"]) == earlier


UNPICKLE = """
import pathlib, pickle, sys
import numpy as np, scipy.sparse
folder = pathlib.Path(sys.argv[1])
expected = np.load(folder / "expected.npz")
rows = scipy.sparse.csr_matrix(expected["rows"])
for file in sorted(folder.glob("*.pickle")):
    estimator = pickle.loads(file.read_bytes())
    method = estimator.predict_proba if file.stem.startswith("classifier") else estimator.transform
    np.testing.assert_allclose(method(rows), expected[file.stem], 1e-4, 1e-5, err_msg=file.stem)
    print(file.stem)
"""


def test_pickled_estimators_open_in_a_fresh_process_and_predict_the_same():
    done = python("-c", UNPICKLE, MODELS / "pickles-format1")
    assert len(done.stdout.split()) == 9, done.stderr


def test_a_model_of_a_table_still_predicts_the_same(tmp_path):
    rp_jax("predict", TABLE, TABLE / "rows.csv", "--output", tmp_path / "p.csv")
    found = np.loadtxt(tmp_path / "p.csv", delimiter=",", skiprows=1, usecols=(1, 2))
    np.testing.assert_allclose(found, np.loadtxt(TABLE / "probabilities.txt"), atol=1e-4)


@pytest.fixture(scope="module")
def arrays():
    return dict(np.load(TABLE / "model.npz"))


def refusal(arrays, folder):
    """The message, or nothing if the model loads."""
    np.savez(folder / "model.npz", **arrays)
    try:
        rp.load(folder)
    except rp.InputError as error:
        assert len(str(error)) < 400 and "\n" not in str(error)
        return str(error)
    return ""


def test_an_array_that_is_missing_cut_short_or_has_nan_is_refused(arrays, tmp_path):
    assert not refusal(arrays, tmp_path)
    for name, array in arrays.items():
        if array.size:
            assert refusal(arrays | {name: array[:-1]}, tmp_path), name
            assert refusal({n: x for n, x in arrays.items() if n != name}, tmp_path), name
        if array.size and array.dtype.kind == "f":
            with_nan = array.copy()
            with_nan.flat[-1] = np.nan
            assert "NaN" in refusal(arrays | {name: with_nan}, tmp_path), name


def places(node, path=()):
    """The way to every field of a header, but only to the first item of a list."""
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(min(1, len(node))):
            yield (*path, key)
            yield from places(node[key], (*path, key))


def test_a_wrong_header_field_is_refused_or_changes_no_prediction(arrays, tmp_path):
    rows = pytest.importorskip("pandas").read_csv(TABLE / "rows.csv")
    assert not refusal(arrays, tmp_path)
    expected, text = rp.load(tmp_path).predict_proba(rows), arrays["header"].tobytes()
    for *path, key in places(json.loads(text)):
        for wrong in (None, [[]], float("nan")):
            if (key, wrong) == ("skip", None):  # That is the right header of another model.
                continue
            node = header = json.loads(text)
            for step in path:
                node = node[step]
            node[key] = wrong
            changed = arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}
            if not refusal(changed, tmp_path):
                found = rp.load(tmp_path).predict_proba(rows)
                np.testing.assert_array_equal(found, expected, f"{path} {key} {wrong}")

"""The command line, end to end."""

import csv
import gzip
import io
import json
import os
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.sparse

import rp_jax as rp
from rp_jax.pipeline import workdir as folders
from rp_jax.projections.schemes import SCHEMES
from tests.support import (
    QUICK_FLAGS,
    answers_line_by_line,
    documents,
    libsvm_text,
    python,
    quick_config,
    random_rows,
    refused,
    rp_jax,
)

OFFSET = 2**63 - 600  # so that the last id is the largest there is
ONE_SPLIT = *QUICK_FLAGS, "--config.train.refit=False"
MODELS = Path(__file__).with_name("models")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    (X, y), (new, truth) = documents(600), documents(200, seed=1)
    (folder / "train.svm").write_text(libsvm_text(X, 2 * y - 1, OFFSET))
    (folder / "test.svm").write_text(libsvm_text(new, 2 * truth - 1, OFFSET))
    (folder / "new.svm").write_text(libsvm_text(new, None, OFFSET))
    rp_jax(*training(folder))
    return folder


def training(folder, *flags):
    files = folder / "train.svm", "--test", folder / "test.svm", "--workdir", folder / "w"
    return "train", *files, *QUICK_FLAGS, *flags


def test_train_writes_the_workdir_and_evaluate_agrees(run, capsys):
    results = json.loads((run / "w/results.json").read_text())
    assert max(results[f"{part}test_error"] for part in ("", "network_", "baseline_")) < 0.1
    assert json.loads((run / "w/config.json").read_text())["projection.dim"] == 32
    assert "validation_error" in next(
        csv.DictReader(io.StringIO((run / "w/curve.csv").read_text()))
    )
    report = (run / "w/report.html").read_text()
    assert report.count("data:image/svg") == 2
    assert "http" not in report.replace("data:", "").split("base64")[0]
    assert str(OFFSET)[:15] in report
    rp_jax("evaluate", run / "w", run / "test.svm", "--json")
    evaluated = json.loads(capsys.readouterr().out)
    for name in ("test_by_class", "unseen_labels"):
        assert evaluated.pop(name) == results[name]
    assert evaluated == pytest.approx({name: results[name] for name in evaluated})


def test_a_new_process_answers_each_line_of_a_pipe_as_it_arrives(run, capsys):
    rp_jax("predict", run / "w", run / "test.svm", "--output", run / "out.csv")
    assert "unseen" in capsys.readouterr().err
    assert (run / "out.csv").read_text().startswith("label,p(-1),p(1)\n")
    saved = np.loadtxt(run / "out.csv", delimiter=",", skiprows=1)
    lines = (run / "new.svm").read_text().splitlines(keepends=True)
    piped = np.loadtxt(answers_line_by_line(run / "w", lines), delimiter=",")
    np.testing.assert_allclose(piped, saved, atol=1e-5)
    assert np.mean(saved[:, 0] == 2 * (np.arange(200) % 2) - 1) > 0.9
    np.testing.assert_allclose(saved[:, 1:].sum(axis=1), 1, atol=1e-6)


def test_the_training_file_is_protected_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(name := os.fsdecode(b"caf\xe9.svm")).write_text(text := libsvm_text(*documents(600)))
    rp_jax("train", name, "--workdir", "w", *ONE_SPLIT, "--config.verbose=True")
    assert "caf\\xe9.svm" in Path("w/report.html").read_text()
    Path("sub").mkdir()
    monkeypatch.chdir("sub")
    Path("new.svm").write_text("? 1:1\n")
    assert "overwrite" in refused("predict", "../w", "new.svm", "-o", f"../{name}")
    assert (tmp_path / name).read_text() == text


def test_the_first_field_and_the_comment_can_be_kept(run, tmp_path, capsys):
    (tmp_path / "new.svm").write_text(f"row-1 {OFFSET + 1}:1 # =first\n+1 {OFFSET + 21}:1\n")
    rp_jax("predict", run / "w", tmp_path / "new.svm", "--keep", "label", "comment")
    header, *rows = csv.reader(io.StringIO(capsys.readouterr().out))
    assert header[3:] == ["input_label", "comment"]
    assert [[row[0], *row[3:]] for row in rows] == [["-1", "row-1", "'=first"], ["1", "+1", ""]]


def test_several_labels_and_a_number_from_libsvm_text(tmp_path, capsys):
    X, y = documents(600, 3)
    cases = {"p(1),p(5),p(10)": ["1,5", "5", "10"], "label": [0.5, 2, -7]}
    for number, (header, labels) in enumerate(cases.items()):
        (path := tmp_path / f"{number}.svm").write_text(libsvm_text(X, np.array(labels)[y]))
        rp_jax("train", path, "--test", path, "--workdir", tmp_path / str(number), *ONE_SPLIT)
        results = json.loads((tmp_path / f"{number}/results.json").read_text())
        assert results.get("test_r2", results.get("test_auc")) > 0.7
        rp_jax("predict", tmp_path / str(number), path)
        assert capsys.readouterr().out.splitlines()[0] == header


def test_a_failed_predict_keeps_the_old_output_and_never_overwrites_its_input(run, tmp_path):
    (tmp_path / "bad.svm").write_text("1:1\n2:x\n")
    (tmp_path / "out.csv").write_text("old")
    assert "bad.svm:2" in refused(
        "predict", run / "w", tmp_path / "bad.svm", "--output", tmp_path / "out.csv"
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad.svm", "out.csv"]
    assert (tmp_path / "out.csv").read_text() == "old"
    for victim in (run / "new.svm", run / "w/model.npz", run / "train.svm"):
        assert "overwrite" in refused("predict", run / "w", run / "new.svm", "--output", victim)


def test_another_run_is_never_overwritten(run, tmp_path):
    before = (run / "w/model.npz").read_bytes()
    assert "seed was 0" in refused(*training(run, "--config.seed=1"))
    with folders.claimed(run / "w"):
        assert "another run is using" in refused(*training(run))
    original = (run / "train.svm").read_text()
    (run / "train.svm").write_text(original + "1 5:1\n")
    assert "data has changed" in refused(*training(run))
    (run / "train.svm").write_text(original)
    assert (run / "w/model.npz").read_bytes() == before
    (tmp_path / "results.json").write_text("someone else's")
    assert "already holds" in refused(*training(run, "--workdir", tmp_path))


def test_a_finished_run_is_reported_whatever_its_files_are_called(run, capsys, monkeypatch):
    monkeypatch.chdir(run)
    before = (run / "w/model.npz").stat().st_mtime_ns
    rp_jax(*training(Path(), "--config.verbose=True"))
    assert "linear baseline" in capsys.readouterr().out
    assert (run / "w/model.npz").stat().st_mtime_ns == before
    rp_jax(*training(run))


def test_unlabelled_rows_from_python_and_to_a_compressed_file(run, tmp_path):
    (tmp_path / "new.svm").write_text("5:1\n?\n")
    with pytest.raises(rp.InputError, match="need_labels=False"):
        rp.read_libsvm(tmp_path / "new.svm")
    assert np.isnan(rp.read_libsvm(tmp_path / "new.svm", need_labels=False)[1]).tolist() == [1, 1]
    rp_jax("predict", run / "w", tmp_path / "new.svm", "-o", tmp_path / "out.csv.gz")
    assert gzip.decompress((tmp_path / "out.csv.gz").read_bytes()).count(b"\n") == 3
    for content, cause in (
        (b"5:1;6:2", "CSV"),
        (b'"5:1 6:2"', "odd:1"),
        (b"PK\3\4", "zip archive"),
    ):
        (tmp_path / "odd").write_bytes(content)
        assert cause in refused("predict", run / "w", tmp_path / "odd")


def test_a_test_label_that_training_never_had_counts_as_an_error(run, tmp_path, capsys):
    (tmp_path / "odd.svm").write_text(f"1 {OFFSET + 21}:1\n0 1:1\n")
    rp_jax("evaluate", run / "w", tmp_path / "odd.svm", "--json")
    results = json.loads(capsys.readouterr().out)
    assert (results["test_error"], results["unseen_labels"]) == (0.5, ["0"])
    (tmp_path / "odd.svm").write_text("7 1:1\n0 1:1\n")
    assert "none of training's" in refused("evaluate", run / "w", tmp_path / "odd.svm")
    options = "--test", tmp_path / "odd.svm", "--workdir", tmp_path / "w"
    assert "none of training's" in refused("train", run / "train.svm", *options)
    assert not (tmp_path / "w").exists()


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--config.projection.dims=5", "did you mean projection.dim?"),
        ("--config.projection.dim=0", "projection.dim must be between"),
        ("--config.projection.dim=many", "projection.dim"),
        ("--config.projection.dim=10000000", "65,536"),
        ("--config.projection.scheme=gausian", "one of gaussian"),
        ("--config.projection.scheme=srht", "projection.mode=fixed"),
        ("--config.model.hidden=(0,3)", "layer sizes"),
        ("--config.model.hidden=wide", "model.hidden"),
        ("--config.model.hidden=(60000,60000)", "limit"),
        ("--config.train.optimizer=lbfgs", "Optax optimizer"),
        ("--config.train.learning_rate=nan", "above 0"),
        ("--epochs=3", "unknown option"),
    ],
)
def test_a_bad_config_stops_before_any_work(tmp_path, flag, cause):
    assert cause in refused("train", "missing.svm", "--workdir", tmp_path / "w", flag)
    assert not (tmp_path / "w").exists()


def test_labels_stay_as_written_and_a_dense_array_keeps_its_width(tmp_path, capsys):
    X, y = documents(600, 3)
    np.savez(tmp_path / "rows.npz", X=X.toarray(), y=np.array(["=1+1", "<b>,x", "+1"])[y])
    rp.run(quick_config(data__path=tmp_path / "rows.npz", train__refit=False), tmp_path / "w")
    assert "<b>" not in (tmp_path / "w/report.html").read_text()
    rp_jax("predict", tmp_path / "w", tmp_path / "rows.npz")
    rows = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert {row["label"] for row in rows} == {"'=1+1", "<b>,x", "+1"}
    np.savez(tmp_path / "short.npz", X=X[:, 1:].toarray(), y=np.array(["+1"] * 600))
    for command in ("predict", "evaluate"):
        assert "599 columns" in refused(command, tmp_path / "w", tmp_path / "short.npz")
    assert "to keep" in refused("predict", tmp_path / "w", tmp_path / "rows.npz", "--keep", "id")


@pytest.mark.parametrize("folder", sorted(MODELS.glob("format*")), ids=lambda path: path.name)
def test_saved_models_still_predict_the_same(folder):
    X, _ = rp.read_libsvm(MODELS / "rows.svm")
    expected = np.loadtxt(folder / "probabilities.txt")
    np.testing.assert_allclose(rp.load(folder).predict_proba(X), expected, atol=1e-5)


def test_damaged_newer_and_missing_models(run, tmp_path):
    assert "no trained model" in refused("predict", tmp_path, run / "new.svm")
    good, path = (run / "w/model.npz").read_bytes(), tmp_path / "model.npz"
    middle = len(good) // 2
    for content in (b"", good[:middle], good[:middle] + b"\xff" * 400 + good[middle + 400 :]):
        path.write_bytes(content)
        assert "damaged" in refused("predict", tmp_path, run / "new.svm")
    with np.load(run / "w/model.npz") as stored:
        np.savez(path, **{**stored, "ids": np.arange(10**4)})
    assert "damaged" in refused("predict", tmp_path, run / "new.svm")
    np.savez(path, header=np.frombuffer(b'{"format": 99}', np.uint8))
    assert "upgrade" in refused("predict", tmp_path, run / "new.svm")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_project_gives_files_of_different_widths_the_same_matrix(scheme, tmp_path):
    X = random_rows(30, 50, 0.3)
    (tmp_path / "a.svm").write_text(libsvm_text(X))
    (tmp_path / "b.svm").write_text(libsvm_text(X) + "99999:1\n")

    def project(name, *flags):
        rp_jax(
            "project",
            tmp_path / name,
            "--scheme",
            scheme,
            "--dim",
            64,
            "--output",
            tmp_path / "y.npy",
            *flags,
        )
        return np.load(tmp_path / "y.npy")

    np.testing.assert_allclose(project("a.svm"), project("b.svm")[:30], atol=1e-5)
    expected = rp.project(SCHEMES[scheme](jax.random.key(3), 50, 64), X)
    np.testing.assert_allclose(project("a.svm", "--features", 50, "--seed", 3), expected, atol=1e-5)
    np.save(tmp_path / "a.npy", X.toarray())
    np.testing.assert_allclose(project("a.npy", "--seed", 3), expected, atol=1e-5)


def test_rows_that_the_model_cannot_mean_are_refused_at_once(run):
    model = rp.load(run / "w")
    with pytest.raises(rp.InputError, match="none of the ids in these 200 rows"):
        model.predict(documents(200)[0])  # The training file's ids start at OFFSET.
    one_row = scipy.sparse.coo_array(([1.0], ([5],)), shape=(2**40,))
    with pytest.raises(rp.InputError, match=r"shape \[n, d\]"):
        model.predict(one_row)


def test_inspect_measures_and_does_not_recommend_a_lossy_scheme(tmp_path, capsys):
    X, y = documents(100, d=4_000_000)
    (tmp_path / "rows.svm").write_text(libsvm_text(X, y))
    rp_jax("inspect", tmp_path / "rows.svm", "--plot", tmp_path / "plot.png")
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    assert "0: 50 (50.0%)" in lines["labels"]
    assert float(lines["li"].split()[-2][:-1]) == pytest.approx(60, abs=6)  # exp(-1024/2000)
    assert float(lines["gaussian"].split()[3][:-1]) == pytest.approx(11.4, abs=3)  # 2.58 √(2/1024)
    assert " li " not in lines["Recommended:"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_url_command_from_any_folder(tmp_path):
    for day in range(3):
        X, y = documents(300, seed=day)
        (tmp_path / f"Day{day}.svm").write_text(libsvm_text(X, 2 * y - 1))
    command = "-m", "rp_jax.main", "--config=configs/url_countsketch.py", "--config.data.path=."
    small = (
        "--config.data.train_days=2",
        "--config.model.hidden=(32,32)",
        "--config.train.batch_size=32",
        "--config.linear=off",
    )
    done = python(*command, *small, "--config.train.epochs=10", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    [results] = tmp_path.glob("runs/url_countsketch-*/results.json")
    assert json.loads(results.read_text())["test_error"] < 0.25
    done = python(*command, "--config.train.epoch=1", cwd=tmp_path)
    assert done.returncode == 1
    assert done.stderr.endswith(
        "error: the config has no field train.epoch; did you mean train.epochs?\n"
    )


def test_kernels_are_cached_for_the_user_when_the_install_cannot_be_written(tmp_path, monkeypatch):
    package = shutil.copytree(
        Path(rp.__file__).parent, tmp_path / "rp_jax", ignore=shutil.ignore_patterns("__pycache__")
    )
    for source in package.rglob("__init__.py"):  # A file in the way stops root too.
        source.with_name("__pycache__").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    script = (
        "import numpy, rp_jax; from rp_jax.data.ids import _new_table as f; "
        "f(numpy.arange(3), 3); print(len(f.stats.cache_hits), rp_jax.__file__)"
    )
    runs = [python("-c", script, cwd=tmp_path).stdout.split() for _ in range(2)]
    assert runs == [[hits, str(package / "__init__.py")] for hits in "01"]


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"X_test": np.eye(4)}, "no test labels"),
        ({"y": 2 * np.eye(4)}, "0, 1 or unknown"),
        ({"y": np.array(list("abab"), object)}, "astype(str)"),
        ({"X_test": np.eye(4), "y_test": np.array(list("abab"))}, "none of training's"),
        ({"y": np.array([b"a"] * 4)}, "only one class, a;"),
    ],
)
def test_arrays_that_cannot_be_trained_on(tmp_path, arrays, cause):
    np.savez(tmp_path / "a.npz", **{"X": np.eye(4), "y": np.arange(4) % 2} | arrays)
    assert cause in refused("train", tmp_path / "a.npz", "--workdir", tmp_path / "w")


def test_project_neither_picks_a_part_nor_overwrites_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("both.npz", x_train=np.eye(4), x_test=np.eye(4))
    assert "training and test" in refused("project", "both.npz", "--dim", 2, "--output", "y.npy")
    for name in ("a.npy", "a.labels.npy"):
        np.save(name, np.ones((4, 1)))
    assert "overwrite" in refused("project", "a.npy", "--dim", 2, "--output", "a.labels.npy")

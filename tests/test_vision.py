"""The initialization paper's data sets, configs and study."""

import concurrent.futures
import gzip
import itertools
import json
import math
import time

import numpy as np
import pytest
import scipy.stats

import rp_jax as rp
from experiments import common, initialization
from rp_jax.core.errors import DivergedError
from rp_jax.data import sets
from rp_jax.data.dataset import Dataset, Examples
from rp_jax.data.sets import norb
from rp_jax.data.sets.images import with_extra
from rp_jax.pipeline.config import from_file, updated, validated
from rp_jax.pipeline.effects import check_effects
from rp_jax.study import compare, holm, rank_test
from tests.support import CONFIG_FILES, rp_jax, serving

CONFIGS = [path for path in CONFIG_FILES if from_file(str(path)).model.kind != "projection"]


def pictures(n, side=8):
    """`[n, 2, side, side]` noise, with one channel brighter: which one is the label."""
    x, y = np.random.default_rng(n).integers(0, 99, (n, 2, side, side), np.uint8), np.arange(n) % 2
    x[np.arange(n), y] += 150
    return x, y


def norb_matrix(a):
    magic = 0x1E3D4C55 if a.dtype == np.uint8 else 0x1E3D4C54
    header = np.array([magic, a.ndim, *a.shape, *[1] * (3 - a.ndim)], "<i4")
    return gzip.compress(header.tobytes() + a.astype(a.dtype if a.ndim > 1 else "<i4").tobytes(), 1)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for stem, n in (
        ("5x46789x9x18x6x2x108x108-training", 200),
        ("5x01235x9x18x6x2x108x108-testing", 30),
    ):
        for kind, a in zip(("dat", "cat"), pictures(n, 108), strict=True):
            (folder / f"norb-{stem}-01-{kind}.mat.gz").write_bytes(norb_matrix(a))
    (x, y), (new, truth) = ((x.transpose(0, 2, 3, 1), y) for x, y in map(pictures, (200, 30)))
    np.savez(folder / "small.npz", x_train=x, y_train=y, x_test=new, y_test=truth)
    return folder


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_every_config_learns_and_its_model_loads(path, data, tmp_path, capsys):
    config = from_file(str(path))
    small = {"model.depth": 8} if config.model.kind == "resnet" else {"model.hidden": (32, 32)}
    config = updated(config, small | {"train.epochs": 12, "train.batch_size": 16, "verbose": False})
    config.pretrain.epochs = min(config.pretrain.epochs, 2)
    config.data.path = str(data if config.data.name == "norb" else data / "small.npz")
    results = rp.run(config, tmp_path)
    assert results["test_error"] < 0.1
    if config.data.name != "norb":
        stored = np.load(data / "small.npz")
        log_p = rp.load(tmp_path).predict_log_proba(stored["x_test"])
        assert -log_p[np.arange(30), stored["y_test"]].mean() == pytest.approx(results["test_loss"])
        rp_jax("evaluate", tmp_path, data / "small.npz")
        assert f"{results['test_loss']:.4f}" in capsys.readouterr().out


def test_test_and_validation_images_come_from_files_of_their_own(data, tmp_path):
    x, y = pictures(6)
    x = x.transpose(0, 2, 3, 1)
    np.savez(tmp_path / "test.npz", x_test=x[:4], y_test=y[:4])
    np.savez(tmp_path / "held.npz", X=x[4:], y=y[4:])
    np.savez(tmp_path / "wide.npz", X=x[:, :4], y=y)
    paths = {"path": str(data / "small.npz"), "test_path": str(tmp_path / "test.npz")}
    held = str(tmp_path / "held.npz")
    found = sets.load("file", **paths, validation_path=held, as_images=True)
    np.testing.assert_array_equal(np.r_[found.test.X, found.validation.X], x)
    assert found.fingerprint() != sets.load("file", **paths, as_images=True).fingerprint()
    rows = sets.load("mnist", **paths, validation_path=held).validation.X[:].to_scipy(128)
    np.testing.assert_array_equal(rows.toarray(), x[4:].reshape(2, -1))
    with pytest.raises(rp.InputError, match=r"wide.npz: these images have shape \[4, 8, 2\]"):
        sets.load("file", path=held, test_path=str(tmp_path / "wide.npz"), as_images=True)
    with pytest.raises(rp.InputError, match=r"test\.npz: expected x_train.*found x_test"):
        sets.load("file", path=paths["test_path"], as_images=True)


@pytest.mark.parametrize("name", ["cifar10_srht", "mnist_dbn"])
def test_the_command_measures_on_the_test_and_validation_images_it_is_given(name, data, tmp_path):
    x, y = pictures(20)
    for part, labels in (("test", 1 - y), ("held", np.r_[1 - y[:5], y[5:]])):
        np.savez(tmp_path / f"{part}.npz", X=x.transpose(0, 2, 3, 1), y=labels)
    small = "model.depth=8" if name == "cifar10_srht" else "model.hidden=(32,32)"
    fields = small, "pretrain.epochs=0", "train.epochs=12", "train.batch_size=16", "verbose=False"
    files = "--test", tmp_path / "test.npz", "--validation", tmp_path / "held.npz"
    options = f"--config=configs/{name}.py", *(f"--config.{field}" for field in fields)
    rp_jax("train", data / "small.npz", *files, "--workdir", tmp_path / "w", *options)
    results = json.loads((tmp_path / "w/results.json").read_text())
    assert (results["test_error"], results["validation_error"]) == (1, 0.25)


def test_each_set_says_which_fields_it_reads():
    assert sets.fields_read("url") == {"data.name", "data.path", "data.mirror", "data.train_days"}
    assert sets.fields_read("kdda", path="kdda") == {"data.name", "data.path"}
    assert sets.fields_read("cifar10") == {"data.name"}
    assert "data.test_path" in sets.fields_read("cifar10", path="cifar10.npz")
    generated = {f"synthetic.{field}" for field in rp.default_config().synthetic}
    assert sets.fields_read("synthetic") == {"data.name", *generated}
    with pytest.raises(rp.InputError, match="needs images"):
        sets.load("url", as_images=True)


def test_norb_is_shrunk_by_area_and_downloads_are_counted(data, monkeypatch):
    x, y = pictures(200, 108)
    train = norb.norb(path=str(data), mirror="").train
    fine = x[:3].repeat(8, axis=2).repeat(8, axis=3).reshape(3, 2, 32, 27, 32, 27)
    np.testing.assert_allclose(train.X[:3], fine.mean(axis=(3, 5)).transpose(0, 2, 3, 1), atol=0.51)
    np.testing.assert_array_equal(train.y, y)
    with serving(lambda path: norb_matrix(x[:4] if "-dat" in path else y[:4])) as mirror:
        with pytest.raises(rp.InputError, match="not 29,160"):
            norb.norb(path="", mirror=mirror)
        monkeypatch.setattr(norb, "PAIRS_A_FILE", 4)
        found = norb.norb(path="", mirror=mirror)
    assert (found.train.X.shape, len(found.test.y)) == ((40, 32, 32, 2), 8)


def test_svhn_validates_on_400_of_each_class_and_200_extra():
    train, extra = (Examples(np.full((n, 1), n), np.arange(n) % 3, "") for n in (1500, 900))
    found = with_extra(Dataset(train), extra)
    assert np.bincount(found.validation.y).tolist() == [600] * 3
    assert (np.sum(found.validation.X == 900), len(found.train.y)) == (600, 600)


def test_the_rank_test_is_exact_with_and_without_ties():
    a, b = np.random.default_rng(0).random((2, 10))
    assert rank_test(a, b) == pytest.approx(
        scipy.stats.mannwhitneyu(a, b, alternative="less", method="exact")
    )
    pooled = np.array([1, 2, 2, np.inf, 2, 3, np.inf, np.inf, 5])
    u, p = rank_test(pooled[:4], pooled[4:])
    every = [
        scipy.stats.mannwhitneyu(pooled[list(c)], np.delete(pooled, c)).statistic
        for c in itertools.combinations(range(9), 4)
    ]
    assert (u, p) == pytest.approx((every[0], np.mean(np.array(every) <= every[0])))
    np.testing.assert_allclose(holm(np.array([0.04, 0.01, 0.03, 0.9])), [0.09, 0.04, 0.09, 0.9])


def test_a_study_ranks_diverged_runs_last_and_says_when_seeds_are_too_few(tmp_path):
    def train(name, seed, _):
        if name == "wild" and seed == 0:
            raise DivergedError
        error = {"reference": 0.2, "good": 0.1, "wild": math.nan if seed == 1 else 0.01}[name]
        return [0.9, error + seed / 100, error]

    outcome = compare(train, ["reference", "good", "wild"], tmp_path, seeds=3, last=2)
    good, wild = outcome.comparisons()
    assert good[1:] == pytest.approx((0.105, 0, 0, 1, 1 / 20, 2 / 20))
    assert (wild.diverged, wild.u) == (2, 6)
    assert "Too few seeds: 4" in str(outcome)
    assert len(outcome.figure().axes) == 2
    with pytest.raises(rp.InputError, match="no result yet"):
        compare(train, ["reference", "good"], tmp_path, seeds=5, shard=(0, 2))
    assert "Too few" not in str(compare(train, ["reference", "good"], tmp_path, seeds=5))


@pytest.fixture
def pretend_runs(monkeypatch):
    """Replaces training with something that prefers γ = 0.3, and lists the configs that it got."""
    configs = []

    def run(config, workdir):
        check_effects(config)
        configs.append(validated(config))
        time.sleep(0.2 * (config.seed == 1000))  # so that other shards ask for γ meanwhile
        (workdir / "curve.csv").write_text("test_error,validation_error\n0.6,0.1\n0.5,0.2\n")
        return {"validation_error": abs(config.init.gamma - 0.3), "test_error": config.init.gamma}

    monkeypatch.setattr(rp, "run", run)
    monkeypatch.setattr(common, "save_figure", lambda *_: None)
    monkeypatch.setitem(initialization.SEEDS, "reduced", range(2))
    return configs


def test_shards_at_once_make_every_run_and_choose_gamma_on_validation_data(pretend_runs, tmp_path):
    def shard(index):
        experiment = common.Experiment(output=tmp_path, only="svhn norb", shard=(index, 4))
        initialization.initialization(experiment)
        return experiment.missing

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(shard, range(4))) == [[]] * 4
    assert len(pretend_runs) == 2 * (6 * 2 + 3)
    for name in ("svhn", "norb"):
        assert "γ = 0.3" in (tmp_path / f"initialization-{name}-reduced.md").read_text()


def test_the_reduced_cifar10_study_draws_one_subset_from_any_order(
    pretend_runs, tmp_path, monkeypatch
):
    monkeypatch.setattr(initialization, "CIFAR10_SUBSET", {"train": 2, "test": 1})
    subsets = []
    for name, numbers in {"forward": np.arange(20), "backward": np.arange(20)[::-1]}.items():
        (folder := tmp_path / name).mkdir()
        x, y = numbers.astype(np.uint8).reshape(20, 1, 1, 1), numbers // 10
        np.savez(folder / "cifar10.npz", x_train=x, y_train=y, x_test=x, y_test=y)
        options = ["--output", str(folder), "--data", str(folder), "--only", "cifar10/he-seed0"]
        common.main(initialization.initialization, options)
        with np.load(pretend_runs[-1].data.path) as subset:
            subsets.append({part: subset[part].ravel().tolist() for part in subset})
    first, second = subsets
    assert first == second
    assert (sorted(first["y_train"]), sorted(first["y_test"])) == ([0, 0, 1, 1], [0, 1])
    assert [x // 10 for x in first["x_train"]] == first["y_train"]
    (file,) = folder.rglob("cell.json")
    assert json.loads(file.read_text())["test_error_at_best_validation"] == 0.6

"""The paper's data sets in their real formats, every config, and the scripts for its tables."""

import bz2
import functools
import lzma
import re

import numpy as np
import pytest
import scipy.stats

import rp_jax as rp
from experiments import (
    balance,
    common,
    figure5,
    figures3_4,
    finetuning,
    grid,
    kernels,
    layers,
    manual,
    networks,
    pretraining,
    records,
    resnets,
    table1,
    table3,
    table4,
    tuning,
)
from rp_jax.core.errors import DivergedError
from rp_jax.data.sets import collection
from rp_jax.pipeline.config import flattened, from_file, updated, validated
from rp_jax.pipeline.effects import check_effects
from tests.support import CONFIG_FILES, documents, libsvm_text

CONFIGS = [
    path
    for path in CONFIG_FILES
    if from_file(str(path)).model.kind == "projection" and path.stem != "demo"
]
SMALL = {
    "verbose": False,
    "projection.dim": 64,
    "model.hidden": (32, 32),
    "model.input_dropout": 0.0,
    "train.epochs": 25,
    "train.decay": 1.0,
    "train.momentum_epochs": 1,
    "train.patience": 0,
    "train.batch_size": 32,
    "train.learning_rate": 0.03,
    "train.validation_share": 0.2,
}
SMALL_SYNTHETIC = {"rows": 1000, "features": 100, "density": 0.2}


def text(n, seed=0):
    X, y = documents(n, d=120, seed=seed)
    return libsvm_text(X, y).encode()


def digits(n):
    """Noise, with a bright row whose place is the label."""
    x, y = np.random.default_rng(n).integers(0, 60, (n, 28, 28), np.uint8), np.arange(n) % 3
    x[np.arange(n), y] = 255
    return x, y


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    files = {f"url/Day{day}.svm": text(400, day) for day in (99, 100)}
    files["webspam/webspam_wc_normalized_trigram.svm.xz"] = lzma.compress(text(500))
    files |= {
        "kdda/kdda.bz2": bz2.compress(text(400)),
        "kdda/kdda.t.bz2": bz2.compress(text(99, 1)),
    }
    files |= {"kddb/kddb": text(400), "kddb/kddb.t": text(99, 1)}
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    (x, y), (new, truth) = digits(400), digits(60)
    np.savez(folder / "mnist.npz", x_train=x, y_train=y, x_test=new, y_test=truth)
    return folder


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_every_config_learns_and_its_model_loads(path, data, tmp_path):
    config = updated(from_file(str(path)), SMALL)
    if config.data.name == "synthetic":
        config.synthetic.update(SMALL_SYNTHETIC)
    config.pretrain.epochs = min(config.pretrain.epochs, 1)
    config.data.path = str(next(data.glob(f"{config.data.name}*"), ""))
    results = rp.run(config, tmp_path)
    assert results["test_error"] < 0.35
    assert rp.load(tmp_path).architecture.scheme == config.projection.scheme


def test_the_demo_learns_from_a_part_of_its_rows(tmp_path):
    config = from_file("configs/demo.py")
    fewer = functools.partial(config.data.source, rows=12_000)
    changes = {"data.source": fewer, "train.epochs": 2, "train.refit": False, "verbose": False}
    assert rp.run(updated(config, changes), tmp_path)["test_error"] < 0.42


def test_webspam_is_split_80_20_and_kdd_as_released(data):
    webspam = collection.benchmark("webspam", path=str(data / "webspam"), mirror="")
    assert (webspam.train.X[:].n, webspam.test.X[:].n, webspam.d) == (400, 100, 16_609_144)
    assert webspam.train.X.nnz + webspam.test.X.nnz == text(500).count(b":")
    kdda = collection.benchmark("kdda", path=str(data / "kdda/kdda.bz2"), mirror="")
    assert (kdda.train.X[:].n, kdda.test.X[:].n) == (400, 99)
    with pytest.raises(rp.InputError, match=r"kddb\.bz2: No such file"):
        collection.benchmark("kddb", path=str(data / "kdda"), mirror="")


SCRIPTS = [
    table3.table3,
    table4.table4,
    figures3_4.figures3_4,
    pretraining.pretraining,
    finetuning.finetuning,
]


@pytest.mark.parametrize("preset", ["reduced", "paper"])
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.__name__)
def test_scripts_ask_for_valid_runs_once_and_tabulate_them(script, preset, tmp_path, monkeypatch):
    asked = []

    def run(config, _):
        check_effects(config)
        asked.append(flattened(validated(config)))
        return {"test_error": 0.4321, "validation_loss": 0.5}

    monkeypatch.setattr(rp, "run", run)
    monkeypatch.setattr(figures3_4, "liblinear", lambda *_: {"test_error": 0.5})
    monkeypatch.setattr(common, "save_figure", lambda *_: None)
    common.main(script, ["--preset", preset, "--output", str(tmp_path)])
    table = (tmp_path / f"{script.__name__}-{preset}.md").read_text()
    assert table.count("43.21") == len(asked) == len({str(fields) for fields in asked})


def test_a_tuned_cell_chooses_on_validation_rows_once_for_all_seeds(tmp_path, monkeypatch):
    asked = []

    def run(config, _):
        asked.append((config.seed, config.train.l2))
        if config.train.l2 == 4:
            raise DivergedError
        return {"validation_loss": abs(config.train.l2 - 2), "test_error": config.train.l2}

    monkeypatch.setattr(rp, "run", run)
    experiment, choices = common.Experiment(output=tmp_path), {"train.l2": [1.0, 2.0, 4.0]}
    cells = [tuning.tuned(experiment, f"s{i}", rp.paper_config(), choices, i) for i in (1, 0)]
    results = experiment.run(cells)
    assert asked == [(0, 1), (0, 2), (0, 4), (1, 2)]
    assert [(r["test_error"], r["chosen"]) for r in results.values()] == [(2, {"train.l2": 2})] * 2


@pytest.mark.parametrize(
    ("script", "row"),
    [
        (layers.layers, "| Gain from a ReLU | -7.00 ± 0.00 | -7.00 ± 0.00 |"),
        (figure5.figure5, "| synthetic, k = 4000 | 20.00 | 27.00 |"),
    ],
)
def test_tuned_scripts_ask_for_valid_runs_and_compare_them(script, row, tmp_path, monkeypatch):
    def run(config, _):
        check_effects(validated(config))
        error = 20 + config.seed + 7 * config.projection.relu
        return {"test_error": error / 100, "validation_loss": 0.5}

    monkeypatch.setattr(rp, "run", run)
    monkeypatch.setattr(common, "save_figure", lambda *_: None)
    common.main(script, ["--preset", "paper", "--output", str(tmp_path)])
    assert row in (tmp_path / f"{script.__name__}-paper.md").read_text()


def test_the_fine_tuned_synthetic_network_predicts_as_well_as_it_trained(tmp_path):
    """With a weak L2 cost it comes to rely on dropout's noise, and errs on 26% of these rows."""
    config = networks.network(common.Experiment(), "synthetic", "count_sketch", "linear")
    smaller = {"projection.dim": 64, "model.hidden": (64, 64), "train.batch_size": 128}
    config = updated(config, smaller | {"verbose": False, "projection.learning_rate": 8.0})
    config.synthetic.update({"rows": 16_000, "features": 12_500, "density": 8e-4})
    assert rp.run(config, tmp_path)["test_error"] < 0.24


def test_the_reduced_figures_keep_a_rows_nonzeros_and_a_features_rows():
    reduced, paper = (
        figures3_4._config(common.Experiment(preset), "li", 3e-5, 0.2).synthetic
        for preset in ("reduced", "paper")
    )
    for size in ("rows", "features"):
        assert reduced[size] * reduced.density == pytest.approx(paper[size] * paper.density)


def test_without_an_intercept_a_linear_model_misses_half_of_one_class(tmp_path):
    settings = rp.default_config().synthetic.to_dict() | SMALL_SYNTHETIC | {"rows": 3000}
    for name in figures3_4.LINEAR:
        error = figures3_4.liblinear(name, settings, tmp_path)["test_error"]
        assert 0.2 < error < 0.3 if "no-intercept" in name else error < 0.1


def test_cells_can_be_listed_chosen_and_recorded(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(rp, "run", lambda config, _: {"test_error": 0.25})
    monkeypatch.setattr(records, "FOLDER", tmp_path / "results")
    options = ["--output", str(tmp_path), "--only"]
    common.main(table3.table3, [*options, "mnist-li", "--record"])
    (recorded,) = records.load("reduced").values()
    assert (recorded["test_error"], recorded["settings"]["projection.scheme"]) == (0.25, "li")
    assert recorded["hardware"] and recorded["commit"]
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        common.main(table3.table3, [*options, "li-|srht", "--list"])
    assert not stop.value.code
    assert capsys.readouterr().out == "mnist-li-fixed finished\nmnist-srht-fixed to do\n"
    with pytest.raises(SystemExit, match="matches no cell"):
        common.main(table3.table3, [*options, "mnsit"])


def test_a_grid_runs_every_combination_and_gives_an_interval_over_seeds(
    tmp_path, monkeypatch, capsys
):
    def run(config, _):
        assert config.train.epochs == 3
        return {"test_error": (sum(config.model.hidden) + config.seed) / 100}

    monkeypatch.setattr(rp, "run", run)
    options = ["configs/demo.py", "--output", str(tmp_path), "--config.train.epochs=3", "--over"]
    grid.main([*options, "model.hidden", "(8,)", "(8,8)", "--over", "seed", *"01234"])
    # Seeds add 0 to 4, whose standard error is √0.5, and Student's t for five is 2.776.
    assert "| model.hidden=(8,8) | 5 of 5 |  |  | 18.00 ± 1.96 |" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"did you mean model\.hidden"):
        grid.main([*options, "model.hiden", "8"])


def test_the_resnets_choose_gamma_on_validation_images_and_pair_their_seeds(
    tmp_path, monkeypatch, capsys
):
    errors = dict(zip(resnets.INITIALIZERS, np.random.default_rng(0).random((3, 10)), strict=True))
    groups = []

    def write_curve(config, folder):
        """Validation prefers γ = 0.3 and the test images 1. Only the last two epochs count."""
        init, folder = config.init, folder / f"{config.init.scheme}{config.init.gamma}"
        last = errors[init.scheme][config.seed] if config.seed < 10 else 1 - init.gamma
        rows = [f"{abs(init.gamma - 0.3)},{x}" for x in [1] * 8 + [last - 0.1, last + 0.1]]
        folder.mkdir()
        (folder / "curve.csv").write_text("\n".join(["validation_error,test_error", *rows]))
        return folder

    def run_side_by_side(configs, workdir):
        for config in configs:
            check_effects(validated(config))
        groups.append([config.init.gamma for config in configs])
        return [write_curve(config, workdir) for config in configs]

    monkeypatch.setattr(resnets, "run_side_by_side", run_side_by_side)
    common.main(resnets.resnets, ["--preset", "paper", "--output", str(tmp_path)])
    assert groups == [[0.1, 0.3, 1.0]] + [[0, 0, 0.3]] * 10
    low, high = scipy.stats.ttest_rel(errors["srht"], errors["he"]).confidence_interval()
    row = re.search(r"\| SRHT \| (\S+) ± \S+ \| (\S+) ± (\S+) ", capsys.readouterr().out)
    expected = 100 * errors["srht"].mean(), 50 * (low + high), 50 * (high - low)
    assert list(map(float, row.groups())) == pytest.approx(expected, abs=0.005)


def test_kernel_statistics_of_a_known_matrix():
    found = kernels.statistics(np.array([[3.0, 0], [4, 5]]))
    expected = {"largest_singular_value": 45**0.5, "smallest_singular_value": 5**0.5}
    expected |= {"norm_spread": 0, "correlation": 0.8, "kurtosis": 24.5 / 3.5**2 - 3}
    assert found == pytest.approx(expected)


def test_the_balance_shows_each_cost_beside_table_3s_error(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(rp, "run", lambda config, _: {"test_error": 0.25})
    options = ["--output", str(tmp_path), "--data", str(data), "--only", "count_sketch"]
    for script in (table3.table3, balance.balance):
        common.main(script, options)
    assert re.search(r"not run; not run \| [\d.]+ µs; 25.00", capsys.readouterr().out)


def test_table_1_recovers_known_exponents(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(table1, "seconds", lambda *_, d, k, n=1, nnz=1: n * d**0.5 * k)
    common.main(table1.table1, ["--output", str(tmp_path)])
    assert "O(n√d·k); n 1.0, d 0.5, k 1.0" in capsys.readouterr().out


def test_the_manuals_tables_are_those_of_the_committed_results():
    page = manual.PAGE.read_text(encoding="utf-8")
    assert set(re.findall(r"<!-- table: (\S+) -->", page)) == set(manual.tables())
    assert page == manual.with_tables(page), "run python -m experiments.manual"
    for preset in ("paper", "reduced"):
        for name, result in records.load(preset).items():
            assert {"hardware", "commit", "source"} <= set(result), name

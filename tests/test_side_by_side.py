"""Runs side by side, against the same runs one after another."""

import csv
import json

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import rp_jax as rp
from experiments import common, initialization
from rp_jax.core.errors import InputError
from rp_jax.data.batching import Batches
from rp_jax.models.resnet import ResidualNetwork
from rp_jax.pipeline import side_by_side
from rp_jax.pipeline.config import updated
from rp_jax.pipeline.side_by_side import run_side_by_side
from rp_jax.training import pauses, step
from rp_jax.training.objectives import MeanLoss
from rp_jax.training.optimizers import Optimizer
from rp_jax.training.side_by_side import RunsSideBySide, stacked
from rp_jax.training.step import begin, steps_in_one_call
from rp_jax.training.tasks import Classes

RNG = np.random.default_rng(0)
X, Y = RNG.integers(256, size=(56, 8, 8, 3), dtype=np.uint8), np.arange(56) % 3
BASE = {
    "data.source": lambda: {"train": (X[:44], Y[:44]), "test": (X[44:], Y[44:])},
    "model.depth": 8,
    "train.epochs": 2,
    "train.batch_size": 16,
    "train.learning_rate": 0.01,
    "seed": 5,
    "verbose": False,
}


def config(**init):
    changes = {f"init.{name}": value for name, value in init.items()}
    return updated(rp.paper_config("resnet"), BASE | changes)


def curve(folder):
    with (folder / "curve.csv").open() as file:
        rows = list(csv.DictReader(file))
    return [{name: float(x) for name, x in row.items() if name != "seconds"} for row in rows]


def weights(folder):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(rp.load(folder).network)])


@pytest.fixture(scope="module")
def quick_compiling():
    """The same steps without LLVM's optimizations, which take longer than these runs do."""
    options = {"xla_backend_optimization_level": 0}
    steps = jax.jit(steps_in_one_call.__wrapped__, static_argnums=(0, 5), compiler_options=options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(step, "steps_in_one_call", steps)
        yield


@pytest.fixture(scope="module")
def trained(tmp_path_factory, quick_compiling):
    """Three runs, of which the middle one overflows, and the folders that they gave."""
    configs = [config(), config(scheme="count_sketch", gamma=1e38), config(seed=1)]
    workdir = tmp_path_factory.mktemp("together")
    with jax.default_matmul_precision("highest"):
        return configs, workdir, run_side_by_side(configs, workdir)


def test_runs_match_separate_ones_though_another_diverges(trained, tmp_path, full_precision):
    configs, _, folders = trained
    assert folders[1] is None
    for number in (0, 2):
        rp.run(configs[number], alone := tmp_path / str(number))
        assert curve(folders[number]) == [pytest.approx(row, rel=1e-3) for row in curve(alone)]
        np.testing.assert_allclose(weights(folders[number]), weights(alone), rtol=1e-3, atol=1e-4)
        if jax.default_backend() == "cpu":  # No NaN reached it, so it was not trained again alone.
            assert not (folders[number] / "results.json").exists()
    assert np.abs(weights(folders[0]) - weights(folders[2])).max() > 0.1


def test_stopped_runs_resume_exactly(trained, tmp_path, monkeypatch, full_precision):
    configs, _, folders = trained
    train_on, begun_at = RunsSideBySide.train_on, []

    def stop_in_second_epoch(run, chunk, updates):
        begun_at.append(run.steps)
        if begun_at != [0, 2]:
            return train_on(run, chunk, updates)
        train_on(run, chunk, updates[:1])
        monkeypatch.setattr(run.pauses, "decide", lambda **_: pauses.Decision(save=True, stop=2))
        return run.pause()

    monkeypatch.setattr(RunsSideBySide, "train_on", stop_in_second_epoch)
    with pytest.raises(KeyboardInterrupt):
        run_side_by_side(configs, tmp_path)
    resumed = run_side_by_side(configs, tmp_path)
    assert begun_at == [0, 2, 3]
    assert resumed[1] is None
    assert curve(resumed[2]) == [pytest.approx(row, rel=1e-5) for row in curve(folders[2])]
    np.testing.assert_allclose(weights(resumed[2]), weights(folders[2]), atol=1e-6)


def test_a_workdir_keeps_to_its_runs(trained, monkeypatch):
    configs, workdir, folders = trained
    monkeypatch.delattr(side_by_side, "_train_and_write")
    assert run_side_by_side(configs, workdir) == folders
    with pytest.raises(InputError, match=r"different run \(init.seed was"):
        run_side_by_side([*configs[:2], config(seed=2)], workdir)


def test_a_run_that_is_lost_only_beside_others_is_trained_alone(
    trained, tmp_path, monkeypatch, full_precision
):
    configs, _, folders = trained
    monkeypatch.setattr(side_by_side, "_train_and_write", lambda *_: [False])
    (folder,) = run_side_by_side(configs[:1], tmp_path)
    assert curve(folder) == [pytest.approx(row, rel=1e-3) for row in curve(folders[0])]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"seed": 6}, "but seed differs"), ({"train.patience": 3}, "train.patience=0")],
)
def test_runs_that_cannot_go_together_are_refused(change, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run_side_by_side([config(), updated(config(), change)], tmp_path / "runs")
    assert not (tmp_path / "runs").exists()


def convolutions_outside_cond(jaxpr):
    count = 0
    for equation in jaxpr.eqns:
        count += equation.primitive.name == "conv_general_dilated"
        if equation.primitive.name != "cond":
            inner = jax.extend.core.jaxprs_in_params(equation.params)
            count += sum(map(convolutions_outside_cond, inner))
    return count


def test_the_step_lowers_for_cuda_and_tpu_and_still_skips_dropped_blocks(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(np, "stack", jnp.stack)  # so that `stacked` can be traced
    setups = []

    def first_state():
        one = ResidualNetwork((8, 8, 3), 3, depth=8, augment=True, rngs=nnx.Rngs(0))
        setup, state = begin(
            stacked([one] * 10),
            MeanLoss(Classes.row_losses),
            Optimizer(),
            steps_per_epoch=3,
            seed=0,
            is_side_by_side=True,
        )
        setups.append(setup)
        return state

    state = jax.eval_shape(first_state)
    chunk, count = next(Batches(X, Y, np.ones(len(Y)), size=16, seed=0).chunks(range(1)))
    arguments = setups[0], state, chunk, 0, count, False
    text = jax.export.export(steps_in_one_call, platforms=["cuda", "tpu"])(*arguments).mlir_module()
    assert "feature_group_count = 10" in text
    assert "callback" not in text
    # Only the stem's convolution and its kernel's gradient run whatever is dropped.
    assert convolutions_outside_cond(steps_in_one_call.trace(*arguments).jaxpr.jaxpr) == 2


@pytest.fixture
def pretend_training(monkeypatch):
    """The groups of configs that were trained. Li's runs diverge side by side."""
    groups = []

    def write(config, folder):
        folder.mkdir(exist_ok=True)
        error = initialization.INITIALIZERS.index(config.init.scheme) + config.init.seed / 10
        (folder / "curve.csv").write_text(f"test_error,validation_error\n{error},0.1\n")
        return folder

    def alone(config, workdir):
        groups.append([config])
        (write(config, workdir) / "config.json").touch()
        return {"validation_error": abs(config.init.gamma - 0.3)}

    def together(configs, workdir):
        side_by_side._joint_fields(configs)
        groups.append(configs)
        folders = [write(each, workdir / str(i)) for i, each in enumerate(configs)]
        return [None if c.init.scheme == "li" else f for c, f in zip(configs, folders, strict=True)]

    monkeypatch.setattr(rp, "run", alone)
    monkeypatch.setattr(initialization, "run_side_by_side", together)
    monkeypatch.setattr(initialization, "CONFIGS", {"svhn": initialization.CONFIGS["svhn"]})
    monkeypatch.setattr(common, "save_figure", lambda *_: None)
    monkeypatch.setitem(initialization.SEEDS, "reduced", range(2))
    return groups


def test_shards_of_the_study_take_whole_groups(pretend_training, tmp_path):
    options = ["--output", str(tmp_path), "--shared-seed", "--side-by-side", "8", "--shard"]
    sizes = []
    for shard in ("1/3", "2/3", "0/3", "0/1"):
        initialization.command([*options, shard])
        sizes.append([len(group) for group in pretend_training])
        pretend_training.clear()
    assert sizes == [[1, 1, 1, 4], [], [8], []]  # Three runs choose γ, once.
    for name, expected in (("he-seed1", [0.1]), ("srht-seed1", [4.1]), ("li-seed0", None)):
        (file,) = tmp_path.rglob(f"{name}-*/cell.json")
        assert json.loads(file.read_text()).get("curve") == expected
    assert "γ = 0.3" in (tmp_path / "initialization-svhn-shared-seed-reduced.md").read_text()


def test_the_study_groups_by_seed_and_keeps_runs_made_alone(pretend_training, tmp_path):
    options = ["--output", str(tmp_path), "--side-by-side"]
    initialization.command([*options, "1", "--only", "he-seed0"])
    initialization.command([*options, "10"])
    seeds = [[(c.seed, c.init.seed) for c in group] for group in pretend_training]
    assert seeds == [[(0, -1)], *[[(1000, -1)]] * 3, [(0, -1)] * 5, [(1, -1)] * 6]

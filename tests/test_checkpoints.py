"""Stopping a run in every way that runs stop, and going on."""

import errno
import os
import signal
from pathlib import Path

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rp_jax as rp
from rp_jax.core.errors import DivergedError, NoRoomError
from rp_jax.training import checkpoints, pauses
from rp_jax.training.checkpoints import Stage
from tests.runs import assert_same_run, curve, stopped, write_table_of_ids
from tests.support import documents, files_limited_to, libsvm_text, quick_config

exact = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU adds in any order")

PLAIN = {"data__path": "rows.svm", "train__refit": False, "linear": "off"}
PRETRAINED = PLAIN | {"pretrain__epochs": 1, "projection__mode": "fixed"}


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch, stop_after):
    monkeypatch.chdir(tmp_path)
    Path("rows.svm").write_text(libsvm_text(*documents(600)))
    write_table_of_ids("ids.csv")


@exact
@pytest.mark.parametrize(
    "fields",
    [
        {"data__path": "rows.svm", "projection__update_share": 0.5, "train__epochs": 2},
        {"data__path": "ids.csv", "train__refit": False, "train__batch_size": 64},
        PRETRAINED,
    ],
    ids=["default network in folds", "label counts", "pretrained"],
)
def test_a_run_stopped_again_and_again_ends_bit_for_bit_the_same(fields, stop_after):
    steps = stop_after(0)
    expected = rp.run(config := quick_config(**fields), "whole")
    every = len(steps) * 2 // 7  # so that it is stopped three times
    assert bool(rp.load("whole").ensemble.count_model) == (config.data.path == "ids.csv")
    for attempt in range(len(steps) // every):
        stop_after(every, (signal.SIGTERM, signal.SIGINT)[attempt % 2])
        stopped(config, raises=(SystemExit, KeyboardInterrupt)[attempt % 2])
    rest = stop_after(0)
    results = rp.run(config, "w")
    assert len(rest) == len(steps) % every
    assert_same_run("w", "whole")
    np.testing.assert_array_equal(curve("w"), curve("whole"))
    assert results | {"train_seconds": 0} == expected | {"train_seconds": 0}
    assert not Path("w/checkpoints").exists()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert (rp.run(config, "w"), len(rest)) == (results, len(steps) % every)


def test_a_changed_config_is_refused_with_its_fields(stop_after):
    stop_after(5)
    stopped(quick_config(**PLAIN))
    with pytest.raises(rp.InputError, match=r"seed was 0, train\.epochs was 4"):
        rp.run(quick_config(**PLAIN, seed=1, train__epochs=9), "w")


@exact
def test_a_damaged_last_checkpoint_and_a_full_disk_lose_no_earlier_one(stop_after, capsys):
    rp.run(config := quick_config(**PLAIN), "whole")
    for count in (20, 20):
        stop_after(count)
        stopped(config)
    folder = Path("w/checkpoints/fold1.network")
    older, last = sorted(folder.iterdir(), key=lambda path: int(path.name))
    stop_after(1)
    with files_limited_to(20_000), pytest.raises(NoRoomError, match="File too large"):
        rp.run(config, "w")
    assert set(folder.iterdir()) == {older, last}
    largest = max(last.rglob("*"), key=lambda path: path.stat().st_size)
    with largest.open("r+b") as file:
        file.seek(largest.stat().st_size // 2)
        file.write(b"rot")
    rest = stop_after(0)
    rp.run(config, "w")
    assert f"{last} is damaged" in capsys.readouterr().err
    assert 24 < len(rest) <= 44
    assert_same_run("w", "whole")
    board = EventAccumulator("w/tensorboard/fold1.network").Reload()
    shown = [(event.step, event.value) for event in board.Scalars("validation_loss")]
    np.testing.assert_allclose(shown, curve("w")[:, [0, 2]] * [16, 1], rtol=1e-6)


def test_divergence_keeps_the_last_good_checkpoint(monkeypatch):
    monkeypatch.setattr(pauses, "_LONGEST_UNSAVED", 0)
    config = quick_config(**PLAIN, train__optimizer="sgd", train__learning_rate=1e6)
    with pytest.raises(DivergedError, match=r"lower train\.learning_rate.*last good checkpoint"):
        rp.run(config, "w")
    state = Stage(Path("w"), "fold1.network").latest()["state"]
    assert state["step"] > 0
    assert all(np.isfinite(array).all() for array in state.values())


def test_a_stage_returns_what_it_was_given_and_refuses_a_newer_format(monkeypatch):
    value = {"a": [np.zeros((0, 2), np.float32), np.int64(2**62), np.eye(3).T[:2]], "b": None}
    Stage(Path("w"), "x").save(value)
    np.testing.assert_equal(Stage(Path("w"), "x").once(pytest.fail), value)
    monkeypatch.setattr(checkpoints, "FORMAT", 0)
    with pytest.raises(rp.InputError, match="upgrade"):
        Stage(Path("w"), "x").latest()


@pytest.mark.parametrize("name", ["run[lr=0.1]", "a*b?c#d|e\\f 50%41", "caf\udce9"])
def test_checkpoints_need_neither_a_plain_name_nor_renaming_folders(name, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    for function in ("rename", "replace"):
        real = getattr(os, function)
        monkeypatch.setattr(
            os, function, lambda a, b, real=real: refuse() if Path(a).is_dir() else real(a, b)
        )
    Stage(Path(name), "x").save({"w": np.arange(5.0)})
    np.testing.assert_array_equal(Stage(Path(name), "x").latest()["w"], np.arange(5.0))
    monkeypatch.setattr(os, "mkdir", refuse)
    with pytest.raises(rp.InputError, match=r"not supported\); the earlier ones are whole$"):
        Stage(Path(name), "y").save({})


def test_only_a_long_run_saves_work_that_took_a_while(monkeypatch):
    monkeypatch.setattr(checkpoints, "WORTH_SAVING", 1)
    stage = Stage(Path("w"))

    def work():
        stage.clock.earlier += 6
        return 1

    assert [(stage / name).once(work) for name in ("early", "late")] == [1, 1]
    assert [path.name for path in Path("w/checkpoints").iterdir()] == ["late"]


@pytest.mark.parametrize(("seconds", "interval"), [(100, 10), (10**6, 600)])
def test_a_kill_loses_a_tenth_of_the_run_or_ten_minutes(seconds, interval):
    stage = Stage(Path("w"))
    stage.clock.earlier, watch = seconds, pauses.PauseSchedule(stage)
    watch._saved -= 0.9 * interval
    assert not watch.decide().save
    watch._saved -= 0.2 * interval
    assert watch.decide().save

import filelock
import jax.numpy as jnp
import numpy as np
import pytest

import rp_jax as rp
from rp_jax.core.errors import DivergedError
from rp_jax.sweep import Cell, sweep


def cells(ran, power=2):
    def run(i):
        ran.append(i)
        return {"value": i**power}

    return [Cell(f"cell{i}", {"power": power}, lambda _, i=i: run(i)) for i in range(5)]


def test_shards_cover_every_cell_once_and_changed_settings_run_again(tmp_path):
    ran = []
    assert list(sweep(cells(ran), tmp_path, shard=(1, 2))) == ["cell1", "cell3"]
    sweep(cells(ran), tmp_path, shard=(0, 2))
    assert sweep(cells(ran), tmp_path) == {f"cell{i}": {"value": i * i} for i in range(5)}
    assert ran == [1, 3, 0, 2, 4]
    assert sweep(cells(ran, power=3), tmp_path, only="2") == {"cell2": {"value": 8}}


def test_a_cell_that_runs_elsewhere_is_left_alone(tmp_path):
    ran = []
    with filelock.FileLock(cells(ran)[2].result_file(tmp_path).with_suffix(".lock")):
        sweep(cells(ran), tmp_path)
    assert ran == [0, 1, 3, 4]


def test_divergence_is_a_result_and_missing_data_is_not(tmp_path, capsys):
    def diverge(_):
        raise DivergedError

    missing = Cell("missing", {}, lambda folder: rp.read_libsvm(folder / "none.svm"))
    results = sweep([missing, Cell("wild", {}, diverge)], tmp_path)
    assert results == {"wild": {"diverged": True}}
    assert "missing: not run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("which", "cause"),
    [
        ({"only": "cell9"}, "matches no cell"),
        ({"only": "cell("}, "not a regular expression"),
        ({"shard": (2, 2)}, "no shard 2 of 2"),
    ],
)
def test_a_choice_of_no_cells_is_refused(which, cause, tmp_path):
    with pytest.raises(rp.InputError, match=cause):
        sweep(cells([]), tmp_path, **which)


def test_waiting_takes_over_a_cell_that_another_process_gave_up(tmp_path):
    ran = []
    first, second = cells(ran)[:2]
    elsewhere = filelock.FileLock(first.result_file(tmp_path).with_suffix(".lock"))
    elsewhere.acquire()
    releasing = second._replace(run=lambda folder: elsewhere.release() or second.run(folder))
    assert len(sweep([first, releasing], tmp_path, wait=True)) == 2
    assert ran == [1, 0]


def test_a_result_may_hold_numpy_and_jax_values(tmp_path):
    cell = Cell("a", {}, lambda _: {"loss": np.float32(0.5), "curve": jnp.arange(2)})
    assert sweep([cell], tmp_path) == {"a": {"loss": 0.5, "curve": [0, 1]}}

"""Rows on disk, and training on them without holding them."""

import concurrent.futures
import os
import time
import types

import numpy as np
import pytest
from flax import nnx

import rp_jax as rp
from rp_jax.auto import preparation, svm
from rp_jax.core.errors import NoRoomError
from rp_jax.core.sparse import Csr
from rp_jax.data import cache, files, view
from rp_jax.data.blocks import Block
from rp_jax.data.readers import libsvm
from rp_jax.data.sets.download import cache_folder
from rp_jax.data.view import View
from rp_jax.system import resources
from rp_jax.training import checkpoints
from rp_jax.training.projected import Projected
from tests.support import documents, files_limited_to, libsvm_text, quick_config, random_rows

X, Y = documents(600)


@pytest.fixture
def text(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "SMALLEST_CACHED", 1)
    (path := tmp_path / "rows.svm").write_text(libsvm_text(X, Y))
    return path


@pytest.fixture
def parses(monkeypatch):
    calls, parse = [], libsvm._whole_lines

    def counted(read):
        calls.append(read)
        time.sleep(0.05)
        return parse(read)

    monkeypatch.setattr(libsvm, "_whole_lines", counted)
    return calls


def entries():
    return [path for path in (cache_folder() / "rows").iterdir() if path.is_dir()]


def test_text_is_parsed_once_even_by_two_runs_at_once(text, parses):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for examples in pool.map(files.read, [text] * 3):
            assert (examples.X[:].to_scipy(600) != X).nnz == 0
            np.testing.assert_array_equal(examples.y, Y)
    assert len(parses) == 1
    assert not (cache_folder() / "rows").stat().st_mode & 0o077


def test_an_edit_that_keeps_the_size_and_time_is_noticed(text):
    old, stat = files.read(text), text.stat()
    time.sleep(0.02)
    text.write_text("7" + text.read_text()[1:])
    os.utime(text, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert (files.read(text).y[0], old.y[0], len(entries())) == (7, 0, 1)


@pytest.mark.parametrize("name", ["index.json", "ids", "y.npy"])
def test_a_half_written_entry_is_built_again(text, parses, name):
    files.read(text)
    os.truncate(entries()[0] / name, 40)
    assert (files.read(text).X[:].to_scipy(600) != X).nnz == 0
    assert len(parses) == 2


def test_entries_of_deleted_and_of_bad_files_do_not_stay(text):
    files.read(text)
    text.unlink()
    (bad := text.with_name("bad.svm")).write_text("1 1:1\n1 x\n")
    with pytest.raises(rp.InputError, match=r"bad\.svm:2"):
        files.read(bad)
    assert entries() == []


def test_an_edit_through_a_memory_map_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "SMALLEST_CACHED", 1)
    monkeypatch.setattr(cache, "_CHECKSUM_BYTES", 64)
    array = np.lib.format.open_memmap(path := tmp_path / "x.npy", "w+", np.float32, (50, 2))
    np.save(tmp_path / "x.labels.npy", np.arange(50))
    for value in (1, 2):
        array[-1, -1] = value
        assert files.read(path).X[:].values.tolist() == [value]


def test_a_file_that_changes_while_it_is_read_is_not_kept(text):
    def parse():
        yield from libsvm.stream_libsvm(text)
        text.write_text("1 1:1\n")

    assert len(cache.cached([text], "", parse).y) == 600
    assert entries() == []


def test_rows_removed_from_a_file_leave_the_cache(text, monkeypatch):
    files.read(text)
    monkeypatch.setattr(cache, "SMALLEST_CACHED", 100)
    text.write_text("1 1:1\n")
    files.read(text)
    assert entries() == []


@pytest.mark.parametrize("labels", [("ham", "spam"), ("1,5", "2")])
def test_text_labels_and_groups_are_cached(text, parses, labels):
    text.write_text(f"{labels[0]} qid:4 1:1\n{labels[1]} qid:9 2:1\n")
    for examples in (files.read(text), files.read(text)):
        assert examples.y.tolist() in (["ham", "spam"], [[1, 0, 1], [0, 1, 0]])
        assert examples.groups.tolist() == [4, 9]
    assert len(parses) == 1


def test_a_table_is_read_once_for_each_choice_of_columns(text, monkeypatch):
    (table := text.with_name("t.csv")).write_text("a,b,t\n" + "x,u,hi there\ny,v,bye now\n" * 9)
    choices = {("a",): ["x", "y"], ("b",): ["u", "v"]}
    for _ in range(2):
        for labels, expected in choices.items():
            data = files.own_files(table, options=files.ReadOptions(labels, group="t"))
            assert (data.train.y[:2].tolist(), len(set(data.train.groups))) == (expected, 2)
        monkeypatch.setattr(files, "tables", types.SimpleNamespace(is_table=lambda _: True))


def test_ids_widen_when_a_late_block_needs_it():
    blocks = [Csr(np.array([0, 2]), ids, np.ones(2, np.float32)) for ids in
              (np.int32([1, 2**31 - 1]), np.int64([3, 2**62]), np.int32([4, 5]))]  # fmt: skip
    rows = cache.cached([], "", lambda: (Block(X, np.ones(1)) for X in blocks)).X
    assert rows.ids.tolist() == [1, 2**31 - 1, 3, 2**62, 4, 5]


def test_a_disk_that_is_too_small_or_fills_up(text, monkeypatch):
    with files_limited_to(10_000), pytest.raises(NoRoomError, match="RP_JAX_DATA"):
        files.read(text)
    assert entries() == []
    monkeypatch.setattr(resources, "free_disk", lambda _: 1000)
    with pytest.raises(NoRoomError, match=r"caching .* needs about 0\.1 MB"):
        files.read(text)


def test_a_cache_folder_that_cannot_be_made_is_done_without(text, monkeypatch):
    monkeypatch.setenv("RP_JAX_DATA", str(text / "below-a-file"))
    assert len(files.read(text).y) == 600


def test_a_network_that_cannot_fit_says_so_before_training(text, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "WORTH_SAVING", 0)
    monkeypatch.setattr(resources, "memory", lambda: 10**9)
    config = quick_config(data__path=text, model__hidden=(20_000, 20_000))
    with pytest.raises(NoRoomError, match=r"needs at least 4\.8 GB .* has 1\.0 GB"):
        rp.run(config, tmp_path / "w")
    monkeypatch.setattr(resources, "free_disk", lambda _: 10**5)
    with pytest.raises(NoRoomError, match="checkpointing needs about"):  # and not "a different run"
        rp.run(quick_config(data__path=text), tmp_path / "w")


def test_the_fingerprint_is_what_existing_workdirs_hold(text):
    assert files.own_files(str(text), str(text)).fingerprint() == "7be7202f"


@pytest.mark.parametrize("scheme", [rp.srht, rp.count_sketch])
def test_projecting_once_or_for_each_batch_gives_the_same(scheme, monkeypatch):
    rows = random_rows(300, 80) + 1000 * random_rows(1, 80)[[0] * 300]
    layer, order = rp.FixedProjection(80, 16, scheme=scheme, rngs=nnx.Rngs(0)), np.arange(300)[::-7]
    Z = rp.project(layer.projection.get_value(), rows).astype(float)
    expected = (Z - Z.mean(axis=0)) / Z.std(axis=0)
    for in_memory, disk in ((10**9, 0), (0, 10**9), (0, 0)):
        monkeypatch.setattr(cache, "SCRATCH_IN_MEMORY", in_memory)
        monkeypatch.setattr(resources, "free_disk", lambda _, disk=disk: disk)
        projected = Projected(layer, View(Csr.of(rows)))
        projected.moments = projected.measure()
        assert (projected._kept is not None) == (scheme is rp.srht and bool(in_memory or disk))
        np.testing.assert_allclose(projected[order], expected[order], atol=2e-3)


def test_streamed_training_gives_the_same_members_as_training_in_memory(
    text, tmp_path, monkeypatch
):
    config = quick_config(data__path=text, features__weighting="idf-bayes", train__refit=False)
    config.model.skip = 0.0  # so that the network does not depend on the linear models
    # Rows that fit memory are put in an order of their own, which would change the split.
    monkeypatch.setattr(preparation, "merge_copies", lambda rows, _, counts, *__: (rows, counts))
    monkeypatch.setattr(svm, "_TOLERANCE", 1e-3)
    rp.run(config, tmp_path / "memory")
    monkeypatch.setattr(view, "MOST_IN_MEMORY", 100)
    monkeypatch.setattr(view, "BLOCK_NONZEROS", 1000)
    monkeypatch.setattr(cache, "SCRATCH_IN_MEMORY", 0)
    rp.run(config, tmp_path / "streamed")
    whole, streamed = (rp.load(tmp_path / name) for name in ("memory", "streamed"))
    assert whole.architecture.name == "embedding"
    networks = (next(model.blocks(X)).by_blend["network"] for model in (whole, streamed))
    np.testing.assert_allclose(*networks, atol=0.02)
    weights = {member.weighting: member.w for member in whole.ensemble.linear}
    common = [member for member in streamed.ensemble.linear if member.weighting in weights]
    assert common
    assert len(streamed.ensemble.linear) <= 2
    for member in common:
        np.testing.assert_allclose(member.w, weights[member.weighting], atol=0.02)

"""Downloading the named sets, from servers on loopback."""

import bz2
import contextlib
import gzip
import http.server
import importlib.util
import io
import socket
import sys
import tarfile
import threading
from pathlib import Path

import filelock
import numpy as np
import PIL.Image
import pytest

import rp_jax as rp
from rp_jax.data import sets
from rp_jax.data.sets import collection, download, url
from rp_jax.data.sets.download import cache_folder
from tests.support import serving

CONTENT = np.random.default_rng(0).bytes(1000)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(download, "BACKOFF", 0)


def digits(n):
    """Noise, with a bright row whose place is the label."""
    x, y = np.random.default_rng(n).integers(0, 60, (n, 28, 28), np.uint8), np.arange(n) % 3
    x[np.arange(n), y] = 255
    return x, y


@contextlib.contextmanager
def unreliable(replies, ranges=True):
    """Serves CONTENT. Each of `replies` is "busy" or how many bytes to send; the last repeats.

    Yields the address, and a list of the byte from which each request asked to start.
    """
    starts = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            reply = replies[min(len(starts), len(replies) - 1)]
            starts.append(int(self.headers.get("Range", "bytes=0-")[6:-1]))
            start = starts[-1] if ranges else 0
            if reply == "busy" or start >= len(CONTENT):
                return self.send_error(503 if reply == "busy" else 416)
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(CONTENT) - start))
            self.send_header("Content-Encoding", "gzip")  # as Apache may say of a .gz file
            self.end_headers()
            self.wfile.write(CONTENT[start : start + reply])

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", starts
        finally:
            server.shutdown()


def fetched(address):
    return download.fetch(address, "set.gz", Path.read_bytes)


def test_a_download_retries_and_resumes_for_as_long_as_it_gains():
    with unreliable(["busy", "busy", 100]) as (address, starts):
        assert fetched(address) == CONTENT
    assert starts == [0, 0, *range(0, 1000, 100)]


def test_a_later_run_resumes_a_download_that_gave_up():
    with unreliable([300, 0]) as (address, _), pytest.raises(rp.InputError, match="300 bytes"):
        fetched(address)
    with unreliable([1000]) as (address, starts):
        assert fetched(address) == CONTENT
    assert (starts, cached()) == ([300], ["set.gz"])


def test_a_server_without_ranges_starts_again_but_not_for_ever():
    with unreliable([300], ranges=False) as (address, _), pytest.raises(rp.InputError):
        fetched(address)
    with unreliable([500, 1000], ranges=False) as (address, _):
        assert fetched(address) == CONTENT


def test_a_download_that_stopped_after_its_last_byte_is_kept():
    cache_folder().mkdir()
    (cache_folder() / "partial-set.gz").write_bytes(CONTENT)
    with unreliable([1000]) as (address, _):
        assert fetched(address) == CONTENT


def archive(days=range(121)):
    """The release's layout, in the order of names and not of days, with one row a day."""
    members = {f"url_svmlight/Day{day}.svm": f"{(-1) ** day} {day + 1}:1\n" for day in days}
    members |= {"url_svmlight/FeatureTypes": "4\n5\n", "../escape.txt": "out"}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name, text in sorted(members.items()):
            member = tarfile.TarInfo(name)
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


@pytest.fixture
def small_table_2(monkeypatch):
    monkeypatch.setattr(url, "ROWS", (100, 21))


def cached():
    return [p.name for p in cache_folder().parent.rglob("*") if p.is_file() and p.suffix != ".lock"]


def test_url_downloads_once_and_splits_in_day_order(small_table_2):
    with serving(archive()) as address:
        url.url(path="", mirror=address, train_days=100)
    data = url.url(path="", mirror=address, train_days=100)
    assert data.train.X[:].ids.tolist() == list(range(1, 101))
    assert data.test.X[:].ids.tolist() == list(range(101, 122))
    assert cached() == ["url_svmlight.tar.gz"]


@pytest.mark.parametrize(
    ("served", "cause"),
    [
        ({"body": b"", "status": 404}, "HTTP 404 Not Found"),
        ({"body": b"", "status": 503}, "HTTP 503 Service Unavailable"),
        ({"body": b"<html>Sign in</html>"}, "damaged"),
        ({"body": archive()[:-6]}, "damaged"),
        ({"body": archive(range(110))}, "not the paper's"),
        ({"body": archive([0, 2])}, "Day1.svm is missing"),
    ],
    ids=["404", "503", "html", "truncated", "short", "gap"],
)
def test_a_bad_download_leaves_nothing_behind(small_table_2, served, cause):
    with serving(**served) as address, pytest.raises(rp.InputError, match=cause):
        url.url(path="", mirror=address, train_days=100)
    assert cached() == []


def test_without_a_network_it_says_what_to_put_where():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(rp.InputError) as error:
            url.url(path="", mirror=f"http://127.0.0.1:{unused.getsockname()[1]}/", train_days=100)
    assert str(cache_folder() / "url_svmlight.tar.gz") in str(error.value)
    assert "configs/demo.py" in str(error.value)


def test_url_folder_needs_a_test_day(tmp_path):
    for day in range(3):
        (tmp_path / f"Day{day}.svm").write_text("1 1:1\n")
    assert url.url(path=str(tmp_path), mirror="", train_days=2).test.X[:].n == 1
    with pytest.raises(rp.InputError, match="days 0 to 2"):
        url.url(path=str(tmp_path), mirror="", train_days=3)


def test_a_download_is_kept_only_with_the_papers_rows(monkeypatch):
    with serving(bz2.compress(b"1 1:1\n" * 10)) as mirror:
        with pytest.raises(rp.InputError, match="not the paper's 8,407,752"):
            collection.benchmark("kdda", path="", mirror=mirror)
        assert not list(cache_folder().glob("*.bz2"))
        small = collection.Release({"kdda.bz2": 10, "kdda.t.bz2": 10}, 200)
        monkeypatch.setitem(collection.RELEASES, "kdda", small)
        collection.benchmark("kdda", path="", mirror=mirror)
    assert collection.benchmark("kdda", path="", mirror=mirror).test.X[:].n == 10


def test_a_prepared_image_set_is_read_without_tensorflow():
    import tensorflow_datasets as tfds
    from array_record.python.array_record_module import ArrayRecordWriter

    builder = tfds.builder("mnist", data_dir=cache_folder() / "tfds", file_format="array_record")
    builder.data_path.mkdir(parents=True)
    splits = {"train": digits(6), "test": digits(3)}
    for split, (x, y) in splits.items():
        shard = builder.data_path / f"mnist-{split}.array_record-00000-of-00001"
        writer = ArrayRecordWriter(str(shard), "group_size:1")
        for image, label in zip(x, y, strict=True):
            PIL.Image.fromarray(image).save(png := io.BytesIO(), "png")
            example = {"image": png.getvalue(), "label": int(label)}
            writer.write(builder.info.features.serialize_example(example))
        writer.close()
    infos = [tfds.core.SplitInfo(name, [len(y)], 0) for name, (_, y) in splits.items()]
    builder.info.set_splits(tfds.core.SplitDict(infos))
    builder.info.write_to_directory(builder.data_path)
    found = sets.load("mnist", as_images=True)
    for examples, (x, y) in zip((found.train, found.test), splits.values(), strict=True):
        np.testing.assert_array_equal(examples.X, x[..., None])
        np.testing.assert_array_equal(examples.y, y)


def test_an_image_set_is_downloaded_and_prepared(monkeypatch):
    pytest.importorskip("tensorflow", reason="needs the images extra")
    import tensorflow_datasets as tfds

    x, y = digits(60_000)
    images_file = gzip.compress(bytes(16) + x.tobytes(), 1)
    labels_file = gzip.compress(bytes(8) + y.astype(np.uint8).tobytes())
    with serving(lambda path: images_file if "images" in path else labels_file) as address:
        monkeypatch.setattr(tfds.builder_cls("fashion_mnist"), "URL", f"{address}/")
        found = sets.load("fashion_mnist", as_images=True)
    assert (len(found.train.X), len(found.test.X)) == (60_000, 10_000)
    brightest = found.test.X.max(axis=(2, 3)).argmax(axis=1)
    np.testing.assert_array_equal(brightest, found.test.y)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("cifar10", "needs TensorFlow"),
        ("webspan", "webspam?"),
        ("cats_vs_dogs", "not a set of"),
    ],
)
def test_image_sets_that_cannot_be_had(name, cause, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(rp.InputError, match=cause):
        sets.load(name)


def test_preparing_holds_a_lock_and_fails_in_one_line(monkeypatch):
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.download.download_manager import NonMatchingChecksumError

    def prepare(*_, **__):
        with pytest.raises(filelock.Timeout):
            filelock.FileLock(cache_folder() / "tfds.lock").acquire(timeout=0)
        raise NonMatchingChecksumError("wrong\nchecksum" + " and so on" * 200)

    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *a: name == "tensorflow" or find_spec(name, *a)
    )
    monkeypatch.setattr(tfds.builder_cls("mnist"), "download_and_prepare", prepare)
    with pytest.raises(rp.InputError, match=r"could not prepare mnist .*wrong checksum") as error:
        sets.load("mnist")
    assert len(str(error.value)) < 450

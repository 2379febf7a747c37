import json
import re
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

import rp_jax as rp
from rp_jax.data.readers import libsvm
from tests.support import python, random_rows

CASES = Path(__file__).with_name("libsvm_cases")
EXPECTED = json.loads((CASES / "expected.json").read_text())


@pytest.fixture
def file(tmp_path):
    def write(text):
        path = tmp_path / "rows.svm"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.mark.parametrize("chunk", [1 << 20, 3])
@pytest.mark.parametrize("name", EXPECTED)
def test_cases_at_any_chunk_size(name, chunk, monkeypatch):
    monkeypatch.setattr(libsvm, "_CHUNK_BYTES", chunk)
    case = EXPECTED[name]
    if "rows" not in case:
        place = f"{name}:{case['error_line']}: " if case["error_line"] else f"{name}: "
        with pytest.raises(rp.InputError, match=re.escape(place)):
            rp.read_libsvm(CASES / name)
        return
    X, y = rp.read_libsvm(CASES / name)
    assert X.dtype == np.float32
    assert X.has_canonical_format
    for row, label, (expected_label, entries) in zip(X, y, case["rows"], strict=True):
        assert label == expected_label
        found = dict(zip(map(str, row.indices), row.data, strict=True))
        assert found == {feature: np.float32(value) for feature, value in entries.items()}


def test_agrees_with_scikit_learn_on_several_megabytes(tmp_path):
    X = random_rows(3000, 500, dtype=float)
    X.data *= 10.0 ** np.random.default_rng(0).integers(-30, 30, X.nnz)
    dump_svmlight_file(X, np.arange(3000) / 7, path := str(tmp_path / "rows.svm"))
    (ours, y), (theirs, labels) = rp.read_libsvm(path), load_svmlight_file(path, dtype=np.float32)
    assert (ours != theirs).nnz == 0
    np.testing.assert_allclose(y, labels, rtol=1e-15)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1 1:1\r\n\r\n1 2:inf", ":3: id 2: value is infinite"),
        ("1 3:0 3:1", ":1: id 3 occurs twice"),
        ("1 9223372036854775808:1", "above the limit"),
        ("1 18446744073709551617:1", "above the limit"),
        ("1 9223372036854775807:1", "more than a SciPy matrix"),
        ("1 1:1e", "'1e' is not a number"),
        ("1 1:1:1", "'1:1' is not a number"),
        ("1 1:1,2:1", "looks like CSV"),
        ("1e999 1:1", "label '1e999' overflows"),
        ("1;0.5;2", "CSV"),
        ("1 1:1\n\0\0\0\0", ":2: binary"),
        ("# only a comment", "no rows"),
    ],
)
def test_names_the_cause(file, text, cause):
    with pytest.raises(rp.InputError, match=re.escape(cause)):
        rp.read_libsvm(file(text))


def test_joined_files_pasted_spaces_and_long_numbers(file):
    text = f"\ufeff1\u00a0{'0' * 30}1:0.{'3' * 40}\n\ufeff2 2:1{'0' * 25} 0:1e-99#note"
    X, y = rp.read_libsvm(file(text))
    np.testing.assert_array_equal(X.toarray(), np.float32([[0, 1 / 3, 0], [0, 0, 1e25]]))
    assert y.tolist() == [1, 2]


def test_labels_may_be_optional(file):
    path = file("1:2 3:4\n? 1:5\n7 1:6\nqid:1 2:7\n")
    X, y = libsvm.joined(list(libsvm.stream_libsvm(path, need_labels=False)))
    np.testing.assert_array_equal(y, [np.nan, np.nan, 7, np.nan])
    assert X.values.tolist() == [2, 4, 5, 6, 7]


def test_missing_files_folders_and_endless_lines(file, tmp_path, monkeypatch):
    monkeypatch.setattr(libsvm, "MAX_LINE_BYTES", 1 << 20)
    long = file("1 1:1\n1 " + "1:1 " * 10**6)
    for path, cause in (
        (tmp_path / "no", "No such file"),
        (tmp_path, "directory"),
        (long, ":2: .* longer"),
    ):
        with pytest.raises(rp.InputError, match=cause):
            rp.read_libsvm(path)


def test_fuzzed_against_a_plain_parser_with_bounds_checked(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "1")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    done = python(Path(__file__).with_name("fuzz_libsvm.py"), 5000)
    assert done.returncode == 0, done.stderr

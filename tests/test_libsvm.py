import bz2
import gzip
import json
import lzma
import os
import re
import types
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

import rp_jax as rp
from rp_jax.data import files
from rp_jax.data.blocks import joined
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


@pytest.fixture(params=[1 << 20, 3])
def any_chunk_size(request, monkeypatch):
    monkeypatch.setattr(libsvm, "_CHUNK_BYTES", request.param)


def streamed(path, *, need_labels=False, **options):
    return joined(list(files.stream(path, files.ReadOptions(**options), need_labels=need_labels)))


@pytest.mark.parametrize("name", EXPECTED)
def test_cases_at_any_chunk_size(name, any_chunk_size):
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
        ("1 3:3e38 3:3e38", ":1: the values of a repeated id add up"),
        ("1 |words 1:1", "Vowpal Wabbit"),
        ("1 0.5 tag|words 1:1", "Vowpal Wabbit"),
        ("1 4 7 9\n0 2 3", ":1: '4' is an id without a value"),
        ("__label__a some words", "fastText"),
        ("%%MatrixMarket matrix coordinate real general\n", "named .mtx"),
        ("@relation iris\n", "ARFF"),
        ("1, 5 1:1", "without spaces"),
        ("1 1:1\n0:5 1:1", ":2: the row has no label before '0:5' (if that is label:weight"),
        ("spam:2 1:1", "label:weight"),
        ("1 1:1\nNA 1:1\n0 2:1", ":2: label 'NA' is not a number"),
        ("1 1:1\n−1 1:1", ":2: label '−1' is not a number"),
        ("0.5 1:1\n<0.1 1:1", ":2: label '<0.1' is not a number"),
        ("1,2 1:1\nnan 1:1", ":2: label is NaN"),
        ("spam 1:1\n? 1:1", ":2: label '?'"),
        ("title\n1 1:1", ":1: expected 'label id:value ...', got only 'title'"),
        (b"caf\xe9 1:1", "not UTF-8"),
        ("x" * 257 + " 1:1", "longer than 256"),
        ("1,5 1:1\n-0,5 1:1", ":2: label '-0,5' seems to have a decimal comma"),
        ("1,5 1:1\n3,05 1:1", ":2: label '3,05' seems"),
        ("1,5 1:1\n2,2 1:1", ":2: label '2,2' seems"),
        ("1,0 1:1\n2,0 1:1", ":1: label '1,0' seems"),
        ("3 9 2\n1 1:1\n0 2:1", ":1: as a line of counts this promises 3 rows, but 2"),
        ("1 9223372036854775808:1", "above the limit"),
        ("1 18446744073709551617:1", "above the limit"),
        ("1 9223372036854775807:1", "more than a SciPy matrix"),
        ("1 1:1e", "'1e' is not a number"),
        ("1 1:1:1", "libffm"),
        ("1 1:1,2:1", "looks like CSV"),
        ("1e999 1:1", "label '1e999' overflows"),
        ("1;0.5;2", "CSV"),
        ("1 1:1\n\0\0\0\0", ":2: binary"),
        ("# only a comment", "no rows"),
    ],
)
def test_names_the_cause(file, text, cause, any_chunk_size):
    with pytest.raises(rp.InputError, match=re.escape(cause)):
        rp.read_libsvm(file(text))


def test_joined_files_pasted_spaces_and_long_numbers(file):
    text = f"\ufeff1\u00a0{'0' * 30}1:0.{'3' * 40}\n\ufeff2 2:1{'0' * 25} 0:1e-99#note"
    X, y = rp.read_libsvm(file(text))
    np.testing.assert_array_equal(X.toarray(), np.float32([[0, 1 / 3, 0], [0, 0, 1e25]]))
    assert y.tolist() == [1, 2]


def test_anything_may_stand_for_a_label_that_is_not_needed(file, any_chunk_size):
    fields = ["", "?", "7", "qid:1", "row-1", "doc:17", "Smith,J", "1,5", "nan", "-0,5", '"a"']
    path = file("".join(f"{field} {i}:{i + 1}\n" for i, field in enumerate(fields)))
    X, y = rp.read_libsvm(path, need_labels=False)
    np.testing.assert_array_equal(X.toarray(), np.diag(np.arange(1, 12)))
    np.testing.assert_array_equal(y, [np.nan, np.nan, 7, *[np.nan] * 8])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1:1\n\n3:1\n", ":2: a blank line"),
        (" \r\n1:1\r\n", ":1: a blank line"),
        ("? 1:1\n\n? 1:1\n3:1", ":2: a blank line"),
        ("-1:5 1:1", ":1: '-1:5' is no label and no id:value; if it is label:weight"),
        ("0:5 1:1 9:1\n1:5 2:1 8:1\n" * 5, "look like label:weight"),
        ("0:0.3 1:2 9:0.1\n1:0.2 1:0.7 8:4\n" * 150, "look like label:weight"),
        ("1,0.5,2\n0,1,3\n", ":1: this looks like CSV"),
        ("1,0,2\n0,1,3\n", ":1: expected 'label id:value ...', got only '1,0,2'"),
        ("1,1:0.5,2:1\n", ":1: this looks like CSV"),
        ("1 1:1\nEND\n", ":2: expected"),
    ],
)
def test_what_would_shift_or_change_predictions_is_refused(file, text, cause, any_chunk_size):
    with pytest.raises(rp.InputError, match=re.escape(cause)):
        streamed(file(text))


def test_blank_lines_that_shift_nothing_are_ignored(file, any_chunk_size):
    for text in ("1:1\r\n# note\r\n2:1\r\n\r\n\r\n", "\n1 1:1\n\n? 2:1\n"):
        assert streamed(file(text)).X.ids.tolist() == [1, 2]


def test_ordinary_unlabelled_rows_are_not_taken_for_weighted_ones(file):
    rng = np.random.default_rng(0)
    for _ in range(60):
        n, d = rng.integers(10, 250), rng.integers(3, 30)
        values = rng.choice([np.ones((n, d)), rng.poisson(1, (n, d)), rng.random((n, d))])
        X = values * (rng.random((n, d)) < rng.uniform(0.2, 1))
        X[:, -1] = 1
        order = rng.choice([np.sort, rng.permutation])
        lines = (" ".join(f"{j}:{x[j]}" for j in order(np.flatnonzero(x))) for x in X)
        found, _ = rp.read_libsvm(file("\n".join(lines)), need_labels=False)
        np.testing.assert_allclose(found.toarray(), X, rtol=1e-6)


def test_words_are_classes_and_numbers_among_them_go_by_value(file, tmp_path, any_chunk_size):
    words = ["+1", "1.0", "NA", "<=50K", "żółć", "DESC:manner", "nan"]
    train = file("".join(f"{word} 1:1\n" for word in words))
    (test := tmp_path / "test.svm").write_text("1 1:1\nNA 2:1\n")
    data = files.own_files(train, test)
    assert data.train.y.tolist() == ["1", "1", *words[2:]]
    assert (data.test.y.tolist(), data.train.y.dtype.kind) == (["1", "NA"], "U")


def test_several_labels_agree_with_scikit_learn(tmp_path, any_chunk_size):
    X, Y = random_rows(60, 20, 0.5), np.random.default_rng(0).random((60, 12)) < 0.15
    dump_svmlight_file(X, Y.astype(int), path := str(tmp_path / "rows.svm"), multilabel=True)
    assert not Y.any(axis=1).all()
    np.testing.assert_array_equal(rp.read_libsvm(path)[1], Y)
    examples = files.read(path)
    assert examples.label_names == tuple(map(str, range(12)))
    np.testing.assert_array_equal(examples.y, Y)


def test_a_test_file_is_aligned_to_the_training_labels(file, tmp_path, capsys):
    (test := tmp_path / "test.svm").write_text("10 1:1\n7,2 1:1\n 1:1\n")
    data = files.own_files(file("2 5 3\n10,2 1:1\nb,2 2:1\n"), test)
    assert data.train.label_names == data.test.label_names == ("2", "10", "b")
    assert data.test.y.tolist() == [[0, 1, 0], [1, 0, 0], [0, 0, 0]]
    assert "such as '7'" in capsys.readouterr().err
    with pytest.raises(rp.InputError, match=":2: '7,2' is several labels, but training had one"):
        files.own_files(file("1 1:1\n"), test)


def test_qid_gives_groups_and_a_row_without_one_stands_alone(file, any_chunk_size):
    big = 2**62 + 1
    groups = files.read(file(f"1 1:1\n1 qid:0\n1 qid:{big}\n1\n1 qid:-3\n1 2:1 qid:0.0\n")).groups
    assert groups[[1, 2, 4, 5]].tolist() == [0, big, -3, 0]
    assert len(set(groups.tolist())) == 5
    assert files.read(file("1 1:1\n")).groups is None


def test_the_first_field_and_the_comment_are_kept_as_written(file, any_chunk_size):
    path = file("# header\n+1.0 1:1 # doc 7, #b\r\n007 2:1\n3:1#é\n")
    assert streamed(path, keep=("label", "comment")).kept == {
        "label": ["+1.0", "007", ""],
        "comment": ["doc 7, #b", "", "é"],
    }
    with pytest.raises(rp.InputError, match="no column 'id'; keep label or comment"):
        streamed(path, keep=("id",))


def test_repeated_ids_add_up_as_in_scipy(file):
    rng = np.random.default_rng(0)
    ids, values = rng.integers(0, 9, (50, 12)), rng.integers(-2, 3, (50, 12))
    lines = (" ".join(map("{}:{}".format, *row)) for row in zip(ids, values, strict=True))
    X, _ = rp.read_libsvm(file("".join(f"1 {line}\n" for line in lines)))
    expected = scipy.sparse.csr_matrix((values.ravel(), ids.ravel(), np.arange(51) * 12)).toarray()
    np.testing.assert_array_equal(X.toarray(), expected)
    assert X.nnz == np.count_nonzero(expected)


def test_the_width_may_be_given(file):
    assert rp.read_libsvm(file("1 3:1\n"), d=10)[0].shape == (1, 10)
    with pytest.raises(rp.InputError, match="row 0: id 3 is outside the 3 features"):
        rp.read_libsvm(file("1 3:1\n"), d=3)


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_every_compressed_stream_is_read_or_the_file_is_refused(file, module):
    text = "".join(f"1 {i}:1\n" for i in range(500)).encode()
    stream = module.compress(text)
    assert rp.read_libsvm(file(stream + bytes(8) + stream + stream + bytes(4)))[0].shape[0] == 1500
    middle = len(stream) // 2
    flipped = stream[:middle] + bytes([stream[middle] ^ 16]) + stream[middle + 1 :]
    for damage in (flipped + stream, text, stream[:-3], stream[:3], b"X" + stream[1:]):
        with pytest.raises(rp.InputError, match="damaged or cut short"):
            rp.read_libsvm(file(stream + damage))


def test_standard_input_yields_each_line_as_it_arrives(monkeypatch):
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb") as piped, os.fdopen(writer, "wb", buffering=0) as sender:
        monkeypatch.setattr("sys.stdin", types.SimpleNamespace(buffer=piped))
        blocks = files.stream("-", need_labels=False)
        for feature in (1, 2):
            sender.write(b"%d:1\n" % feature)
            assert next(blocks).X.ids.tolist() == [feature]
        sender.write(b"\n3:1\n")
        with pytest.raises(rp.InputError, match="<stdin>:3: a blank line"):
            next(blocks)


def test_missing_files_and_endless_lines(file, tmp_path, monkeypatch):
    monkeypatch.setattr(libsvm, "MAX_LINE_BYTES", 1 << 20)
    long = file("1 1:1\n1 " + "1:1 " * 10**6)
    for path, cause in (
        (tmp_path / "no", "No such file"),
        (long, ":2: .* longer"),
    ):
        with pytest.raises(rp.InputError, match=cause):
            rp.read_libsvm(path)


def test_fuzzed_against_a_plain_parser_with_bounds_checked(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "1")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    done = python(Path(__file__).with_name("fuzz_libsvm.py"), 5000)
    assert done.returncode == 0, done.stderr

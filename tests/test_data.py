import numpy as np
import pytest
import scipy.sparse

import rp_jax as rp
from rp_jax.core.sparse import Csr
from rp_jax.data import files
from rp_jax.data.ids import Vocabulary, _new_table, distinct_ids
from rp_jax.data.sets.synthetic import synthetic
from tests.support import random_rows


def test_synthetic_data_is_as_the_paper_describes():
    shape = {"rows": 20_000, "features": 500, "density": 0.1, "significant": 0.2}
    data = synthetic(**shape, noise_mean=3.0, noise_std=2.0, seed=0)
    X, y = data.train.X[:].to_scipy(500), data.train.y
    assert (X.shape[0], data.test.X[:].n, y.sum() + data.test.y.sum()) == (16_000, 4000, 10_000)
    np.testing.assert_allclose([X[y == c].nnz / (y == c).sum() for c in (0, 1)], 50, rtol=0.01)
    shifted = np.asarray(X[y == 1].sum(axis=0)).ravel() / X[y == 1].getnnz(axis=0) > 1.5
    assert shifted.sum() == 100
    for part, moments in ((X[y == 0], (0, 1)), (X[y == 1][:, shifted], (3, 5**0.5))):
        np.testing.assert_allclose([part.data.mean(), part.data.std()], moments, atol=0.03)


def test_distinct_ids_and_vocabulary():
    ids = np.random.default_rng(0).integers(0, 200_000, 400_000) << 40
    distinct, inverse = distinct_ids(ids)
    np.testing.assert_array_equal(np.sort(distinct), np.unique(ids))
    np.testing.assert_array_equal(distinct[inverse], ids)
    X = Csr(
        np.array([0, 2, 2, 4]), np.array([1, distinct[9], distinct[4], 2]), np.float32([1, 2, 3, 4])
    )
    assert [part.tolist() for part in Vocabulary(distinct).encode(X)] == [
        [0, 1, 1, 2],
        [9, 4],
        [2, 3],
    ]


def test_ids_that_differ_only_in_high_bits_spread_over_the_table():
    for shift in (0, 20, 32, 48):
        taken = _new_table(np.arange(20_000) << shift, 20_000) >= 0
        assert np.diff(np.flatnonzero(~taken)).max() < 100  # the longest run of probes


def test_array_files_read_as_their_rows(tmp_path):
    X, y = random_rows(6, 8, 0.5), np.arange(6)
    scipy.sparse.save_npz(tmp_path / "a.npz", X.tocoo())
    np.save(tmp_path / "a.npy", X.toarray())
    np.save(tmp_path / "a.labels.npy", y)
    np.savez(tmp_path / "b.npz", X=X.toarray().astype(float), y=y[:, None])
    images = X.toarray().reshape(6, 2, 4)
    np.savez(tmp_path / "c.npz", x_train=images, y_train=y, x_test=images[:2], y_test=y[:2])
    for name in ("a.npz", "a.npy", "b.npz", "c.npz"):
        data = files.own_files(str(tmp_path / name), "")
        assert (data.train.X[:].to_scipy(8) != X).nnz == 0
        np.testing.assert_array_equal(data.train.y, y)
        assert (data.test is not None) == (name == "c.npz")


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"X": [[1, 2], [3, np.nan]], "y": [0, 1]}, "row 1: feature 1 is nan"),
        ({"X": [[1.0]]}, "no test labels"),
        ({"X": [[1.0]], "y": [0, 1]}, "1 rows but 2 labels"),
        ({"rows": [[1.0]]}, "found rows"),
        ({"X": [["a"]], "y": [0]}, "real numbers"),
        ({"X": np.array([[None]]), "y": [0]}, "pickled.*save_npz"),
        ({"X": [[1.0]], "y": [0], "groups": [1, 2]}, "1 rows but 2 groups"),
        ({"X": [[1.0]], "y": [["a", "b"]]}, "cannot have the type"),
        ({"X": [[1.0], [2.0]], "y": np.ones((2, 2, 2))}, "expected labels of shape"),
        ({"X": 1.0, "y": [0]}, "no rows"),
        (
            {
                "format": "csc",
                "shape": [2, 1],
                "data": [1],
                "indices": [10**9],
                "indptr": [0, 1],
                "y": [0, 1],
            },
            "damaged",
        ),
    ],
)
def test_bad_array_files(tmp_path, arrays, cause):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(rp.InputError, match=f"bad.npz: .*{cause}"):
        files.read(tmp_path / "bad.npz")


def test_repeated_entries_are_summed_and_the_callers_matrix_is_untouched():
    X = scipy.sparse.csr_matrix(([1.0, 2.0, 0.0], [1, 1, 0], [0, 3]), (1, 2))
    assert [part.tolist() for part in files.as_rows(X)] == [[0, 1], [1], [3]]
    assert X.nnz == 3

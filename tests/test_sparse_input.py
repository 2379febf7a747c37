"""Rows enter whole and right, or are refused with the cause."""

import copy
import functools

import jax
import numpy as np
import pytest
import scipy.sparse

import rp_jax as rp
from rp_jax.core.sparse import Csr, to_checked_csr
from tests.support import KEY, random_rows

FORMATS = "csr", "csc", "coo", "bsr", "lil", "dok", "dia"


@pytest.mark.parametrize("kind", [scipy.sparse.csr_matrix, scipy.sparse.csr_array])
@pytest.mark.parametrize("name", FORMATS)
def test_every_scipy_format_is_read(kind, name):
    for X in (random_rows(6, 8, 0.3), random_rows(6, 8, 0)):
        converted = to_checked_csr(kind(X).asformat(name))
        np.testing.assert_array_equal(converted.toarray(), X.toarray())


def damaged(X):
    """Copies of `X`, each with one of its arrays cut short or one index out of range."""
    for name in ("indptr", "indices", "row", "col", "data", "offsets", "rows"):
        if not hasattr(X, name):
            continue
        setattr(Y := copy.deepcopy(X), name, getattr(X, name)[:-1])
        yield Y
        for index in (-7, 10**9) if name not in ("data", "offsets") else ():
            array = getattr(Y := copy.deepcopy(X), name)
            (array[0] if name == "rows" else array)[1] = index
            yield Y


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "dok"])
def test_a_malformed_scipy_matrix_is_refused(name):
    X = random_rows(6, 8, 0.9)
    p, cases = rp.sparse_jl(KEY, 8, 4), [*damaged(X.tobsr((2, 2)).asformat(name))]
    assert len(cases) >= 2
    for Y in cases:
        for read in (to_checked_csr, Csr.of, p, lambda Y: rp.project(p, Y)):
            with pytest.raises(rp.InputError, match=r"damaged|is outside"):
                read(Y)


def ways_in(p):
    tree = functools.partial(rp.project_tree, KEY, k=p.k)
    return p, p.transpose, rp.fwht, lambda X: rp.project(p, X), lambda X: X @ p, lambda X: tree([X])


def test_masked_entries_are_refused_and_an_empty_mask_is_not():
    p, X = rp.sparse_jl(KEY, 4, 4), np.ma.masked_array(np.ones((2, 4), np.float32), False)
    for apply in ways_in(p):
        np.testing.assert_array_equal(apply(X), apply(X.data))
    X[1, 2] = np.ma.masked
    for apply in (*ways_in(p), Csr.of, rp.SparseRows.from_scipy, lambda X: p(list(X))):
        with pytest.raises(rp.InputError, match=r"\[1, 2\] is masked"):
            apply(X)


def test_int64_values_do_not_wrap():
    p, X = rp.sparse_jl(KEY, 4, 4), np.array([[1_700_000_000_000, 2, 3, 4], [0, 0, -(2**40), 1]])
    for apply in (*ways_in(p), lambda X: rp.fwht(X.tolist()), lambda X: p(X.tolist())):
        np.testing.assert_allclose(apply(X), apply(X.astype(np.float32)), rtol=1e-6)
    rows = rp.SparseRows(*X.nonzero(), X[X != 0], X.shape)
    np.testing.assert_allclose(p(rows), p(X), rtol=1e-6)
    with pytest.raises(rp.InputError, match="ids holds 4,294,967,297"):
        rp.SparseRows(np.array([0]), np.array([2**32 + 1]), np.ones(1), (1, 4))


@pytest.mark.parametrize("scheme", [rp.gaussian, rp.sparse_jl])
def test_rows_takes_ids_of_64_bits_and_refuses_those_out_of_range(scheme):
    p, ids = scheme(KEY, 2**63 - 1, 8), np.array([5, 2**32 + 5, 2**62 + 5])
    units = scipy.sparse.csr_matrix((np.ones(3, np.float32), ids, np.arange(4)), (3, p.d))
    np.testing.assert_allclose(p.rows(ids), rp.project(p, units), rtol=1e-6)
    for wrong in ([-1], [2**32 + 5], [0.5]):
        with pytest.raises(rp.InputError):
            scheme(KEY, 10, 8).rows(wrong)


def test_the_gradient_of_an_integer_parameter_counts_as_zero():
    x = np.ones((2, 4), np.float32)
    with_float0 = rp.project_tree(KEY, [np.zeros((2, 3), jax.dtypes.float0), x], 4)
    np.testing.assert_array_equal(with_float0, rp.project_tree(KEY, [0 * x, x], 4))

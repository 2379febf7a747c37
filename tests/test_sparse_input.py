"""Rows enter whole and right, or are refused with the cause."""

import copy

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

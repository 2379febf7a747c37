"""One suite over all schemes, each against its own matrix."""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.stats

import rp_jax as rp
from rp_jax.projections import dense_routes
from rp_jax.projections.forms import Generated, Hadamard, Scattered
from rp_jax.projections.schemes import SCHEMES
from tests.support import KEY, python, random_rows

D, K = 700, 72
GOLDEN = Path(__file__).with_name("golden.json")
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=2e-5)


@pytest.fixture(params=SCHEMES.values(), ids=SCHEMES)
def scheme(request):
    return request.param


@pytest.fixture(params=["achlioptas", "li", "srht"])
def form(request):
    """One scheme of each form, for code that does not depend on a scheme's formula."""
    return SCHEMES[request.param]


def test_every_route_agrees_with_the_matrix(scheme):
    p, X = scheme(KEY, D, K), random_rows(100, D)
    expected = X @ np.asarray(p.matrix(), float)
    close(p(X.toarray()), expected)
    close(p(X.toarray()[0]), expected[0])
    close(jax.jit(lambda p, x: p(x))(p, rp.SparseRows.from_scipy(X)), expected)
    close(p(X[:1]), expected[:1])
    close(p.rows(np.array([D - 1, 0])), np.asarray(p.matrix())[[D - 1, 0]])
    for rows in (X, X.tocsc(), X[:1], X.toarray(), np.asfortranarray(X.toarray()), X.toarray()[:1]):
        close(rp.project(p, rows), expected[: rows.shape[0]])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_dense_route_gives_the_same(form, dtype):
    p, X = form(KEY, 1100, K), random_rows(300, 1100, 1.0, dtype=dtype).toarray()
    routes = {
        Generated: [dense_routes._by_bands],
        Scattered: [dense_routes._by_bands, dense_routes._by_scattering, dense_routes._by_columns],
        Hadamard: [dense_routes._by_sampling, dense_routes._by_mixing],
    }
    for route in [dense_routes._by_blas, *routes[type(p)]]:
        route(p, X, out := np.full((300, K), np.nan, dtype))
        close(out, X @ np.asarray(p.matrix(), float), atol=1e-4)


@pytest.mark.parametrize("density", [0.003, 0.05, 0.9])
def test_sparse_rows_of_any_length_under_jit(form, density):
    p, X = form(KEY, 300, 150), random_rows(40, 300, density).tolil()
    X[3], X[39] = 0, 0
    close(p(X.tocsr()), X @ np.asarray(p.matrix(), float))


def test_blocks_of_a_large_matrix_join_up(form):
    p, X = form(KEY, 9001, 1000), random_rows(3, 9001, 0.6)
    R, y = np.asarray(p.matrix(), float), np.ones((3, 1000), np.float32)
    for result in (p(X.toarray()), p(X), rp.project(p, X), rp.project(p, X.toarray())):
        close(result, X @ R, atol=1e-4)
    close(p.transpose(y), y @ R.T, atol=1e-4)


@pytest.mark.parametrize(("d", "k"), [(1, 1), (3, 130), (17, 2)])
def test_tiny_and_widening_shapes(form, d, k):
    p = form(KEY, d, k)
    for eye in (np.eye(d, dtype=np.float32), scipy.sparse.eye(d, dtype=np.float32)):
        close(rp.project(p, eye), p.matrix())


def test_transpose_is_the_adjoint_and_the_gradient(form):
    p, X = form(KEY, D, K), random_rows(4, D)
    x, y = jnp.asarray(X.toarray()), random_rows(4, K, 1.0, seed=1).toarray()
    back = np.asarray(p.transpose(y))
    close(np.sum(p(x) * y), np.sum(x * back))
    close(jax.grad(lambda x: jnp.sum(p(x) * y))(x), back)
    rows = rp.SparseRows.from_scipy(X)
    by_value = jax.grad(lambda values: jnp.sum(p(rows.replace(values=values)) * y))(rows.values)
    close(by_value[: X.nnz], back[X.nonzero()])


def test_vmap_over_keys_and_rows(form):
    keys, x = jax.random.split(KEY, 2), random_rows(2, D).toarray()
    batched = jax.jit(jax.vmap(lambda key, x: form(key, D, K)(x)))(keys, x)
    close(batched, [x[i] @ np.asarray(form(keys[i], D, K).matrix()) for i in range(2)])


def test_a_row_does_not_depend_on_its_batch(scheme):
    p, X = scheme(KEY, D, K), random_rows(9000, D, 0.02)
    whole = rp.project(p, X)
    close(whole, X @ np.asarray(p.matrix()))
    if scheme is not rp.srht:  # which picks its route by how crowded the ids are
        np.testing.assert_array_equal(whole[8999], rp.project(p, X[8999])[0])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_narrow_floats_keep_their_type_and_are_summed_in_float32(form, dtype):
    p = form(KEY, 5000, 2)
    x = np.sign(np.asarray(p.matrix())[:, :1].T).astype(dtype)  # every term of column 0 adds up
    rows = rp.SparseRows.from_scipy(x)
    for y in (p(x), p(rows.replace(values=rows.values.astype(dtype))), rp.project(p, x)):
        assert y.dtype == dtype
        close(float(y[0, 0]), np.abs(p.matrix()[:, 0]).sum(), rtol=0.01)


def test_numpy_dtypes(scheme):
    p, X = scheme(KEY, D, K), random_rows(3, D, dtype=float)
    R = rp.project(p, scipy.sparse.eye(D))
    for rows in (X, X.toarray()):
        assert rp.project(p, rows).dtype == np.float64
        close(rp.project(p, rows), X @ R, rtol=0, atol=1e-6 if scheme is rp.srht else 1e-13)
        assert rp.project(p, rows > 0).dtype == np.float32


def test_empty_rows_no_rows_and_narrow_rows(scheme):
    p, X = scheme(KEY, D, K), random_rows(3, D - 5)
    assert not rp.project(p, scipy.sparse.csr_matrix((3, D), dtype=np.float32)).any()
    assert rp.project(p, X[:0]).shape == rp.project(p, np.zeros((0, D))).shape == (0, K)
    close(rp.project(p, X), X @ np.asarray(p.matrix())[: D - 5])


def test_bad_input_is_refused_with_its_place(scheme):
    p, X = scheme(KEY, D, K), random_rows(3, D).toarray()
    X[2, 5] = np.nan
    for rows in (X, scipy.sparse.csr_matrix(X)):
        with pytest.raises(rp.InputError, match="row 2: feature 5 is nan"):
            rp.project(p, rows)
    with pytest.raises(rp.InputError, match="701 features"):
        rp.project(p, random_rows(3, D + 1))
    with pytest.raises(rp.InputError, match="700"):
        p(jnp.ones(D - 1))
    for d, k in ((0, 4), (4, 0), (4.0, 4), (4, 2**24 + 1)):
        with pytest.raises(rp.InputError):
            scheme(KEY, d, k)


@pytest.mark.parametrize("stride", [0, 1, 4096])
def test_johnson_lindenstrauss_distortion(scheme, stride):
    """‖xR‖² has mean 1 and variance (2 + κ Σ x⁴)/k for entries of excess kurtosis κ."""
    d, k, m, trials = 2**22, 256, 1024, 150
    ids = stride * np.arange(m) if stride else np.random.default_rng(0).choice(d, m, replace=False)
    x = scipy.sparse.csr_matrix((np.full(m, m**-0.5, np.float32), ids, [0, m]), (1, d))
    norms = [np.square(rp.project(scheme(jax.random.key(i), d, k), x)).sum() for i in range(trials)]
    excess = {rp.li: (d**0.5 - 3) / m, rp.srht: 9 / 32}.get(scheme, 0)
    variance = (2 + excess) / k
    assert abs(np.mean(norms) - 1) < 5 * np.sqrt(variance / trials)
    low, high = scipy.stats.chi2.ppf([1e-7, 1 - 1e-7], trials - 1) / (trials - 1)
    assert low < np.var(norms, ddof=1) / variance < high


def assert_share(happened, p):
    assert scipy.stats.binomtest(int(happened.sum()), happened.size, p).pvalue > 1e-6


def test_gaussian_entries():
    R = np.asarray(rp.gaussian(KEY, 2000, 100).matrix())
    assert scipy.stats.kstest(R.ravel() / 0.1, "norm").pvalue > 1e-6


@pytest.mark.parametrize(
    ("make", "s"), [(rp.achlioptas, 3), (rp.li, 100), (functools.partial(rp.li, density=0.5), 2)]
)
def test_three_valued_entries_are_independent_with_the_papers_probabilities(make, s):
    R = np.asarray(make(KEY, 10_000, 160).matrix())
    close(np.unique(R), np.sqrt(s / 160) * np.array([-1, 0, 1]))
    assert_share(R > 0, 1 / (2 * s))
    assert_share(R < 0, 1 / (2 * s))
    assert_share(~R.any(axis=1), max((1 - 1 / s) ** 160, 1e-300))
    for values in (R, np.abs(R)):
        correlations = np.corrcoef(values.T)[np.triu_indices(160, 1)]
        assert np.abs(correlations).max() < (6 if s < 10 else 12) / np.sqrt(len(R))
    assert scipy.stats.chisquare((R != 0).sum(axis=0)).pvalue > 1e-6


@pytest.mark.parametrize("nonzeros", [1, 4, 7])
def test_sparse_jl_has_unit_rows_and_even_columns(nonzeros):
    R = np.asarray(rp.sparse_jl(KEY, 20_000, 28, nonzeros=nonzeros).matrix())
    assert ((R != 0).sum(axis=1) == nonzeros).all()
    close(np.abs(R[R != 0]), nonzeros**-0.5)
    assert_share(R[R != 0] > 0, 0.5)
    assert scipy.stats.chisquare((R != 0).sum(axis=0)).pvalue > 1e-6
    if nonzeros == 1:
        np.testing.assert_array_equal(R, rp.count_sketch(KEY, 20_000, 28).matrix())


def test_srht_is_signs_times_hadamard_times_a_sparse_gaussian():
    d, k, q = 256, 400, 0.05
    p = rp.srht(KEY, d, k, density=q)
    signs = dense_routes._signs(p).astype(float)
    H = scipy.linalg.hadamard(d) / np.sqrt(d)
    P = H @ (signs[:, None] * np.asarray(p.matrix())) * np.sqrt(k)
    assert_share(signs == 1, 0.5)
    assert_share(np.abs(P) > 1e-4, q)
    assert scipy.stats.kstest(P[np.abs(P) > 1e-4] * q**0.5, "norm").pvalue > 1e-6


@pytest.mark.parametrize("make", [rp.gaussian, rp.achlioptas, rp.count_sketch, rp.sparse_jl])
def test_rows_do_not_depend_on_d_and_large_ids_do_not_wrap(make):
    ids = np.array([5, 2**32 + 5, 2**62 + 5])
    X = scipy.sparse.csr_matrix((np.ones(3, np.float32), ids, np.arange(4)), (3, 2**63 - 1))
    p = make(KEY, 2**63, 4096)
    rows = rp.project(p, X)
    close(rows[0], make(KEY, 6, 4096).matrix()[5])
    assert len(np.unique(rows, axis=0)) == 3
    with pytest.raises(rp.InputError, match="int32"):
        p(X)


def test_sparse_rows_are_checked_padded_and_never_cut():
    X = random_rows(5, 50, 0.5)
    rows = rp.SparseRows.from_scipy(X)
    np.testing.assert_array_equal(rows.todense(), X.toarray())
    assert (rows.ids[X.nnz :] == 50).all()
    assert len(rp.SparseRows.from_scipy(X[:4]).ids) == len(rows.ids)
    with pytest.raises(rp.InputError, match="capacity"):
        rp.SparseRows.from_scipy(X, capacity=X.nnz - 1)
    X.indices[3] = -1
    with pytest.raises(rp.InputError, match="row 0: id -1"):
        rp.SparseRows.from_scipy(X)


@pytest.mark.parametrize(("d", "density"), [(2**31 - 1, None), (3000, 0.1), (9, None)])
def test_the_srht_kernel_with_wide_ids_and_many_slots(d, density):
    p, ids = rp.srht(KEY, d, 40, density=density), np.random.default_rng(0).integers(d, size=50)
    units = scipy.sparse.csr_matrix((np.ones(50, np.float32), ids, np.arange(51)), (50, d))
    signs = 1.0 - 2 * (np.bitwise_count(ids[:, None, None] & np.asarray(p.positions)[None]) & 1)
    HP, R = (signs * np.asarray(p.values)[None]).sum(axis=1), rp.project(p, units)
    close(R * np.sign((R * HP).sum(axis=1, keepdims=True)), HP)


def test_memory_mapped_rows(tmp_path):
    p, X = rp.srht(KEY, 5000, 600), random_rows(5, 5000).toarray()
    np.save(tmp_path / "X.npy", X)
    close(rp.project(p, np.load(tmp_path / "X.npy", mmap_mode="r")), X @ np.asarray(p.matrix()))


def test_neither_pass_holds_the_matrix_at_kdd_size(form):
    d = 29_890_095
    X = scipy.sparse.random(256, d, 1e-6, "csr", np.float32, np.random.default_rng(0))
    p, x = form(KEY, d, 1000), rp.SparseRows.from_scipy(X)
    close(p(x), rp.project(p, X))
    gradient = jax.jit(jax.grad(lambda v, p, x: jnp.sum(p(x.replace(values=v)) ** 2)))
    assert gradient.lower(x.values, p, x).compile().memory_analysis().temp_size_in_bytes < 2**30
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(p)) < 2**20


def test_lowers_for_accelerators_without_a_callback(form):
    def everything(key, x, rows):
        p = form(key, 2**16, 64)
        return p.transpose(p(x)), p(rows), rp.fwht(x), rp.project_tree(key, x, 8, scheme=form)

    arguments = KEY, jnp.ones((2, 2**16)), rp.SparseRows.from_scipy(random_rows(2, 2**16))
    text = jax.export.export(jax.jit(everything), platforms=["cuda", "tpu"])(
        *arguments
    ).mlir_module()
    assert "custom_call" not in text
    assert "dot_general" in text
    assert "precision = [DEFAULT, DEFAULT] :" not in text


PRINT_CORNERS = """
import json, jax, rp_jax as rp
from rp_jax.projections.schemes import SCHEMES
key = jax.random.key(7)
print(json.dumps({n: s(key, 40, 200).matrix()[::13].tolist() for n, s in SCHEMES.items()}))
"""


def test_golden_values_in_numba_and_under_other_flags(monkeypatch):
    monkeypatch.setenv("JAX_ENABLE_X64", "1")
    monkeypatch.setenv("JAX_THREEFRY_PARTITIONABLE", "0")
    monkeypatch.setenv("JAX_DEFAULT_PRNG_IMPL", "rbg")
    flagged = json.loads(python("-c", PRINT_CORNERS).stdout)
    goldens = json.loads(GOLDEN.read_text())
    assert set(goldens) == set(SCHEMES), "every built-in scheme needs golden values"
    for name, golden in goldens.items():
        p = SCHEMES[name](jax.random.key(7), 40, 200)
        by_numba = rp.project(p, scipy.sparse.eye(40, dtype=np.float32))
        for rows in (p.matrix()[::13], by_numba[::13], flagged[name]):
            close(rows, golden, rtol=1e-6, atol=1e-7)


def test_project_tree_is_one_projection_of_independent_leaves():
    eye = jnp.eye(60)
    tree = {"a": eye[:, :30].reshape(60, 5, 6), "b": eye[:, 30:], "empty": jnp.zeros((60, 0))}
    R = np.asarray(rp.project_tree(KEY, tree, 4096))
    assert np.abs(R @ R.T - np.eye(60)).max() <= 0.5  # a shared matrix would give a 1
    close(np.square(R).sum(axis=1), 1)
    x = random_rows(60, 60, 1.0).toarray()
    tree = {"a": x[:, :30].reshape(60, 5, 6), "b": x[:, 30:], "empty": tree["empty"]}
    close(rp.project_tree(KEY, tree, 4096), x @ R)
    with pytest.raises(rp.InputError, match="leading axis"):
        rp.project_tree(KEY, [jnp.ones((2, 3)), jnp.ones((3, 3))], 8)


@pytest.mark.parametrize("make", [rp.sparse_jl, rp.achlioptas])
def test_project_tree_needs_one_block_for_100_million_parameters(make):
    tree = [jax.ShapeDtypeStruct((4, 5000, 10_000), jnp.bfloat16)] * 2
    compiled = (
        jax.jit(lambda tree: rp.project_tree(KEY, tree, 4096, scheme=make)).lower(tree).compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 2**28


def test_jl_dimension_matches_scikit_learn():
    from sklearn.random_projection import johnson_lindenstrauss_min_dim

    assert rp.jl_dimension(10**6, 0.2) == johnson_lindenstrauss_min_dim(10**6, eps=0.2) + 1

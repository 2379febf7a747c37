"""A projection as a linear operator, at widths that take several blocks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental import sparse

import rp_jax as rp
from rp_jax.projections.inverse import least_squares_inverse
from tests.support import KEY, python, random_rows

close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)
OF_EACH_FORM = rp.achlioptas, rp.li, rp.srht


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize(
    "kind", [np.asarray, scipy.sparse.csr_array, scipy.sparse.coo_matrix, jnp.asarray]
)
def test_matmul_on_either_side(kind):
    p = rp.sparse_jl(KEY, 30, 8)
    R, x, y = np.asarray(p.matrix()), normal(5, 30), normal(5, 8)
    assert (p.shape, p.T.shape, p.T.T is p) == ((30, 8), (8, 30), True)
    results = kind(x) @ p, kind(y) @ p.T, p.T @ kind(x.T), p @ kind(y.T)
    for result, expected in zip(results, (x @ R, y @ R.T, R.T @ x.T, R @ y.T), strict=True):
        assert isinstance(result, jax.Array if kind is jnp.asarray else np.ndarray)
        close(result, expected)
    with pytest.raises(rp.InputError, match=r"shapes \[5, 8\] and \[30, 8\]"):
        kind(y) @ p


def test_matmul_with_vectors_stacks_and_a_traced_projection():
    p = rp.sparse_jl(KEY, 30, 8)
    R, A = np.asarray(p.matrix()), normal(2, 30, 3)
    close(p.T @ A, R.T @ A)
    close(p.T @ A[0, :, 0], R.T @ A[0, :, 0])
    close(p @ normal(8), R @ normal(8))
    close(jax.jit(lambda transposed: transposed @ A)(p.T), R.T @ A)


@pytest.mark.parametrize("scheme", [rp.count_sketch, rp.li])
def test_sketching_a_tall_matrix(scheme):
    d, A = 130_000, normal(130_000, 35)
    p = scheme(KEY, d, 64)
    R = rp.project(p, scipy.sparse.eye(d, dtype=np.float32))
    close(p.T @ A, R.T @ A, atol=1e-2)
    A[d - 1, 33] = np.inf
    with pytest.raises(rp.InputError, match=f"transpose, row 33: feature {d - 1} is inf"):
        p.T @ A


@pytest.mark.parametrize("scheme", OF_EACH_FORM)
def test_linear_transpose_and_export_with_a_symbolic_batch(scheme):
    d, k = 2100, 16 if scheme is rp.srht else 4096  # two blocks and a part; SRHT has no blocks
    p, x, y = scheme(KEY, d, k), normal(3, d), normal(3, k)
    close(jax.linear_transpose(p, x)(y)[0], y @ p.T)
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"n, {d}"), jnp.float32)
    exported = jax.export.export(jax.jit(lambda x: p.transpose(p(x))))(batch)
    close(exported.call(x), x @ p @ p.T)


def test_gmres_solves_ridge_regression():
    p, b = rp.sparse_jl(KEY, 140_000, 512), normal(512)
    solution, _ = jax.scipy.sparse.linalg.gmres(lambda z: p.T @ (p @ z) + z, b, restart=8)
    solution = np.asarray(solution)
    close(p.T @ (p @ solution) + solution, b, atol=1e-3)


@pytest.mark.parametrize("scheme", [rp.achlioptas, rp.count_sketch])
def test_entries_in_any_order_and_out_of_range(scheme):
    p, X = scheme(KEY, 50, 24), random_rows(4, 50, 0.6).tocoo()
    order = np.random.default_rng(0).permutation(X.nnz + 3)
    rows, ids = np.append(X.row, [4, 0, -1])[order], np.append(X.col, [0, 50, 1])[order]
    x = rp.SparseRows(rows, ids, np.append(X.data, np.float32([7, 7, 7]))[order], X.shape)
    close(x.todense(), X.toarray())
    close(p(x), X @ p)


def test_bcoo_and_bcsr():
    p, x = rp.sparse_jl(KEY, 30, 8), random_rows(6, 30).toarray()
    R, indices = np.asarray(p.matrix()), np.argwhere(x)[::-1]
    padded = np.append(x[*indices.T], np.float32(9)), np.append(indices, [[6, 30]], axis=0)
    bcoo, csr = sparse.BCOO(padded, shape=x.shape), scipy.sparse.csr_array(x)
    close(jax.jit(lambda x: p(x))(bcoo), x @ R)
    close(jax.jit(lambda A: p.T @ A)(bcoo.T), R.T @ x.T)
    close(jax.jit(lambda x: p(x))(sparse.BCSR.from_scipy_sparse(csr)), x @ R)
    stacked = jax.jit(lambda x: p(sparse.BCOO.fromdense(x, n_batch=1, nse=20)))
    close(stacked(x.reshape(2, 3, 30)), x.reshape(2, 3, 30) @ R)


ON_TWO_DEVICES = """
import sys, jax, numpy as np, rp_jax as rp
jax.config.update("jax_num_cpu_devices", 2)
key, P, d, k = jax.random.key(0), jax.P, 2100, 4096
x = np.random.default_rng(0).standard_normal((4, d), np.float32)
mesh = jax.make_mesh((2,), ("n",), (jax.sharding.AxisType.Explicit,))
projections = rp.li(key, d, k), rp.srht(key, d, 16)

def everything(x):
    there_and_back = [p.transpose(p(x)) for p in projections]
    return *there_and_back, rp.fwht(x, norm="ortho"), rp.project_tree(key, [x], k)

split = jax.device_put(x, jax.NamedSharding(mesh, P("n")))
with jax.set_mesh(mesh):
    explicit = jax.jit(everything)(split)
    manual = jax.jit(jax.shard_map(everything, out_specs=P("n")))(split)
rp.initializers.srht()(key, (128, 64))
projections[1](x)
assert "numba" not in sys.modules
expected = [x @ p @ p.T for p in projections] + [rp.fwht(x, norm="ortho"), manual[-1]]
for results in (explicit, manual):
    for result, right in zip(results, expected, strict=True):
        assert result.addressable_shards[0].data.shape[0] == 2
        np.testing.assert_allclose(result, right, atol=1e-4)
"""


def test_shard_map_and_explicit_meshes_and_none_of_it_loads_numba(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    done = python("-c", ON_TWO_DEVICES)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("scheme", "d", "k"),
    [
        (rp.achlioptas, 200, 30),
        (rp.achlioptas, 60, 60),
        (rp.srht, 20, 50),
        (rp.count_sketch, 40, 30),  # has empty columns
        (rp.sparse_jl, 60, 5000),
    ],
)
def test_the_least_squares_inverse_is_the_pseudo_inverse(scheme, d, k):
    p, Y = scheme(KEY, d, k), normal(3, k).astype(float)
    R = rp.project(p, scipy.sparse.eye(d))
    close(least_squares_inverse(p, Y), Y @ np.linalg.pinv(R))
    with pytest.raises(rp.InputError, match="features"):
        least_squares_inverse(p, Y[:, 1:])

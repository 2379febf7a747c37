"""A scheme from outside the package works wherever a built-in one does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from flax import nnx

import rp_jax as rp
from rp_jax.core import hashing
from rp_jax.projections import forms
from rp_jax.projections.schemes import can_fine_tune, resolve_scheme
from tests.support import KEY, random_rows

D, K = 300, 200
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)


class Waves(rp.Projection):
    def rows(self, ids):
        phase = (self.seed[1] % 7).astype(jnp.float32)
        return jnp.sin(phase + (ids[:, None] * jnp.arange(1, self.k + 1)[None]) % 101)


class TwoColumns(rp.SparseProjection):
    """Some second slots are empty, and some repeat the first slot's column."""

    def entries(self, ids):
        is_empty = ids % 5 == 0
        columns = jnp.stack([ids % self.k, jnp.where(is_empty, self.k, ids * 3 % self.k)], axis=1)
        return columns, jnp.stack([1.0 + ids % 3, jnp.where(is_empty, 0, -0.5)], axis=1)


def reference(scheme, d=D, k=K):
    ids = np.arange(d)
    if scheme is Waves:
        return np.sin((ids[:, None] * np.arange(1, k + 1)) % 101)
    R = np.zeros((d, k))
    R[ids, ids % k] = 1 + ids % 3
    R[ids, ids * 3 % k] -= 0.5 * (ids % 5 != 0)
    return R


@pytest.fixture(params=[Waves, TwoColumns])
def scheme(request):
    return request.param


def test_every_route_agrees_with_the_definition(scheme):
    p, R, X = scheme(KEY, D, K), reference(scheme), random_rows(20, D)
    close(p.matrix(), R)
    for y in (p(X), p(X.toarray()), rp.project(p, X), rp.project(p, X.toarray())):
        close(y, X @ R)
    close(p.transpose(X @ R), X @ R @ R.T, atol=1e-2)
    close((X @ R) @ p.T, X @ R @ R.T, atol=1e-3)
    assert rp.project(p, X.astype(float)).dtype == np.float64
    assert not rp.project(p, scipy.sparse.csr_matrix((2, D))).any()


def test_a_matrix_of_several_blocks():
    d, k = 2500, 4000
    X, R = random_rows(3, d, 0.9), reference(Waves, d, k)
    for rows in (X, X.toarray()):
        close(rp.project(Waves(KEY, d, k), rows), X @ R, atol=1e-3)


def test_in_the_fixed_layer_a_tree_and_an_initializer():
    X, R = random_rows(20, D), reference(Waves)
    layer = rp.FixedProjection(D, K, scheme=Waves, rngs=nnx.Rngs(0))
    close(layer.fit(X), layer(X.toarray()), atol=1e-3)
    y = rp.project_tree(KEY, [X.toarray()], K, scheme=lambda key, d, k: Waves(KEY, d, k))
    close(y, X @ R)
    kernel = rp.initializers.from_scheme(Waves, exact=True)(KEY, (D, K))
    close(kernel, R * np.sqrt(2 / D / np.mean(R**2)))


def test_a_sparse_scheme_is_fine_tuned_within_its_pattern():
    X, R = random_rows(20, D), reference(TwoColumns)
    layer = rp.FineTunedProjection(
        D, K, scheme=TwoColumns, batch_norm=False, init_scale=1.0, rngs=nnx.Rngs(0)
    )
    x = rp.SparseRows.from_scipy(X)
    gradient = nnx.jit(nnx.grad(lambda layer: layer(x).sum()))(layer)
    close(layer.matrix(), R)
    close(gradient.weights[...][:, 0], X.toarray().sum(axis=0))
    assert not gradient.weights[...][::5, 1].any()


def test_which_schemes_can_be_fine_tuned():
    assert [can_fine_tune(s) for s in (TwoColumns, "li", Waves, "srht")] == [1, 1, 0, 0]
    assert resolve_scheme("li") is rp.li
    for wrong in ("lee", 3):
        with pytest.raises(rp.InputError, match="unknown scheme"):
            resolve_scheme(wrong)
    for layer in (rp.FixedProjection, rp.FineTunedProjection):
        with pytest.raises(rp.InputError, match="pass the function or class"):
            layer(3, 3, scheme=TwoColumns(KEY, 3, 3), rngs=nnx.Rngs(0))


def test_a_key_is_kept_as_data_that_jax_random_takes():
    key = jax.random.key(5)
    seed = Waves(key, D, K).seed
    np.testing.assert_array_equal(seed, jax.random.key_data(key))
    assert jax.random.bits(seed) == jax.random.bits(key)


def test_mistakes_in_a_scheme_are_named():
    class Short(rp.Projection):
        def rows(self, ids):
            return jnp.ones((len(ids), 1))

    class Floats(rp.SparseProjection):
        def entries(self, ids):
            return (jnp.ones((len(ids), 1)),) * 2

    for wrong, message in ((Short, r"Short\.rows must give"), (Floats, r"Floats\.entries must")):
        for apply in (lambda p, X: p(X), rp.project):
            with pytest.raises(rp.InputError, match=message):
                apply(wrong(KEY, 4, 3), scipy.sparse.eye(4))
    with pytest.raises(rp.InputError, match=r"jax\.random\.key\(0\)"):
        rp.count_sketch(0, 4, 3)
    with pytest.raises(rp.InputError, match=r"partial\(scheme, beta="):
        rp.initializers.from_scheme(Waves, beta=2)
    with pytest.raises(rp.InputError, match="k must be"):
        Waves(KEY, 4, 0)
    with pytest.raises(rp.InputError, match="int32"):
        rp.project(Waves(KEY, 2**40, 3), scipy.sparse.csr_matrix(([1], [2**35], [0, 1])))


def signed_one(bits):
    return hashing.flip((bits & 0).astype(np.float32) + 1.0, bits)


def three_signs(key, counter):
    bits = hashing.bits(key, counter)
    return signed_one(bits), signed_one(bits >> 1), signed_one(bits >> 2)


def test_a_new_built_in_form_agrees_with_its_matrix_whatever_a_draw_gives():
    p = forms.Generated(hashing.seed_from(KEY), 40, K, draw=three_signs, density=1.0, scale=1.0)
    X = random_rows(20, 40, 0.5)
    for y in (p(X), rp.project(p, X)):
        close(y, X @ np.asarray(p.matrix()))


def test_rows_that_ignore_their_ids_are_refused():
    class AllAtOnce(rp.Projection):
        def rows(self, ids):
            return jax.random.normal(self.seed, (len(ids), self.k))

    with pytest.raises(rp.InputError, match="another order"):
        AllAtOnce(KEY, D, K)
    for key_of in (lambda key: key, lambda key: KEY):
        matrix = jax.jit(lambda key, key_of=key_of: Waves(key_of(key), 4, 3).matrix())(KEY)
        close(matrix, reference(Waves, 4, 3))


class Normalised(Waves):
    def rows(self, ids):
        return super().rows(ids) / super().rows(ids).std()


class Infinite(Waves):
    def rows(self, ids):
        return super().rows(ids) / 0


class OffByOne(rp.SparseProjection):
    def entries(self, ids):
        return (ids[:, None] + 1) % self.k - 1, jnp.ones((len(ids), 1))


class TooWide(TwoColumns):
    width = 3


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (Normalised, "comes alone"),
        (Infinite, "NaN or infinity"),
        (OffByOne, "columns from -1 to 198"),
        (TooWide, "width is 3, but its entries have 2"),
    ],
)
def test_a_scheme_that_would_give_wrong_results_is_refused(wrong, cause):
    with pytest.raises(rp.InputError, match=cause):
        wrong(KEY, D, K)

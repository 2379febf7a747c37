import functools
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from flax import nnx, serialization, traverse_util
from jax.experimental.sparse import BCOO

import rp_jax as rp
from rp_jax.layers.batch_norm import BatchNorm
from tests.support import KEY, documents, random_rows

D, K = 300, 24
STORED = Path(__file__).with_name("models") / "layers-format1"
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)
sparse_schemes = pytest.mark.parametrize("scheme", [rp.count_sketch, rp.sparse_jl, rp.li])

pytestmark = pytest.mark.usefixtures("full_precision")


def test_fixed_layer_standardises_with_the_training_moments():
    X, new = (
        random_rows(200, D) + scipy.sparse.csr_matrix(np.ones((200, D))),
        random_rows(5, D, seed=1),
    )
    layer = rp.FixedProjection(D, K, rngs=nnx.Rngs(0))
    R = np.asarray(layer.projection.get_value().matrix())
    mean, std = (X @ R).mean(axis=0), (X @ R).std(axis=0)
    close(layer.fit(X), (X @ R - mean) / std)
    for y in (layer.transform(new), layer(new.toarray()), layer(rp.SparseRows.from_scipy(new))):
        close(y, (new @ R - mean) / std)
    assert not jax.tree.leaves(nnx.state(layer, nnx.Param))


def test_constant_columns_stay_finite():
    layer = rp.FixedProjection(3, K, scheme=rp.count_sketch, rngs=nnx.Rngs(0))
    close(layer.fit(np.full((7, 3), 0.1, np.float32)), 0)
    assert np.abs(layer(jnp.ones((1, 3)))).max() < 3


@sparse_schemes
@pytest.mark.parametrize("as_input", [rp.SparseRows.from_scipy, lambda X: jnp.asarray(X.toarray())])
def test_fine_tuned_layer_equals_a_masked_dense_layer(scheme, as_input):
    X, target = random_rows(16, D), random_rows(16, K, 1.0, seed=1).toarray()
    layer = rp.FineTunedProjection(D, K, scheme=scheme, relu=True, init_scale=1, rngs=nnx.Rngs(0))
    R = layer.projection.get_value().matrix()
    close(layer.matrix(), R)

    def dense_loss(W):
        y = jnp.matmul(X.toarray(), W * (R != 0), precision="highest")
        y = (y - y.mean(axis=0, keepdims=True)) / jnp.sqrt(y.var(axis=0, keepdims=True) + 1e-5)
        return jnp.sum(jax.nn.relu(y) * target)

    loss, grads = nnx.jit(nnx.value_and_grad(lambda m, x: jnp.sum(m(x) * target)))(
        layer, as_input(X)
    )
    close(loss, dense_loss(R))
    layer.weights[...] = grads["weights"][...]
    close(layer.matrix(), jax.grad(dense_loss)(R), atol=1e-3)


def test_the_default_layer_learns_rare_features_in_one_epoch():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=5000)
    ids = 2 * rng.integers(2000, size=(5000, 10)) + y[:, None]  # Each is seen about ten times.
    X = scipy.sparse.csr_array((np.ones(ids.size), ids.ravel(), 10 * np.arange(5001)))
    rngs, loss = nnx.Rngs(0), optax.softmax_cross_entropy_with_integer_labels
    layers = rp.FineTunedProjection(4000, K, rngs=rngs), nnx.Linear(K, 2, rngs=rngs)
    model = nnx.Sequential(*layers)
    rp.fit(model, X[500:], y[500:], loss=loss, optimizer=optax.adam(1e-3), lazy=False)
    assert np.mean(jax.jit(lambda m, x: m(x))(model, X[:500].toarray()).argmax(1) == y[:500]) > 0.95


def test_li_stores_little_more_than_its_nonzeros():
    layer = rp.FineTunedProjection(10**6, 100, scheme=rp.li, rngs=nnx.Rngs(0))
    assert 0.98e5 < np.count_nonzero(layer.weights[...]) <= layer.weights.size < 1.04e5


def test_a_skipped_update_has_no_gradient():
    layer, x = rp.FineTunedProjection(D, K, rngs=nnx.Rngs(0)), random_rows(4, D)
    grads = nnx.grad(lambda m: jnp.sum(m(x, update=False) ** 3))(layer)
    assert not grads["weights"][...].any()
    assert grads["norm"]["scale"][...].any()


def test_dense_schemes_cannot_be_fine_tuned():
    with pytest.raises(rp.InputError, match="sparse schemes"):
        rp.FineTunedProjection(D, K, scheme=rp.srht, rngs=nnx.Rngs(0))


def test_batch_norm_is_right_after_one_batch_of_offset_rows():
    norm, y = BatchNorm(3), 1e4 + random_rows(500, 3, 1.0).toarray()
    norm(jnp.asarray(y), use_running_average=False)
    close(norm.var[...], y.astype(float).var(axis=0, ddof=1), rtol=1e-3)
    close(norm(jnp.asarray(y), use_running_average=True).std(axis=0), 1, rtol=0.01)


def test_padded_empty_and_nan_batches_leave_the_moments_alone():
    norm, y = BatchNorm(3), jnp.asarray(random_rows(8, 3, 1.0).toarray())
    norm(y.at[5:].set(99), use_running_average=False, mask=jnp.arange(8) < 5)
    norm(y, use_running_average=False, mask=jnp.zeros(8, bool))
    norm(y.at[0, 0].set(jnp.nan), use_running_average=False)
    close(norm.mean[...], y[:5].mean(axis=0))
    close(norm.var[...], y[:5].var(axis=0, ddof=1))


@pytest.mark.parametrize("Layer", [rp.FixedProjection, rp.FineTunedProjection])
def test_trains_in_an_nnx_model_with_plain_optax(Layer):
    X, y = documents(200)
    rngs, x = nnx.Rngs(0), rp.SparseRows.from_scipy(X)
    model = nnx.Sequential(Layer(600, 128, rngs=rngs), nnx.Linear(128, 2, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.adamw(0.05), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss = lambda m: optax.softmax_cross_entropy_with_integer_labels(m(x), y).mean()  # noqa: E731
        optimizer.update(model, nnx.grad(loss)(model))

    for _ in range(40):
        step(model, optimizer)
    model.eval()
    assert np.mean(model(x).argmax(axis=1) == y) > 0.95
    close(model(rp.SparseRows.from_scipy(X[:1])), model(x)[:1], atol=1e-2)


@pytest.mark.parametrize(
    ("Layer", "scheme"), [(rp.FixedProjection, rp.srht), (rp.FineTunedProjection, rp.li)]
)
def test_trains_in_a_linen_model(Layer, scheme):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(2)(nnx.bridge.to_linen(Layer, 600, 128, scheme=scheme)(x))

    X, y = documents(200)
    x = rp.SparseRows.from_scipy(X)
    state = jax.jit(Model().init)(KEY, x)
    assert set(state) <= {"params", "batch_stats", "Fixed"}
    with pytest.raises(rp.InputError, match="Fixed"):
        Model().apply({name: v for name, v in state.items() if name != "Fixed"}, x)
    restored = serialization.from_bytes(state, serialization.to_bytes(state))
    np.testing.assert_allclose(*(Model().apply(v, x) for v in (restored, state)), atol=1e-5)
    params, rule = state.pop("params"), optax.adam(0.05)

    @jax.jit
    def step(params, state, optimizer):
        def loss_of(params):
            logits, new = Model().apply({"params": params, **state}, x, mutable=["batch_stats"])
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), state | new

        (loss, state), grads = jax.value_and_grad(loss_of, has_aux=True)(params)
        updates, optimizer = rule.update(grads, optimizer)
        return optax.apply_updates(params, updates), state, optimizer, loss

    optimizer = rule.init(params)
    for _ in range(40):
        params, state, optimizer, loss = step(params, state, optimizer)
    assert loss < 0.25


@pytest.mark.parametrize("Layer", [rp.FixedProjection, rp.FineTunedProjection])
def test_jaxs_own_sparse_type_gives_what_dense_rows_do(Layer):
    layer, x = Layer(4, 2, rngs=nnx.Rngs(0)), np.triu(np.ones((4, 4), np.float32))
    call = nnx.jit(Layer.__call__)
    close(call(layer, BCOO.fromdense(x)), call(layer, x))


@pytest.mark.parametrize("name", sorted(path.stem for path in STORED.glob("*.msgpack")))
def test_stored_variables_give_the_same_output_and_are_plain_arrays(name):
    kind, scheme = name.split("-")
    Layer = rp.FixedProjection if kind == "fixed" else rp.FineTunedProjection
    build = functools.partial(Layer, 150, 8, scheme=getattr(rp, scheme))
    with np.load(STORED / "expected.npz") as file, np.load(STORED / f"nnx-{name}.npz") as arrays:
        expected, pure = dict(file), traverse_util.unflatten_dict(dict(arrays), sep="/")
    x = rp.SparseRows.from_scipy(expected["rows"])

    graph, state = nnx.split(nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0))))
    nnx.replace_by_pure_dict(state, pure)
    assert jax.tree.structure(nnx.to_pure_dict(state)) == jax.tree.structure(pure)
    (layer := nnx.merge(graph, state)).eval()
    close(jax.jit(Layer.__call__)(layer, x), expected[f"nnx-{name}"])

    wrapped = nnx.bridge.to_linen(Layer, 150, 8, scheme=getattr(rp, scheme))
    target = jax.eval_shape(wrapped.init, KEY, x)
    variables = serialization.from_bytes(target, (STORED / f"{name}.msgpack").read_bytes())
    options = {} if kind == "fixed" else {"use_running_average": True}
    close(jax.jit(functools.partial(wrapped.apply, **options))(variables, x), expected[name])

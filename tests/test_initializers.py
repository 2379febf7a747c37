import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import rp_jax as rp
from tests.support import KEY, python

NAMES = "gaussian", "achlioptas", "li", "srht", "count_sketch", "sparse_jl"


@pytest.fixture(params=NAMES)
def make(request):
    return getattr(rp.initializers, request.param)


def spread(x):
    return float(np.sqrt(np.mean(np.square(np.abs(np.asarray(x, complex))))))


def hes(fan_in):
    return pytest.approx(math.sqrt(2 / fan_in), rel=1e-4)


@pytest.mark.parametrize("shape", [(3, 3, 3, 64), (1, 5), (1, 1)])
def test_hes_spread_and_no_empty_unit(make, shape):
    kernels = jax.vmap(lambda key: make()(key, shape))(jax.random.split(KEY, 20))
    for kernel in np.asarray(kernels):
        assert spread(kernel) == hes(math.prod(shape[:-1]))
        assert kernel.reshape(-1, shape[-1]).any(axis=0).all()


def test_it_is_the_projection_rescaled(make):
    options = {"density": math.log(50_000) ** 2 / 200} if make.__name__ == "srht" else {}
    R = getattr(rp, make.__name__)(KEY, 200, 12, **options).matrix()
    kernel = make(exact=True)(KEY, (5, 5, 8, 12))
    np.testing.assert_allclose(kernel.reshape(200, 12), R * 0.1 / spread(R), atol=1e-5)
    rbm = make(std=0.01)(KEY, (200, 12))
    np.testing.assert_allclose([rbm.mean(), rbm.std()], [0, 0.01], atol=1e-6)


def test_the_papers_count_sketch_has_gamma_and_empty_filters():
    exact, safe = (
        np.asarray(rp.initializers.count_sketch(gamma=0.3, exact=exact)(KEY, (27, 64)))
        for exact in (True, False)
    )
    np.testing.assert_allclose(np.abs(exact).sum(axis=1), 0.3)
    used = exact.any(axis=0)
    assert used.sum() <= 27
    np.testing.assert_array_equal(safe[:, used], exact[:, used])
    np.testing.assert_allclose(np.abs(safe[:, ~used]).sum(axis=0), 0.3, rtol=1e-6)


def test_axis_options_mean_what_jaxs_do():
    axes, shape = {"in_axis": [1, 3], "out_axis": 0, "batch_axis": 2}, (40, 6, 3, 5, 7)
    kernel = rp.initializers.li(**axes)(KEY, shape)
    assert spread(kernel) == pytest.approx(
        spread(nn.initializers.he_normal(**axes)(KEY, shape)), 0.02
    )
    assert kernel.any(axis=(1, 3, 4)).all()
    assert (kernel[:, :, 0] != kernel[:, :, 1]).any()


@pytest.mark.parametrize("mode", ["fan_out", "fan_avg", "fan_geo_avg"])
def test_mode_means_what_jaxs_does(mode):
    shape = 3, 3, 8, 96
    unit = jax.random.normal(KEY, shape)
    theirs = jax.nn.initializers.variance_scaling(1.5, mode, "normal")(KEY, shape)
    ours = rp.initializers.count_sketch(scale=1.5, mode=mode)(KEY, shape)
    assert spread(ours) == pytest.approx(spread(theirs) / spread(unit), rel=1e-4)


@pytest.mark.parametrize("name", ["gaussian", "sparse_jl"])
def test_complex_kernels_have_hes_spread_in_every_direction(name):
    init = getattr(rp.initializers, name)()
    kernel = np.asarray(init(KEY, (400, 16), jnp.complex64))
    assert kernel.dtype == np.complex64
    assert spread(kernel) == hes(400)
    assert abs(np.mean(kernel**2)) < 0.15 * np.mean(abs(kernel) ** 2)  # It would be 1 on a line.
    assert set((kernel != 0).sum(axis=1)) == {16 if name == "gaussian" else 4}


def test_dtypes_abstract_evaluation_and_bad_calls(make):
    assert make(dtype=jnp.bfloat16)(KEY, (100, 7)).dtype == jnp.bfloat16
    assert jax.eval_shape(lambda key: make()(key, (9, 0), jnp.float16), KEY).dtype == jnp.float16
    for call in (
        lambda: make()(KEY, (5,)),
        lambda: make(out_axis=0)(KEY, (5, 5)),
        lambda: make(std=0),
        lambda: make(mode="fan"),
        lambda: make()(KEY, (5, 5), jnp.int32),
    ):
        with pytest.raises(rp.InputError):
            call()


SHARDED = """
import jax, numpy as np, rp_jax as rp
jax.config.update("jax_num_cpu_devices", 2)
key, P = jax.random.key(0), jax.sharding.PartitionSpec
for init in (rp.initializers.srht(), rp.initializers.li()):
    whole = np.asarray(init(key, (128, 32)))
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), "x")
    split = jax.NamedSharding(mesh, P(None, "x"))
    kernels = [
        init(key, (128, 32), out_sharding=split),
        jax.jit(lambda key: init(key, (128, 32)), out_shardings=split)(key),
    ]
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))):
        kernels.append(jax.jit(lambda key: init(key, (128, 32), out_sharding=P(None, "x")))(key))
    for kernel in kernels:
        assert kernel.addressable_shards[0].data.shape == (128, 16)
        np.testing.assert_allclose(kernel, whole, atol=1e-6)
"""


def test_sharding_does_not_change_the_weights(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    done = python("-c", SHARDED)
    assert done.returncode == 0, done.stderr


def test_in_equinox():
    layer = eqx.nn.Conv2d(3, 8, 3, key=KEY)  # stores its kernel as [out, in, height, width]
    kernel = rp.initializers.li(in_axis=1, out_axis=0)(KEY, layer.weight.shape)
    assert spread(kernel) == hes(27)
    y = eqx.tree_at(lambda layer: layer.weight, layer, kernel)(jax.random.normal(KEY, (3, 40, 40)))
    assert 1 < y.var() < 3


FAN_INS = {
    "dense": 6,
    "general": 6,
    "conv1": 18,
    "conv2": 54,
    "conv3": 48,
    "grouped": 18,
    "transposed": 54,
    "attention/query": 64,
    "attention/key": 64,
    "attention/value": 64,
    "attention/out": 32,
    "scanned": 6,
}


class Zoo(nnx.Module):
    def __init__(self, init):
        common = {"kernel_init": init, "bias_init": nn.initializers.ones, "rngs": nnx.Rngs(0)}
        self.dense = nnx.Linear(6, 9, **common)
        self.general = nnx.LinearGeneral(6, (4, 5), **common)
        self.conv1 = nnx.Conv(6, 9, 3, **common)
        self.conv2 = nnx.Conv(6, 9, (3, 3), **common)
        self.conv3 = nnx.Conv(6, 9, (2, 2, 2), **common)
        self.grouped = nnx.Conv(6, 9, (3, 3), feature_group_count=3, **common)
        self.transposed = nnx.ConvTranspose(6, 9, (3, 3), **common)
        self.flipped = nnx.ConvTranspose(6, 9, (3, 3), transpose_kernel=True, **common)
        self.attention = nnx.MultiHeadAttention(4, 64, 32, **common)
        self.einsum = nnx.Einsum("bed,ehd->beh", (3, 9, 6), **common)
        self.scanned = nnx.vmap(lambda key: nnx.Linear(6, 6, kernel_init=init, rngs=nnx.Rngs(key)))(
            jax.random.split(KEY, 3)
        )


class LinenZoo(nn.Module):
    init_: object

    @nn.compact
    def __call__(self):
        common, x = {"kernel_init": self.init_}, jnp.ones((1, 4, 4, 4, 6))
        nn.Dense(9, name="dense", kernel_init=nn.with_partitioning(self.init_, (None, "x")))(x)
        nn.DenseGeneral((4, 5), name="general", **common)(x)
        nn.Conv(9, (3,), name="conv1", **common)(x)
        nn.Conv(9, (3, 3), name="conv2", **common)(x)
        nn.Conv(9, (2, 2, 2), name="conv3", **common)(x)
        nn.Conv(9, (3, 3), feature_group_count=3, name="grouped", **common)(x)
        nn.ConvTranspose(9, (3, 3), name="transposed", **common)(x)
        nn.ConvTranspose(9, (3, 3), transpose_kernel=True, name="flipped", **common)(x)
        nn.MultiHeadAttention(4, qkv_features=32, name="attention", **common)(jnp.ones((2, 64)))
        nn.Einsum((3, 9, 6), "bed,ehd->beh", name="einsum", **common)(jnp.ones((1, 3, 6)))
        scanned = nn.vmap(nn.Dense, variable_axes={"params": 0}, split_rngs={"params": True})
        scanned(6, name="scanned", **common)(jnp.ones((3, 6)))


def kernels_of(tree):
    leaves = jax.tree.leaves_with_path(nn.unbox(tree))
    named = {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}
    return {name.removesuffix("/kernel"): x for name, x in named.items() if "kernel" in name}


def test_as_kernel_init_in_every_kind_of_layer():
    init = rp.initializers.achlioptas()
    for tree in (nnx.to_pure_dict(nnx.state(Zoo(init))), LinenZoo(init).init(KEY)["params"]):
        kernels = kernels_of(tree)
        assert {name: spread(kernels[name]) for name in FAN_INS} == {
            name: hes(n) for name, n in FAN_INS.items()
        }
        assert (kernels["scanned"][0] != kernels["scanned"][1]).any()


def test_reinitialize_finds_every_fan_in():
    init, ones = rp.initializers.achlioptas(), nn.initializers.ones
    model, table = rp.reinitialize(KEY, Zoo(ones), init)
    with pytest.warns(UserWarning, match="params/einsum"):
        variables, linen_table = rp.reinitialize(KEY, LinenZoo(ones).init(KEY), init)
    assert not model.conv2.bias[...].any()
    expected = FAN_INS | {"flipped": 54}
    trees = nnx.to_pure_dict(nnx.state(model)), variables["params"]
    for rows, tree, einsum in zip((table, linen_table), trees, (6, None), strict=True):
        found = {row.path.removeprefix("params/"): row for row in rows}
        assert {path: row.fan_in for path, row in found.items()} == expected | {"einsum": einsum}
        for path, n in expected.items():
            assert (spread(kernels_of(tree)[path]), found[path].spread) == (hes(n), hes(n))
            assert found[path].empty_units == 0
    assert "cannot tell" in str(linen_table)
    assert variables["params"]["einsum"]["kernel"].all()
    assert variables["params"]["dense"]["kernel"].names == (None, "x")


def test_reinitialize_filters_and_counts_empty_units():
    init = rp.initializers.count_sketch(exact=True)
    model, table = rp.reinitialize(KEY, Zoo(nn.initializers.ones), init, only="conv")
    assert {row.path for row in table} == {
        "conv1",
        "conv2",
        "conv3",
        "grouped",
        "transposed",
        "flipped",
    }
    assert model.dense.kernel[...].all()
    _, [row] = rp.reinitialize(KEY, model, init, only=lambda layer: layer.path == "dense")
    assert row.empty_units == np.sum(~np.any(model.dense.kernel[...], axis=0)) >= 3


@pytest.mark.parametrize(
    ("shapes", "fan_in"),
    [
        ({"Conv_0": {"kernel": (3, 3, 4, 8)}, "BatchNorm_0": {"scale": (8,)}}, 36),
        ({"Conv_0": {"kernel": (5, 3, 4, 8)}, "BatchNorm_0": {"scale": (5, 8)}}, 12),
        ({"Conv_0": {"kernel": (3, 3, 4, 8)}}, None),  # or three stacked 1-D convolutions
        ({"mixer": {"kernel": (4, 4, 16), "bias": (4, 16)}}, 4),
        ({"mixer": {"kernel": (64, 4, 16)}}, None),
    ],
)
@pytest.mark.filterwarnings("ignore:cannot tell")
def test_a_bare_tree_is_never_guessed_at(shapes, fan_in):
    tree = jax.tree.map(jnp.ones, shapes, is_leaf=lambda x: isinstance(x, tuple))
    _, [row] = rp.reinitialize(KEY, tree, nn.initializers.he_normal())
    assert row.fan_in == fan_in

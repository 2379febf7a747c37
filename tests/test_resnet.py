import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import rp_jax as rp
from rp_jax.models.convolution import convolve
from rp_jax.models.pixels import Pixels, augmented
from rp_jax.models.resnet import ResidualNetwork
from rp_jax.pipeline.config import from_file
from rp_jax.pipeline.recipes import recipe_of
from tests.resnet_reference import FIXTURE, IMAGES, SEED, blocks_of, resnet, summary

pytestmark = pytest.mark.usefixtures("full_precision")

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [
        ((3, 3), (1, 1), [(1, 1), (1, 1)]),
        ((3, 3), (2, 2), [(1, 1), (1, 1)]),
        ((2, 5), (3, 2), "SAME"),
        ((3, 1), (2, 1), [(0, 0), (3, 1)]),
    ],
)
def test_the_convolutions_gradient_is_xlas(window, strides, padding):
    x = RNG.standard_normal((5, 6, 9, 3), np.float32)
    kernel = RNG.standard_normal((*window, 3, 4), np.float32) / 8
    xlas = functools.partial(lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))

    def gradient(f):
        return jax.jit(jax.grad(lambda *a: jnp.sin(f(*a, strides, padding)).sum(), (0, 1)))(
            x, kernel
        )

    for ours, theirs in zip(gradient(convolve), gradient(xlas), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.fixture(scope="module")
def stepped():
    """The reference's network after one training pass, with its loss and its gradient."""
    model = resnet()
    with jax.default_matmul_precision("highest"):
        return model, *nnx.jit(nnx.value_and_grad(lambda m: jnp.sin(m(IMAGES, SEED)).sum()))(model)


def test_against_pytorch(stepped):
    model, loss, grads = stepped
    with np.load(FIXTURE) as theirs:
        np.testing.assert_array_equal(model.survivors(SEED).ravel(), theirs["kept"])
        logits = nnx.jit(lambda m: m(IMAGES))(resnet())
        np.testing.assert_allclose(logits, theirs["logits"], atol=1e-4)
        assert loss == pytest.approx(theirs["loss"], abs=1e-4)
        np.testing.assert_allclose(summary(grads), theirs["gradient"], atol=2e-4, rtol=1e-3)


def test_the_public_resnet_starts_as_torchs_and_is_random_only_in_training():
    model = nnx.jit(lambda: rp.models.ResNet((10, 10, 3), 500, depth=8, rngs=nnx.Rngs(0)))()
    for weights in (model.head.kernel[...], model.head.bias[...]):
        np.testing.assert_allclose(np.quantile(weights, [0, 0.75, 1]), [-1 / 8, 1 / 16, 1 / 8], 0.2)
    kernel = model.groups[2].first.second.conv.kernel[...]
    assert np.std(kernel) == pytest.approx((2 / (9 * 64)) ** 0.5, rel=0.02)

    def draws(model):
        return "cond[" in str(jax.make_jaxpr(lambda m: nnx.clone(m)(IMAGES))(model))

    assert draws(model)
    model.eval()
    assert not draws(model)


def test_a_dropped_block_keeps_its_statistics_and_gets_no_gradient(stepped):
    model, _, grads = stepped
    kept = np.asarray(model.survivors(SEED)).ravel().tolist()
    states, grads = (list(blocks_of(nnx.to_pure_dict(x))) for x in (nnx.state(model), grads))
    assert 0 < sum(kept) < 9
    before = blocks_of(nnx.to_pure_dict(nnx.state(resnet())))
    means = ([block["second"]["norm"]["mean"] for block in each] for each in (before, states))
    assert [bool((a != b).any()) for a, b in zip(*means, strict=True)] == kept
    assert [bool(grad["first"]["conv"]["kernel"].any()) for grad in grads] == kept
    shares = jax.vmap(model.survivors)(RNG.integers(2**32, size=(4000, 2), dtype=np.uint32)).mean(0)
    np.testing.assert_allclose(shares.ravel(), 1 - np.arange(1, 10) / 18, atol=0.03)


def test_depth_110_has_its_published_size_and_bfloat16_keeps_float32_weights():
    def logits_and_weights():
        model = ResidualNetwork((32, 32, 3), 10, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        return model(jnp.zeros((2, 32, 32, 3)), SEED), nnx.state(model, nnx.Param)

    logits, weights = jax.eval_shape(logits_and_weights)
    assert sum(w.size for w in jax.tree.leaves(weights)) == 1_727_962
    assert {x.dtype for x in jax.tree.leaves((logits, weights))} == {np.dtype("float32")}
    with pytest.raises(rp.InputError, match="6N"):
        ResidualNetwork((10, 10, 3), 4, depth=15, rngs=nnx.Rngs(0))


def test_augmentation_shifts_by_up_to_four_and_mirrors_half():
    dots = np.zeros((3000, 21, 21, 1), np.float32)
    dots[:, 10, 4] = 1
    _, row, column, _ = np.nonzero(np.asarray(augmented(dots, SEED)))
    assert set(row) == set(range(6, 15))
    assert set(column) == {*range(9), *range(12, 21)}
    assert np.mean(column > 10) == pytest.approx(0.5, abs=0.03)


def test_the_schedule_scales_with_the_epochs():
    config = from_file("configs/cifar10_srht.py")
    config.train.epochs, one = 20, {"bias": np.ones(1, np.float32)}
    for epoch, rate in ((9.9, 0.1), (10.0, 0.01), (15.0, 0.001)):
        rule = recipe_of(config, rows=50_000, d=3072).optimizer.at(epoch)
        update, _ = rule.update(one, rule.init(one), one)
        assert update["bias"][0] == pytest.approx(-rate * 1.9 * (1 + 1e-4))  # Nesterov's, with L2


def test_pixels_lose_the_mean_image_and_get_unit_spread():
    images = RNG.integers(100, 200, (50, 4, 4, 3), np.uint8)
    (pixels := Pixels((4, 4, 3))).fit(images, centre=True)
    centred = images - images.mean(axis=0)
    np.testing.assert_allclose(pixels(images), centred / centred.std(), atol=1e-5)

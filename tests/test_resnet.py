import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import rp_jax as rp
from rp_jax.models.convolution import convolve
from rp_jax.models.pixels import Pixels, augmented
from rp_jax.models.resnet import ResNet
from rp_jax.pipeline.config import from_file
from rp_jax.pipeline.recipes import recipe_of

pytestmark = pytest.mark.usefixtures("full_precision")

RNG = np.random.default_rng(0)
IMAGES = RNG.standard_normal((6, 10, 10, 3), np.float32)
SEED = np.uint32([0, 5])


def resnet(**options):
    return ResNet((10, 10, 3), 4, **{"depth": 20} | options, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("channels", [(3, 4), (16, 32)], ids=["xla", "host"])
@pytest.mark.parametrize(("stride", "side"), [(1, 9), (2, 6), (2, 5)])
def test_the_convolutions_gradient_is_xlas(stride, side, channels):
    x = RNG.standard_normal((19, side, side + 2, channels[0]), np.float32)
    kernel = RNG.standard_normal((3, 3, *channels), np.float32) / 8

    def xlas(x, kernel, strides):
        layout = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(x, kernel, strides, [(1, 1)] * 2, dimension_numbers=layout)

    ours, theirs = (
        jax.grad(lambda *a, f=f: jnp.sin(f(*a, (stride, stride))).sum(), (0, 1))(x, kernel)
        for f in (convolve, xlas)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=5e-4), ours, theirs)


def blocks_of(tree):
    """Each block's own arrays, in order."""
    for group in tree["groups"].values():
        yield group["first"]
        yield from (jax.tree.map(lambda a, i=i: a[i], group["others"]) for i in range(2))


def torch_logits(torch, w, kept):
    """Depth 20, written from the recipe. `kept` is `None` at test time."""
    F = torch.nn.functional

    def unit(x, p, stride=1):
        x, n = F.conv2d(x, p["conv"]["kernel"].permute(3, 2, 0, 1), None, stride, 1), p["norm"]
        moments = (n["mean"].detach(), n["var"].detach()) if kept is None else (None, None)
        return F.batch_norm(x, *moments, n["scale"], n["bias"], kept is not None)

    x = unit(torch.tensor(IMAGES).permute(0, 3, 1, 2), w["stem"]).relu()
    for i, block in enumerate(blocks_of(w)):
        stride = 2 if i in (3, 6) else 1
        branch = unit(unit(x, block["first"], stride).relu(), block["second"])
        shortcut = F.pad(x[:, :, ::stride, ::stride], (0, 0, 0, 0, 0, branch.shape[1] - x.shape[1]))
        x = (shortcut + branch * (1 - 0.5 * (i + 1) / 9 if kept is None else kept[i])).relu()
    return x.mean((2, 3)) @ w["head"]["kernel"] + w["head"]["bias"]


def test_against_pytorch():
    torch = pytest.importorskip("torch", reason="needs the bench extra")
    model = resnet()
    kept = np.asarray(model.survivors(SEED)).ravel().tolist()
    assert 0 < sum(kept) < 9
    loss, grads = nnx.jit(nnx.value_and_grad(lambda m: jnp.sin(m(IMAGES, SEED)).sum()))(model)
    arrays = nnx.to_pure_dict(nnx.state(model))
    w = jax.tree.map(lambda a: torch.tensor(np.array(a), requires_grad=True), arrays)
    np.testing.assert_allclose(model(IMAGES), torch_logits(torch, w, None).detach(), atol=1e-4)
    (expected := torch_logits(torch, w, kept).sin().sum()).backward()
    assert loss == pytest.approx(expected.item(), abs=1e-4)
    theirs = dict(jax.tree.leaves_with_path(w))
    for path, grad in jax.tree.leaves_with_path(nnx.to_pure_dict(grads)):
        np.testing.assert_allclose(grad, theirs[path].grad, atol=2e-4, rtol=1e-3)


def test_a_dropped_block_keeps_its_statistics_and_gets_no_gradient():
    model = resnet()
    grads = nnx.jit(nnx.grad(lambda m: jnp.sin(m(IMAGES, SEED)).sum()))(model)
    kept = np.asarray(model.survivors(SEED)).ravel().tolist()
    states, grads = (list(blocks_of(nnx.to_pure_dict(x))) for x in (nnx.state(model), grads))
    assert 0 < sum(kept) < 9
    assert [bool(state["second"]["norm"]["mean"].any()) for state in states] == kept
    assert [bool(grad["first"]["conv"]["kernel"].any()) for grad in grads] == kept
    shares = jax.vmap(model.survivors)(RNG.integers(2**32, size=(4000, 2), dtype=np.uint32)).mean(0)
    np.testing.assert_allclose(shares.ravel(), 1 - np.arange(1, 10) / 18, atol=0.03)


def test_depth_110_has_its_published_size_and_bfloat16_keeps_float32_weights():
    def logits_and_weights():
        model = ResNet((32, 32, 3), 10, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        return model(jnp.zeros((2, 32, 32, 3)), SEED), nnx.state(model, nnx.Param)

    logits, weights = jax.eval_shape(logits_and_weights)
    assert sum(w.size for w in jax.tree.leaves(weights)) == 1_727_962
    assert {x.dtype for x in jax.tree.leaves((logits, weights))} == {np.dtype("float32")}
    with pytest.raises(rp.InputError, match="6N"):
        resnet(depth=15)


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
        rule = recipe_of(config).optimizer.at(epoch)
        update, _ = rule.update(one, rule.init(one), one)
        assert update["bias"][0] == pytest.approx(-rate * 1.9 * (1 + 1e-4))  # Nesterov's, with L2


def test_pixels_lose_the_mean_image_and_get_unit_spread():
    images = RNG.integers(100, 200, (50, 4, 4, 3), np.uint8)
    (pixels := Pixels((4, 4, 3))).fit(images, centre=True)
    centred = images - images.mean(axis=0)
    np.testing.assert_allclose(pixels(images), centred / centred.std(), atol=1e-5)

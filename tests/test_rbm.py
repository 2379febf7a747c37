import itertools

import jax
import numpy as np
import pytest
import scipy.special
from flax import nnx

import rp_jax as rp
from rp_jax.core import hashing
from rp_jax.core.errors import DivergedError
from rp_jax.data.batching import Batches
from rp_jax.models.mlp import Network, Normal
from rp_jax.models.rbm import BoltzmannMachine
from rp_jax.training.optimizers import Optimizer
from rp_jax.training.pretraining import pretrain

SEED = np.uint32([3, 4])
STATES = np.array(list(itertools.product([0.0, 1.0], repeat=4)), np.float32)
DATA = STATES[[3, 3, 3, 12, 12, 7, 15, 1]]
NAMES = "kernel", "visible_bias", "hidden_bias"

pytestmark = pytest.mark.usefixtures("full_precision")


def tiny(visible="binary"):
    rng = np.random.default_rng(0)
    rbm = BoltzmannMachine(jax.numpy.float32(rng.normal(0, 0.3, (4, 3))), visible=visible)
    rbm.visible_bias[...], rbm.hidden_bias[...] = (
        np.float32(rng.normal(0, 0.3, n)) for n in (4, 3)
    )
    return rbm


def flat(tree):
    return np.concatenate([np.ravel(getattr(tree, name)[...]) for name in NAMES]).astype(float)


def log_likelihood(theta):
    """Of `DATA`, by summing over all sixteen visible states."""
    W, a, b = theta[:12].reshape(4, 3), theta[12:16], theta[16:]
    score = lambda v: v @ a + (np.maximum(v @ W + b, 0) ** 2).sum(axis=1) / 2  # noqa: E731
    return score(DATA).mean() - scipy.special.logsumexp(score(STATES))


def test_against_the_exact_likelihood_gradient():
    rbm, theta = tiny(), flat(tiny())
    steps = 1e-6 * np.eye(len(theta))
    exact = np.array([log_likelihood(theta + e) - log_likelihood(theta - e) for e in steps]) / 2e-6
    # With the model's own distribution in place of reconstructions, the gradient is the exact one.
    p = jax.nn.softmax(-rbm.free_energy(STATES))
    gap = nnx.grad(lambda m: m.free_energy(DATA).mean() - p @ m.free_energy(STATES))(rbm)
    np.testing.assert_allclose(-flat(gap), exact, atol=1e-5)
    estimate = -flat(
        nnx.grad(BoltzmannMachine.contrastive_divergence)(rbm, np.tile(DATA, (2000, 1)), SEED)
    )
    assert estimate @ exact > 0.9 * np.linalg.norm(estimate) * np.linalg.norm(exact)
    assert log_likelihood(theta + estimate) > log_likelihood(theta)


@pytest.mark.parametrize("visible", ["binary", "gaussian", "rectified"])
def test_the_gradient_is_the_explicit_cd1_update(visible):
    rbm, v = tiny(visible), DATA
    W, a, b = (np.asarray(getattr(rbm, name)[...]) for name in NAMES)
    x, noise = v @ W + b, np.asarray(hashing.normal(SEED, (8, 3)))
    mean = np.maximum(x + np.sqrt(scipy.special.expit(x)) * noise, 0) @ W.T + a
    u = {"binary": scipy.special.expit(mean), "gaussian": mean, "rectified": mean.clip(0)}[visible]
    h, g = x.clip(0), (u @ W + b).clip(0)
    update = np.r_[(v.T @ h - u.T @ g).ravel(), (v - u).sum(axis=0), (h - g).sum(axis=0)] / 8
    loss, grads = nnx.value_and_grad(BoltzmannMachine.contrastive_divergence)(rbm, v, SEED)
    np.testing.assert_allclose(-flat(grads), update, atol=1e-5)
    assert loss == pytest.approx(np.mean((v - u) ** 2), abs=1e-5)


def pretrained(X, rate=0.003):
    rngs = nnx.Rngs(0)
    network = Network(
        rp.FixedProjection(20, 20, rngs=rngs),
        (20, 16, 12, 1),
        kernel_init=Normal(std=0.01),
        rngs=rngs,
    )
    batches = Batches(X, np.zeros(len(X)), np.ones(len(X)), d=20, size=32, seed=0)
    pretrain(network, batches, optimizer=Optimizer("sgd", rate), epochs=15)
    return network


def test_a_stack_finds_the_datas_subspace_despite_an_outlier():
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.standard_normal((20, 2)))[0]
    X = np.float32(3 * rng.standard_normal((1024, 2)) @ basis.T)
    X[0] *= 500
    first, second, _ = (np.asarray(layer.kernel[...]) for layer in pretrained(X).layers)
    assert np.linalg.norm(basis.T @ first) > 0.98 * np.linalg.norm(first)
    assert np.linalg.norm(second) > 5 * 0.01 * second.size**0.5
    with pytest.raises(DivergedError, match=r"pretrain\.learning_rate"):
        pretrained(X, rate=100.0)

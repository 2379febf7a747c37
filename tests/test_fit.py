"""`rp.fit`, `rp.Trainer` and `rp.models`, as their users call them."""

import functools
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import rp_jax as rp
from rp_jax.core import forks
from rp_jax.training import run_state
from rp_jax.training.optax_rules import can_update_lazily
from tests.support import documents

X, Y = documents(128)
close = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-5)
entropy = optax.softmax_cross_entropy_with_integer_labels

pytestmark = pytest.mark.usefixtures("full_precision")


class Bag(nnx.Module):
    """A table of one's own, read with ids that repeat."""

    def __init__(self):
        rng = np.random.default_rng(0)
        self.table = rp.SparseParam(jnp.float32(rng.normal(0, 0.1, (600, 2))))
        self.bias = nnx.Param(jnp.zeros((1, 2)))

    def __call__(self, x):
        terms = self.table.lookup(x.ids) * x.values[:, None]
        return jax.ops.segment_sum(terms, x.rows, x.shape[0]) + self.bias[...]


def by_plain_optax(rule):
    """`Bag`'s table after an epoch of dense steps on the same batches."""
    weights = Bag().table[...], Bag().bias[...]

    @jax.jit
    def step(weights, state, x, y):
        gradient = jax.grad(lambda w: entropy(x @ w[0] + w[1], y).mean())(weights)
        updates, state = rule.update(gradient, state, weights)
        return optax.apply_updates(weights, updates), state

    state = rule.init(weights)
    for x, y in rp.batches(X.toarray(), Y, batch_size=16):
        weights, state = step(weights, state, x, y)
    return weights[0]


@pytest.mark.parametrize(
    "rule",
    [optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(5.0)), optax.lamb(0.1)],
    ids=["lazily", "whole"],
)
def test_fit_equals_a_plain_loop(rule):
    rp.fit(model := Bag(), X, Y, loss=entropy, optimizer=rule, batch_size=16)
    close(model.table[...], by_plain_optax(rule))


def test_only_optimizers_that_treat_rows_alone_update_lazily():
    weights = nnx.state(Bag(), nnx.Param)
    assert can_update_lazily(optax.adamw(optax.linear_schedule(0, 1e-3, 1000)), weights)
    assert not can_update_lazily(optax.adafactor(0.1), weights)
    assert not can_update_lazily(optax.MultiSteps(optax.sgd(0.1), 2), weights)


def test_a_loop_of_ones_own_equals_a_plain_loop():
    trainer = rp.Trainer(model := Bag(), loss=entropy, optimizer=optax.adagrad(0.5))
    losses = [trainer.step(x, y) for x, y in rp.batches(X, Y, batch_size=16)]
    trainer.update_model()
    close(model.table[...], by_plain_optax(optax.adagrad(0.5)))
    x, y = next(rp.batches(X, Y, batch_size=16))
    close(losses[0], entropy(Bag()(x), y).mean())


def test_weighted_regression_of_a_dense_model_on_sparse_rows():
    rows, weight = X[:, 1:4].toarray(), np.arange(128.0)
    y = np.random.default_rng(0).standard_normal((128, 2))
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    history = rp.fit(
        model,
        X[:, 1:4].tocsc(),
        y,
        loss=optax.squared_error,
        optimizer=optax.lbfgs(),
        epochs=15,
        sample_weight=weight,
        validation=(X[:50, 1:4], y[:50]),
    )
    root = np.sqrt(weight)[:, None]
    solution = np.linalg.lstsq(np.c_[rows, np.ones(128)] * root, y * root)[0]
    close(model.kernel[...], solution[:3], atol=2e-3)
    close(history.curve[-1]["validation_loss"], np.mean((model(rows[:50]) - y[:50]) ** 2))


def noisy_model():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(600, 8, rngs=rngs), nnx.BatchNorm(8, momentum=0.5, rngs=rngs)
    head = rp.models.MLP((8, 8, 2), hidden_dropout=0.1, rngs=rngs)
    return nnx.Sequential(*layers, nnx.Dropout(0.1, rngs=rngs), head)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU adds in any order")
def test_a_stopped_fit_resumes_exactly_and_refuses_another_call(tmp_path, monkeypatch):
    rows, real = X.toarray(), run_state.take_steps
    options = {"loss": entropy, "optimizer": optax.adam(0.03), "epochs": 5, "batch_size": 16}
    rp.fit(whole := noisy_model(), rows, Y, **options)
    assert np.mean(whole(rows).argmax(axis=1) == Y) > 0.95
    assert whole.layers[1].mean[...].any()
    assert whole.layers[2].rngs.count[...] == whole.layers[3].seeds.rngs.dropout.count[...] == 40

    def take_steps(setup, state, *rest):
        if state.step > 10:
            signal.raise_signal(signal.SIGTERM)
        return real(setup, state, *rest)

    model, options["workdir"] = noisy_model(), tmp_path / "run[lr=0.03]"
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(run_state, "take_steps", take_steps)
        rp.fit(model, rows, Y, **options)
    np.testing.assert_array_equal(model.layers[0].kernel[...], noisy_model().layers[0].kernel[...])
    others = {"optimizer": optax.adam(0.01), "loss": lambda z, y: 2 * entropy(z, y)}
    with pytest.raises(rp.InputError, match="differs in: data, optimizer, loss;"):
        rp.fit(model, 2 * rows, Y, **options | others)
    model.layers[0].kernel[...] *= 0  # Only the checkpoint can put this right.
    rp.fit(model, rows, Y, **options)
    np.testing.assert_array_equal(model(rows), whole(rows))


def test_an_rbm_learns_without_labels():
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((256, 1)) * np.ones((1, 8))
    rbm = rp.models.RBM(8, 4, rngs=nnx.Rngs(0))
    options = {"optimizer": optax.sgd(0.03), "epochs": 20, "batch_size": 32}
    curve = rp.fit(rbm, rows, objective=rp.models.RBM.loss, **options).curve
    assert curve[-1]["train_loss"] < curve[0]["train_loss"] / 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": Y[:5]}, "X has 128 rows but y has 5"),
        ({"y": Y.astype(str)}, "y must be rows of numbers"),
        ({"y": Y.astype(np.int64) + 2**40}, "32-bit"),
        ({"X": X[:0]}, "no rows"),
        ({"X": np.full((128, 600), np.nan)}, "X: row 0: NaN"),
        ({"sample_weight": -np.ones(128)}, "none negative"),
        ({"validation": (X[:, :9], Y)}, "widths"),
        ({"patience": 3}, "needs validation"),
        ({"loss": None}, "give either"),
        ({"loss": lambda z, y: z.mean(axis=0)}, "a loss for each"),
        ({"optimizer": optax.adam}, "one of Optax's"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    arguments = {"X": X, "y": Y, "loss": entropy, "optimizer": optax.sgd(0.1), "lazy": False}
    with pytest.raises(rp.InputError, match=message):
        rp.fit(Bag(), **arguments | changes)


def test_a_forked_child_fails_at_once(monkeypatch):
    model = Bag()
    monkeypatch.setattr(forks, "_forked_after_jax_started", True)
    with pytest.raises(rp.InputError, match="spawn"):
        rp.fit(model, X, Y, loss=entropy, optimizer=optax.sgd(0.1))


@jax.numpy_rank_promotion("allow")  # as it is for users
def test_a_loss_that_broadcasts_is_refused_even_if_it_averages():
    x, y = np.float32([[0], [1], [3]]), np.float32([2, 0, 1])

    def step(loss):
        model = nnx.Linear(1, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        return rp.Trainer(model, loss=loss, optimizer=optax.sgd(0.1)).step(x, y)

    for reduce in (lambda x: x, jnp.mean, lambda x: x.mean(axis=1)):
        with pytest.raises(rp.InputError, match="broadcasts"):
            step(lambda outputs, y, reduce=reduce: reduce((outputs - y) ** 2))

    def over_pairs(outputs, y):
        return (outputs - outputs.T - (y[:, None] - y)) ** 2

    close(step(over_pairs), over_pairs(x, y).mean())


def test_a_step_takes_scipy_rows():
    trainer = rp.Trainer(Bag(), loss=entropy, optimizer=optax.sgd(0.1))
    close(trainer.step(X[:8], Y[:8]), entropy(X[:8] @ np.asarray(Bag().table[...]), Y[:8]).mean())

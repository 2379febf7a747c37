import functools

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import rp_jax as rp
from rp_jax.core.sparse import Csr, SparseRows
from rp_jax.data.batching import Batch, Batches, in_order
from rp_jax.data.view import View
from rp_jax.layers import sparse_param, used_rows
from rp_jax.models.mlp import Network, dropout
from rp_jax.models.resnet import ResidualNetwork
from rp_jax.training import loop, run_state
from rp_jax.training.loop import fit
from rp_jax.training.objectives import MeanLoss
from rp_jax.training.optimizers import Optimizer, row_adagrad
from rp_jax.training.step import begin, step, steps_in_one_call, take_steps
from rp_jax.training.tasks import Classes
from tests.support import documents, random_rows

X, Y = documents(64)
SGD = Optimizer("sgd", 0.1)
cross_entropy = MeanLoss(Classes.row_losses)
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)

pytestmark = pytest.mark.usefixtures("full_precision")


def network(scheme=rp.count_sketch, d=600):
    return built(scheme, d, rngs=nnx.Rngs(0))


def built(scheme=rp.count_sketch, d=600, *, rngs):
    return Network(
        rp.FineTunedProjection(d, 16, scheme=scheme, init_scale=1, rngs=rngs), (16, 8, 1), rngs=rngs
    )


def batches(d=600, **options):
    return Batches(View(Csr.of(X)), Y, np.ones(64), d=d, size=16, seed=0, **options)


def first_batch(batches):
    return next(batches.epochs(range(1)))


def one_step(model, update, sparse_optimizer=SGD, d=600):
    setup, state = begin(model, cross_entropy, SGD, sparse_optimizer, steps_per_epoch=4, seed=0)
    return setup, state, first_batch(batches(d)), update


def train(model, **options):
    return fit(
        model, cross_entropy, batches(), **{"optimizer": SGD, "sparse_optimizer": SGD} | options
    )


@pytest.mark.parametrize("scheme", [rp.count_sketch, rp.sparse_jl, rp.li])
def test_a_lazy_step_equals_the_dense_step_with_its_own_rate(scheme):
    setup, state, batch, _ = arguments = one_step(network(scheme), True, Optimizer("sgd", 0.7))
    plain = batch._replace(x=SparseRows(batch.x.rows, batch.x.ids, batch.x.values, batch.x.shape))
    before = network(scheme)
    grads = nnx.jit(nnx.grad(cross_entropy))(before, plain, state.seed)
    after = setup.model(step(*arguments))
    close(
        after.projection.weights[...],
        before.projection.weights[...] - 0.7 * grads["projection"]["weights"][...],
    )
    close(
        after.layers[0].kernel[...],
        before.layers[0].kernel[...] - 0.1 * grads["layers"][0]["kernel"][...],
    )


@pytest.mark.parametrize("scheme", [rp.count_sketch, rp.li])
def test_nearly_dense_batches_take_another_route_to_the_same_step(scheme, monkeypatch):
    weights = []
    for limit in (0, 10**6):
        monkeypatch.setattr(sparse_param, "_NEARLY_DENSE", limit)
        step.clear_cache()
        weights.append(jax.tree.leaves(step(*one_step(network(scheme), True)).sparse.weights))
    close(*weights)


def test_momentum_and_l2_leave_untouched_weights_alone():
    model, start = network(), np.array(network().projection.weights[...])
    train(model, sparse_optimizer=Optimizer("sgd", 0.1, l2=0.1), epochs=1)
    moved = (model.projection.weights[...] != start).ravel()
    np.testing.assert_array_equal(np.flatnonzero(moved), np.unique(X.indices))


def test_a_skipped_batch_does_no_work_on_the_sparse_weights():
    scatters = {
        update: step.lower(*one_step(network(), update)).as_text().count('"stablehlo.scatter"')
        for update in (False, True)
    }
    assert scatters == {False: 1, True: 4}  # the forward sum; then gradient, weights and momentum
    model = network()
    train(model, update_share=0.0, epochs=1)
    np.testing.assert_array_equal(model.projection.weights[...], network().projection.weights[...])


def test_the_step_makes_nothing_as_large_as_d():
    d = 3_000_000
    setup, state, *_ = one_step(network(d=d), True, d=d)
    chunk, _ = next(batches(d).chunks(range(1)))
    memory = steps_in_one_call.lower(setup, state, chunk, 0, 4, True).compile().memory_analysis()
    assert memory.temp_size_in_bytes < d // 4


def test_the_papers_schedule_by_hand():
    optimizer = Optimizer("sgd", 0.1, decay=0.5, l2=0.01, momentum=(0.5, 0.9), momentum_epochs=2)
    params = {"w": np.ones((1, 1), np.float32), "b": np.ones(1, np.float32)}
    state, w, b, w_speed, b_speed = optimizer.at(0.0).init(params), 1.0, 1.0, 0.0, 0.0
    for epoch, momentum in enumerate([0.5, 0.7, 0.9, 0.9]):
        grads = jax.tree.map(np.ones_like, params)
        updates, state = optimizer.at(float(epoch)).update(grads, state, params)
        params = optax.apply_updates(params, updates)
        w_speed, b_speed = momentum * w_speed + 1 + 0.01 * w, momentum * b_speed + 1
        w, b = w - 0.1 * 0.5**epoch * w_speed, b - 0.1 * 0.5**epoch * b_speed
    close([params["w"].item(), params["b"].item()], [w, b])


def test_early_stopping_keeps_the_best_validated_weights(monkeypatch):
    monkeypatch.setattr(loop, "_FEWEST_STEPS", 0)
    losses, seen = iter([3.0, 1.0, 2.0, 1.5, 0.0]), []

    def validate(model):
        seen.append(np.array(model.projection.weights[...]))
        return {"validation_loss": next(losses)}

    model = network()
    history = train(model, epochs=9, validate=validate, patience=2)
    assert (history.best_epoch, len(history.curve)) == (2, 4)
    assert history.curve[-1]["train_loss"] < history.curve[0]["train_loss"]
    np.testing.assert_array_equal(model.projection.weights[...], seen[1])


def test_a_small_gain_is_kept_but_does_not_reset_the_patience(monkeypatch):
    monkeypatch.setattr(loop, "_FEWEST_STEPS", 0)
    for min_progress, expected in ((0.1, (3, 3)), (0.01, (3, 5))):
        losses = iter([1.0, 0.97, 0.94, 0.95, 0.96, 0.0])
        history = train(
            network(),
            epochs=9,
            validate=lambda _, losses=losses: {"validation_loss": next(losses)},
            patience=2,
            min_progress=min_progress,
        )
        assert (history.best_epoch, len(history.curve)) == expected


def test_an_earlier_releases_run_keeps_only_epochs_of_real_progress():
    losses = iter([1.0, 0.5, 0.499])

    def validate(_):
        return {"validation_loss": next(losses)}

    history = train(network(), epochs=3, validate=validate, patience=2, keeps_small_gains=False)
    assert history.best_epoch == 2


def test_the_average_is_the_bias_corrected_one_of_each_epochs_weights():
    def weights_seen(model, **options):
        seen = []

        def validate(model):
            seen.append(np.array(model.projection.weights[...]))
            return {"validation_loss": 0.0}

        train(model, epochs=3, validate=validate, **options)
        return seen

    plain, averaged = weights_seen(network()), weights_seen(model := network(), average=0.6)
    for count in (1, 2, 3):
        close(averaged[count - 1], np.average(plain[:count], 0, 0.6 ** np.arange(count)[::-1]))
    np.testing.assert_array_equal(model.projection.weights[...], averaged[-1])


def test_row_adagrad_by_hand():
    gradients = np.random.default_rng(0).standard_normal((2, 5, 3), np.float32)
    rule = row_adagrad(0.1)
    state = rule.init(gradients[0])
    for gradient in gradients:
        update, state = rule.update(gradient, state)
    close(update, -0.1 * gradients[1] / np.sqrt((gradients**2).mean(2).sum(0))[:, None])
    assert state.sum_of_squares.size == 5


class Tables(nnx.Module):
    """Reads tables of several widths in every way that a model might."""

    def __init__(self):
        rng = np.random.default_rng(0)
        for name, width in {"once": 1, "twice": 3, "also_whole": 2, "mapped": 2, "idle": 1}.items():
            setattr(self, name, rp.SparseParam(rng.standard_normal((600, width), np.float32)))
        self.layer = rp.FineTunedProjection(700, 4, scheme=rp.li, init_scale=1, rngs=nnx.Rngs(0))

    def __call__(self, x):
        words, ids = x["words"], x["ids"]
        parts = [
            used_rows(self.once, words.distinct)[words.inverse] * words.values[:, None],
            used_rows(self.twice, words.distinct),
            self.twice.lookup(ids),
            used_rows(self.also_whole, words.distinct) + self.also_whole[...].mean(),
            jax.vmap(self.mapped.lookup)(ids),
            self.layer(x["wider"]),
        ]
        return sum(jax.numpy.sin(part).sum() for part in parts)


def tables_objective(model, batch, seed):
    return model(batch.x) * batch.y.mean()


@pytest.mark.parametrize("apart", [True, False], ids=["two optimizers", "one"])
def test_a_lazy_step_is_the_dense_step_for_any_tables_and_inputs(apart):
    ids = np.random.default_rng(0).integers(-3, 620, (64, 5))  # repeats, and some out of range
    inputs = {"words": View(Csr.of(X)), "wider": View(Csr.of(X[::-1])), "ids": ids}
    d, y = {"words": 600, "wider": 700, "ids": 0}, np.linspace(0, 1, 128).reshape(64, 2)
    batch = first_batch(Batches(inputs, y, np.ones(64), d=d, size=16, dropout=0.2, seed=0))
    gradient = nnx.jit(nnx.grad(tables_objective))(Tables(), batch, None)
    expected = jax.tree.map(lambda w, g: w - 0.1 * g, nnx.state(Tables(), nnx.Param), gradient)
    optimizers = SGD, SGD if apart else None
    setup, state = begin(Tables(), tables_objective, *optimizers, steps_per_epoch=1, seed=0)
    after = nnx.state(setup.model(step(setup, state, batch, True)), nnx.Param)
    jax.tree.map(close, after, expected)


def test_divergence_stops_the_run():
    with pytest.raises(rp.InputError, match="diverged"):
        train(network(), optimizer=Optimizer("sgd", 1e30), epochs=3)


def test_dropout_keeps_the_mean_and_differs_by_layer():
    ones, seed = np.ones((200, 200), np.float32), np.uint32([1, 2])
    a, b = (np.asarray(dropout(ones, 0.25, seed, stream)) for stream in (0, 1))
    close([a.mean(), np.mean(a == 0), np.mean((a == 0) & (b == 0))], [1, 0.25, 0.0625], atol=0.015)
    assert dropout(ones, 0.25, None, 0) is ones


def test_batches_hold_every_row_whole_even_a_huge_one():
    rows = random_rows(400, 5000, 0.001).tolil()
    rows[7] = 1
    dense, seen, shapes = rows.toarray(), [], set()
    for batch in Batches(
        View(Csr.of(rows)), np.arange(400), np.ones(400), d=5000, size=8, seed=0
    ).epochs(range(1, 2)):
        x, real = batch.x, batch.x.rows < 8
        np.testing.assert_array_equal(x.todense(), dense[batch.y])
        np.testing.assert_array_equal(x.distinct[x.inverse[real]], x.ids[real])
        seen.extend(batch.y)
        shapes.add((len(x.ids), len(x.distinct)))
    assert sorted(seen) == list(range(400)) != seen
    assert len(shapes) == 2
    assert sum(min(shapes)) < 400  # The other batches do not pay for it.
    joined = np.concatenate([np.asarray(x.todense())[:n] for x, n in in_order(Csr.of(rows), 5000)])
    np.testing.assert_array_equal(joined, dense)


def test_feature_dropout_keeps_the_mean():
    values = np.concatenate([b.x.values for b in batches(dropout=0.6).epochs(range(30))])
    close([values.sum() / X.sum(), np.count_nonzero(values) / X.nnz], [30, 12], rtol=0.04)


def test_feature_dropout_differs_by_epoch_and_by_row():
    ones = Batches(
        View(Csr.of(np.ones((64, 50), "f"))), np.arange(64), Y, d=50, size=64, dropout=0.5, seed=0
    )
    a, b = (np.asarray(x.todense())[np.argsort(y)] > 0 for x, y, _ in ones.epochs(range(1, 3)))
    close([np.mean(a & b), np.mean(a[1:] & a[:-1])], 0.25, atol=0.03)


@pytest.mark.parametrize("logits", [[[2.0], [-1.0]], [[0.0, 2.0], [3.0, 2.0]]])
def test_cross_entropy_weighs_its_rows(logits):
    batch = Batch(np.float32(logits), np.array([1, 0]), np.array([0.5, 1.5]))
    expected = (0.5 * np.log1p(np.exp(-2)) + 1.5 * np.log1p(np.exp(-1))) / 2
    close(cross_entropy(lambda x, _: x, batch, None), expected)


class Counter(nnx.Module):
    def __init__(self):
        self.w, self.seeds = nnx.Param(np.zeros(1, np.float32)), nnx.BatchStat(np.zeros(8, "u4"))


def test_each_step_has_its_own_seed_and_the_rate_decays_by_the_epoch():
    def objective(model, batch, seed):
        model.seeds[...] = jax.numpy.append(model.seeds[...][1:], seed[0])
        return model.w[...].sum()

    plain = Optimizer("sgd", 1.0, decay=0.5, momentum=(0, 0))
    fit(model := Counter(), objective, batches(), optimizer=plain, sparse_optimizer=plain, epochs=2)
    close(model.w[...], -np.sum(0.5 ** (np.arange(8) / 4)))
    assert len(set(model.seeds[...].tolist())) == 8


def test_the_sparse_weights_are_updated_on_their_share_of_the_batches(monkeypatch):
    updates = []

    def note(setup, state, chunk, start, stop, update):
        updates.extend([update] * (stop - start))
        return state

    monkeypatch.setattr(run_state, "take_steps", note)
    train(network(), update_share=0.25, epochs=100)
    assert np.mean(updates) == pytest.approx(0.25, abs=0.07)


def test_steps_in_one_call_equal_single_steps_across_an_oversized_batch():
    rows = X.tolil()
    rows[7] = 1
    source = Batches(View(Csr.of(rows)), Y, np.ones(64), d=600, size=2, dropout=0.1, seed=0)
    (setup, together, *_), (_, singly, *_) = one_step(network(), True), one_step(network(), True)
    chunks = list(source.chunks(range(1)))
    assert {chunk.is_stacked for chunk, _ in chunks} == {True, False}
    for chunk, count in chunks:
        together = take_steps(setup, together, chunk, 0, count, True)
    for batch in source.epochs(range(1)):
        singly = step(setup, singly, batch, True)
    assert together.step == 32
    close(together.loss, singly.loss, rtol=1e-3)


def test_an_equal_network_on_another_fold_compiles_nothing(caplog):
    def fold(rows, seed, like=None):
        inputs = View(Csr.of(X[rows]))
        source = Batches(inputs, Y[rows], Y[rows], d=600, size=16, seed=seed, padded_like=like)
        model = built(rngs=nnx.Rngs(seed))
        fit(model, cross_entropy, source, optimizer=SGD, sparse_optimizer=SGD, epochs=2, seed=seed)
        return source

    first = fold(slice(64), 0)
    with jax.log_compiles():
        fold(slice(20, 60), 1, first)
    assert "Compiling" not in caplog.text


def resnet_and_images():
    model = nnx.eval_shape(lambda: ResidualNetwork((8, 8, 3), 2, depth=8, rngs=nnx.Rngs(0)))
    return model, Batches(np.zeros((64, 8, 8, 3), np.uint8), Y, Y, size=16, seed=0)


def abstract_call(model, source):
    """The arguments of `steps_in_one_call`, with nothing compiled."""
    setups = []

    def first_state(model):
        setup, state = begin(model, cross_entropy, SGD, SGD, steps_per_epoch=4, seed=0)
        setups.append(setup)
        return state

    state = jax.eval_shape(first_state, model)
    return setups[0], state, next(source.chunks(range(1)))[0], 0, 4, True


@pytest.mark.parametrize("is_resnet", [False, True], ids=["sparse", "resnet"])
def test_the_steps_lower_for_cuda_and_tpu_as_a_loop(is_resnet, monkeypatch):
    arguments = abstract_call(*(resnet_and_images() if is_resnet else (network(), batches())))
    if jax.default_backend() == "cpu":  # where a loop would slow a convolution's gradient
        assert steps_in_one_call.eval_shape(*arguments)[1].to_the_end != is_resnet
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    # Other static arguments, so that nothing traced for a CPU is used again.
    setup = arguments[0]._replace(optimizer=Optimizer("sgd"))
    exported = jax.export.export(steps_in_one_call, platforms=["cuda", "tpu"])(
        setup, *arguments[1:]
    )
    assert "stablehlo.while" in exported.mlir_module()
    assert "callback" not in exported.mlir_module()

"""A training step of the paper's network: 1000-3000-3000-1, batch 256, float32."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch

import rp_jax as rp
from experiments.benchmarks import data
from experiments.benchmarks.timing import Row, median
from rp_jax.core.sparse import Csr
from rp_jax.data.batching import Batches
from rp_jax.data.view import View
from rp_jax.pipeline.recipes import recipe_of
from rp_jax.training.loop import fit
from rp_jax.training.objectives import MeanLoss
from rp_jax.training.step import begin, step
from rp_jax.training.tasks import Classes

RECIPE = recipe_of(rp.paper_config(), rows=100_000, d=1_000_000)
OBJECTIVE = MeanLoss(Classes.row_losses)
STEPS = 10


def _batches(X: Any) -> Batches:
    y = np.arange(X.shape[0]) % 2
    return Batches(View(Csr.of(X)), y, np.ones(len(y)), d=X.shape[1], size=256, seed=0)


def _our_steps(X: Any) -> Callable[[], Any]:
    network = RECIPE.architecture.build(X.shape[1:], 1, seed=0)
    optimizers = RECIPE.optimizer, RECIPE.sparse_optimizer
    setup, state = begin(network, OBJECTIVE, *optimizers, steps_per_epoch=100, seed=0)
    ready = jax.device_put(list(itertools.islice(_batches(X).epochs(range(1)), STEPS)))

    def steps() -> Any:
        nonlocal state
        for batch in ready:
            state = step(setup, state, batch, True)
        return state.loss

    return steps


def _torch_steps(X: Any) -> Callable[[], Any]:
    """The same network. Its sparse weights get sparse gradients and no momentum, to be quick."""
    nn, device = torch.nn, "cuda" if jax.default_backend() == "gpu" else "cpu"
    weights = nn.Embedding(X.shape[1], 1, sparse=True, device=device)
    columns = torch.randint(1000, (X.shape[1],), device=device)
    hidden = [(nn.Linear(size, 3000), nn.ReLU(), nn.Dropout(0.5)) for size in (1000, 3000)]
    network = nn.Sequential(nn.BatchNorm1d(1000), *itertools.chain(*hidden), nn.Linear(3000, 1)).to(
        device
    )
    optimizers = (
        torch.optim.SGD(network.parameters(), 0.01, momentum=0.9, weight_decay=1e-5),
        torch.optim.SGD(weights.parameters(), 0.01),
    )
    parts = [X[256 * i : 256 * (i + 1)].tocoo() for i in range(STEPS)]
    ready = [
        [torch.tensor(a, device=device) for a in (x.row.astype(int), x.col, x.data)] for x in parts
    ]
    y = torch.arange(256.0, device=device)[:, None] % 2

    def steps() -> float:
        for rows, ids, values in ready:
            x = torch.zeros(256_000, device=device)
            x = x.index_add(0, 1000 * rows + columns[ids], values * weights(ids)[:, 0])
            loss = nn.functional.binary_cross_entropy_with_logits(network(x.view(256, 1000)), y)
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return loss.item()

    return steps


def training(folder: Path) -> Iterator[Row]:
    X = data.rows(folder, "phishing_urls")
    ours, peer = (median(steps(X), budget=5) / STEPS for steps in (_our_steps, _torch_steps))
    note = f"{6 * 256 * 12e6 / ours / 1e9:,.0f} GFLOP/s"
    yield Row("one step, phishing_urls", ours, "PyTorch", peer, note)

    batches = _batches(X[: 256 * 60])
    optimizers = {"optimizer": RECIPE.optimizer, "sparse_optimizer": RECIPE.sparse_optimizer}
    network = RECIPE.architecture.build(X.shape[1:], 1, seed=0)
    first, second = fit(network, OBJECTIVE, batches, epochs=2, **optimizers).curve
    in_epoch = (second["seconds"] - first["seconds"]) / len(batches)
    yield Row("a step of a real epoch", in_epoch, "our bare step", ours)

    X = data.generated(256 * 60, 3_231_961, 150)
    batches = _batches(X)
    preparing = median(lambda: list(batches.epochs(range(1)))) / len(batches)
    full, empty = (median(_our_steps(rows), budget=5) / STEPS for rows in (X, X[:, :1]))
    yield Row("preparing a batch of url-like rows", preparing, "a step on it", full)
    yield Row("that step", full, "one with no nonzeros to project", empty)

    small, large = (
        median(_our_steps(data.generated(256 * STEPS, d, 116)), budget=5) / STEPS
        for d in (300_000, 30_000_000)
    )
    yield Row("one step at d = 30 million", large, "ours at d = 300,000", small)

"""The ResNet's training step on batches of 128 CIFAR-sized images, alone and side by side."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from flax import nnx

import rp_jax as rp
from experiments.benchmarks.timing import Row, median, once
from rp_jax.data.batching import Batches
from rp_jax.models.resnet import WIDTHS, ResidualNetwork
from rp_jax.pipeline.recipes import recipe_of
from rp_jax.training.objectives import MeanLoss
from rp_jax.training.side_by_side import stacked
from rp_jax.training.step import begin, take_steps
from rp_jax.training.tasks import Classes

DEPTH, STEPS, RUNS = 32, 12, 10
IMAGES = np.random.default_rng(0).standard_normal((128, 32, 32, 3), np.float32)
LABELS = np.arange(128) % 10


def _our_steps(
    steps: int = STEPS, runs: int = 1, size: int = 128, **options: Any
) -> Callable[[], Any]:
    """Steps as the loop takes them: on images that stay on the device, and many in one call."""
    options = {"depth": DEPTH} | options
    networks = [
        ResidualNetwork(IMAGES.shape[1:], 10, **options, rngs=nnx.Rngs(seed))
        for seed in range(runs)
    ]
    config = rp.paper_config("resnet")
    sgd = recipe_of(config, len(IMAGES), IMAGES.shape[1]).optimizer
    setup, state = begin(
        stacked(networks) if runs > 1 else networks[0],
        MeanLoss(Classes.row_losses),
        sgd,
        steps_per_epoch=100,
        seed=0,
        is_side_by_side=runs > 1,
    )
    X, y = np.tile(IMAGES[:size], (steps, 1, 1, 1)), np.tile(LABELS[:size], steps)
    chunks = list(Batches(X, y, np.ones(len(y)), size=size, seed=0).chunks(range(1)))

    def run() -> Any:
        nonlocal state
        for chunk, count in chunks:
            state = take_steps(setup, state, chunk, 0, count, False)
        return state.loss

    return run


def _torch_steps(depth: int = DEPTH) -> Callable[[], Any]:
    nn, device = torch.nn, "cuda" if jax.default_backend() == "gpu" else "cpu"

    def unit(a: int, b: int) -> torch.nn.Module:
        return nn.Sequential(nn.Conv2d(a, b, 3, 1 + (3 < a < b), 1, bias=False), nn.BatchNorm2d(b))

    widths = list(itertools.pairwise([16, *np.repeat(WIDTHS, depth // 6).tolist()]))
    branches = [nn.Sequential(unit(a, b), nn.ReLU(), unit(b, b)) for a, b in widths]
    stem, head = unit(3, 16), nn.Linear(64, 10)
    network = nn.ModuleList([stem, *branches, head]).to(device, memory_format=torch.channels_last)
    sgd = torch.optim.SGD(network.parameters(), 0.1, 0.9, weight_decay=1e-4, nesterov=True)
    images = torch.tensor(IMAGES, device=device).permute(0, 3, 1, 2)
    labels, rng = torch.tensor(LABELS, device=device), np.random.default_rng(0)

    def run() -> float:
        for _ in range(STEPS):
            x = stem(images).relu()
            for place, ((a, b), branch) in enumerate(zip(widths, branches, strict=True), 1):
                y = x if a == b else nn.functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, b - a))
                x = (y + branch(x)).relu() if rng.random() > 0.5 * place / len(widths) else y
            loss = nn.functional.cross_entropy(head(x.mean((2, 3))), labels)
            loss.backward()
            sgd.step()
            sgd.zero_grad()
        return loss.item()

    return run


def _initializing(init: Any) -> float:
    """Compiling included, as it is for a user."""
    jax.clear_caches()
    return once(
        lambda: nnx.state(ResidualNetwork((32, 32, 3), 10, kernel_init=init, rngs=nnx.Rngs(0)))
    )


def _a_step(steps: Callable[[], Any], count: int = STEPS) -> float:
    once(steps)  # `median` would take a first call of this length as it is, compiling included.
    return median(steps, budget=10) / count


def _side_by_side() -> Iterator[Row]:
    """At the paper's depth on an accelerator. A CPU gets a shallow network and a small batch."""
    depth, steps, size = (8, 1, 8) if jax.default_backend() == "cpu" else (110, STEPS, 128)
    together, alone = (
        _a_step(_our_steps(steps, runs, size, depth=depth, augment=True), steps)
        for runs in (RUNS, 1)
    )
    case = f"one step of {RUNS} runs side by side, depth {depth}, batches of {size}"
    yield Row(case, together, "ours, one after another", RUNS * alone)
    if jax.default_backend() == "gpu":
        ours, peer = map(_a_step, (_our_steps(depth=depth), _torch_steps(depth)))
        yield Row(f"one step, depth {depth}", ours, "PyTorch", peer)


def resnet(folder: Path) -> Iterator[Row]:
    ours, whole, peer = map(_a_step, (_our_steps(), _our_steps(drop=0), _torch_steps()))
    yield Row(f"one step, depth {DEPTH}", ours, "PyTorch", peer)
    yield Row(f"one step, depth {DEPTH}", ours, "ours with no block dropped", whole)
    yield from _side_by_side()
    deep = _our_steps(1, depth=110)
    first = once(deep)
    yield Row("the first step, depth 110, compiling included", first, "our next step", once(deep))
    reference = _initializing(jax.nn.initializers.he_normal())
    for name in ("srht", "li", "count_sketch"):
        ours = _initializing(getattr(rp.initializers, name)())
        yield Row(f"initializing depth 110, {name}", ours, "he_normal", reference)

"""`rp.fit` and `rp.Trainer` on a small model of one's own. Compiling is left out."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import optax
import scipy.sparse
from flax import nnx

import rp_jax as rp
from experiments.benchmarks.timing import Row, once

ROWS, EPOCHS = 25_600, 6
LABELS = np.arange(ROWS) % 2
TRAINING = {"loss": optax.softmax_cross_entropy_with_integer_labels, "optimizer": optax.adam(1e-3)}


def _rows(d: int, nonzeros: int = 50) -> Any:
    ids = np.random.default_rng(0).integers(d, size=ROWS * nonzeros)
    pointers = nonzeros * np.arange(ROWS + 1)
    return scipy.sparse.csr_array((np.ones(len(ids), np.float32), ids, pointers), (ROWS, d))


def _model(d: int) -> nnx.Module:
    rngs = nnx.Rngs(0)
    return rp.models.MLP(
        (64, 64, 2), projection=rp.FineTunedProjection(d, 64, rngs=rngs), rngs=rngs
    )


def _epoch_of_fit(X: Any) -> float:
    curve = rp.fit(_model(X.shape[1]), X, LABELS, epochs=EPOCHS, **TRAINING).curve
    return float(np.median(np.diff([epoch["seconds"] for epoch in curve])))


def _epoch_of_own_loop(X: Any) -> float:
    trainer, ends = rp.Trainer(_model(X.shape[1]), **TRAINING), []
    for step, (x, y) in enumerate(rp.batches(X, LABELS, epochs=EPOCHS), 1):
        loss = trainer.step(x, y)
        if step % (ROWS // 128) == 0:
            loss.block_until_ready()
            ends.append(time.perf_counter())
    return float(np.median(np.diff(ends)))


def _whole_fit(X: Any) -> float:
    model = _model(X.shape[1])
    return once(lambda: rp.fit(model, X, LABELS, epochs=2, **TRAINING).best_epoch)


def own_models(folder: Path) -> Iterator[Row]:
    narrow, wide = _rows(10**5), _rows(10**7)
    epoch = _epoch_of_fit(narrow)
    yield Row("an epoch of rp.fit, d = 10⁷", _epoch_of_fit(wide), "ours at d = 10⁵", epoch)
    whole = _whole_fit(wide), "ours at d = 10⁵", _whole_fit(narrow)
    yield Row("two epochs with compiling, d = 10⁷", *whole)
    yield Row("an epoch of one's own loop", _epoch_of_own_loop(narrow), "rp.fit", epoch)
    d = 2 * 10**6
    even = _rows(d)
    uneven = scipy.sparse.vstack([even[:-1], scipy.sparse.csr_array(np.ones((1, d)))]).tocsr()
    case = f"an epoch with one long row, {uneven.nnz / even.nnz:.1f}× the nonzeros"
    yield Row(case, _epoch_of_fit(uneven), "ours without it", _epoch_of_fit(even))

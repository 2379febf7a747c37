"""The jitted path on a GPU, beside PyTorch, whose sparse products are cuSPARSE's."""

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import torch

import rp_jax as rp
from experiments.benchmarks import data
from experiments.benchmarks.timing import Row, median
from rp_jax.projections.schemes import SCHEMES

K, CALLS = 1024, 5


def _timed(function: Callable[[], Any]) -> float:
    """Several calls for each wait, so that the wait's latency is not what is measured."""

    def calls() -> Any:
        for _ in range(CALLS):
            result = function()
        torch.cuda.synchronize()
        return result

    function()  # Compiling can take long enough to pass for a slow call.
    return median(calls, budget=0.1) / CALLS


def _torch_matrix(scheme: str, d: int) -> torch.Tensor:
    """Dense schemes get a Gaussian matrix, the quickest for PyTorch to draw."""
    if scheme in ("gaussian", "achlioptas", "srht"):
        return torch.randn(d, K, device="cuda")
    if scheme == "li":
        counts = torch.poisson(torch.full((d,), K / d**0.5, device="cuda")).int()
    else:
        counts = torch.full((d,), 1 if scheme == "count_sketch" else 4, device="cuda").int()
    indptr = torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
    columns = torch.randint(K, (int(indptr[-1]),), device="cuda", dtype=torch.int32)
    return torch.sparse_csr_tensor(
        indptr, columns, torch.randn(len(columns), device="cuda").sign(), (d, K)
    )


def _torch_project(scheme: str, X: torch.Tensor) -> torch.Tensor:
    return (X @ _torch_matrix(scheme, X.shape[1])).to_dense()


@functools.partial(jax.jit, static_argnums=0)
def _project(scheme: str, key: jax.Array, x: Any) -> jax.Array:
    return SCHEMES[scheme](key, x.shape[1], K)(x)


def gpu(folder: Path) -> Iterator[Row]:
    key = jax.random.key(0)
    for bits in (8, 12, 16, 20, 24):
        x = jax.random.normal(key, (2**26 >> bits, 2**bits))
        ours, copy = (_timed(functools.partial(jax.jit(f), x)) for f in (rp.fwht, lambda x: x + 1))
        yield Row(f"fwht, {len(x)} × {2**bits}", ours, "a device copy", copy)
    for name, scheme in itertools.product(("phishing_urls", "url-like"), SCHEMES):
        X = data.rows(folder, name)
        theirs = torch.sparse_csr_tensor(
            *map(torch.tensor, (X.indptr, X.indices, X.data)), X.shape
        ).cuda()
        ours = _timed(functools.partial(_project, scheme, key, rp.SparseRows.from_scipy(X)))
        yield Row(
            f"{name}, {scheme}",
            ours,
            "PyTorch",
            _timed(functools.partial(_torch_project, scheme, theirs)),
        )
        torch.cuda.empty_cache()
    x, theirs = jax.random.normal(key, (2000, 2**14)), torch.randn(2000, 2**14, device="cuda")
    peer = _timed(functools.partial(_torch_project, "gaussian", theirs))
    for scheme in SCHEMES:
        ours = _timed(functools.partial(_project, scheme, key, x))
        yield Row(f"dense 2000 × {2**14}, {scheme}", ours, "PyTorch's Gaussian", peer)

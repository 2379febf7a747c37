"""`fwht`, `project_tree` and the LIBSVM reader."""

import functools
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import fht_cpu
import jax
import jax.numpy as jnp
import numpy as np
import svmloader
import torch
import xopen
from sklearn.datasets import load_svmlight_file
from trak.projectors import BasicProjector, ProjectionType

import rp_jax as rp
from experiments.benchmarks import data
from experiments.benchmarks.timing import Row, median, once


@jax.jit
def butterfly(x: jax.Array) -> jax.Array:
    for stage in range(x.shape[-1].bit_length() - 1):
        y = x.reshape(-1, 2, 1 << stage)
        x = jnp.stack([y[:, 0] + y[:, 1], y[:, 0] - y[:, 1]], axis=1).reshape(x.shape)
    return x


def fwht(folder: Path) -> Iterator[Row]:
    shapes = [(2**24 >> bits, 2**bits) for bits in (8, 12, 16, 20, 24)] + [
        (2**8,),
        (2**12,),
        (2**16,),
    ]
    for shape in shapes:
        x, case = (
            np.random.default_rng(0).standard_normal(shape, np.float32),
            " × ".join(map(str, shape)),
        )
        ours, copy = median(functools.partial(rp.fwht, x)), median(x.copy, budget=0.3)
        peer = median(functools.partial(fht_cpu.fht, x, inplace=False))
        yield Row(f"host, {case}", ours, "fht-cpu", peer, f"{ours / copy:.1f}× a copy")
        ours, peer = (
            median(functools.partial(f, jnp.asarray(x))) for f in (jax.jit(rp.fwht), butterfly)
        )
        yield Row(f"jit, {case}", ours, "a jitted butterfly", peer, f"{ours / copy:.1f}× a copy")


def tree(folder: Path) -> Iterator[Row]:
    """TRAK's projector holds 100 columns at once, 40 GB here, so it gets a slice."""
    n, k, total, part = 4, 4096, 10**8, 200_000
    projector = BasicProjector(part, k, 0, ProjectionType.rademacher, "cpu", dtype=torch.float32)
    peer = once(lambda: projector.project(torch.ones(n, part), model_id=0)) * total / part
    for scheme, size, how in (
        (rp.sparse_jl, total, ""),
        (rp.achlioptas, 10 * part, ", extrapolated"),
    ):
        leaves = [jnp.ones((n, 1000, size // 4000)) for _ in range(4)]
        jitted = jax.jit(rp.project_tree, static_argnames=("k", "scheme"))
        project = jitted.lower(jax.random.key(0), leaves, k, scheme=scheme).compile()
        ours = median(functools.partial(project, jax.random.key(0), leaves)) * total / size
        note = f"{project.memory_analysis().temp_size_in_bytes / 1e6:.0f} MB of temporaries"
        yield Row(
            f"{n} × 100 M parameters, {scheme.__name__}{how}",
            ours,
            "TRAK, extrapolated",
            peer,
            note,
        )


def reading(folder: Path) -> Iterator[Row]:
    for name in (*data.REAL, "reuters"):
        with tempfile.NamedTemporaryFile(suffix=".svm") as text:
            with xopen.xopen(data.training_file(folder, name), "rb") as packed:
                shutil.copyfileobj(packed, text)
            text.flush()
            ours = median(functools.partial(rp.read_libsvm, text.name))
            note = f"{text.tell() / 1e6 / ours:.0f} MB/s"
            for peer_name, read in (
                ("svmloader", svmloader.load_svmfile),
                ("scikit-learn", load_svmlight_file),
            ):
                yield Row(name, ours, peer_name, median(functools.partial(read, text.name)), note)
                note = ""

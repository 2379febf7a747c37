"""Jittered-Cluttered NORB, of LeCun, Huang and Bottou (2004), shrunk to 32×32 stereo pairs."""

import math
from pathlib import Path

import numpy as np

from rp_jax.core.errors import InputError
from rp_jax.data.dataset import Dataset, Examples
from rp_jax.data.readers.opening import open_decompressed
from rp_jax.data.sets.download import fetch

SIDE = 32
PAIRS_A_FILE = 29_160

_FOLDER = "https://cs.nyu.edu/~yann/data/norb-v1.0"
_PARTS = {"training": ("5x46789", 10), "testing": ("5x01235", 2)}
_DTYPES = {0x1E3D4C55: "u1", 0x1E3D4C54: "<i4"}


def norb(*, path: str, mirror: str) -> Dataset:
    """From the release's files in the folder `path`, however many it has, or else downloaded."""
    parts = []
    for part, (instances, count) in _PARTS.items():
        stem = f"norb-{instances}x9x18x6x2x108x108-{part}"
        if path:
            files = sorted(Path(path).glob(f"{stem}-*-dat.mat*"))
            if not files:
                raise InputError(f"{path}: found no file named {stem}-01-dat.mat.gz")
            x = [_shrunk(file) for file in files]
            y = [_matrix(file.with_name(file.name.replace("-dat.", "-cat."))) for file in files]
        else:
            names = [f"{stem}-{number:02}" for number in range(1, count + 1)]
            x = [fetch(mirror or _FOLDER, f"{name}-dat.mat.gz", _released) for name in names]
            y = [fetch(mirror or _FOLDER, f"{name}-cat.mat.gz", _matrix) for name in names]
        parts.append(Examples.of_images(np.concatenate(x), np.concatenate(y), f"norb ({part})"))
    return Dataset(parts[0], parts[1])


def _matrix(path: Path) -> np.ndarray:
    """Little-endian int32 magic, rank and at least three sizes, then the numbers."""
    with open_decompressed(path) as file:
        magic, rank = np.frombuffer(file.read(8), "<i4").tolist()
        if magic not in _DTYPES or not 1 <= rank <= 4:
            raise InputError(f"{path}: not a NORB matrix file")
        shape = np.frombuffer(file.read(4 * max(3, rank)), "<i4").tolist()[:rank]
        return np.frombuffer(file.read(), _DTYPES[magic], math.prod(shape)).reshape(shape)


def _shrunk(path: Path) -> np.ndarray:
    """`[n, SIDE, SIDE, 2]`. Each pixel is the mean of the area that it covers."""
    pairs = _matrix(path)
    if pairs.ndim != 4 or pairs.shape[2] != pairs.shape[3]:
        raise InputError(f"{path}: expected pairs of square images, got shape {list(pairs.shape)}")
    side = pairs.shape[-1]
    fine = np.repeat(np.eye(side, dtype=np.float32), SIDE, axis=0)
    A = fine.reshape(SIDE, side, side).mean(axis=1)
    blocks = np.array_split(pairs, 1 + len(pairs) // 256)
    small = np.concatenate([np.rint(A @ block @ A.T).astype(np.uint8) for block in blocks])
    return small.transpose(0, 2, 3, 1)


def _released(path: Path) -> np.ndarray:
    if len(pairs := _shrunk(path)) != PAIRS_A_FILE:
        raise InputError(f"{path} has {len(pairs):,} pairs, not {PAIRS_A_FILE:,}")
    return pairs

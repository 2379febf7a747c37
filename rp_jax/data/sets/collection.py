"""webspam and the two KDD Cup 2010 sets, as the LIBSVM collection has them."""

import dataclasses
from pathlib import Path

import numpy as np

from rp_jax.core.errors import InputError
from rp_jax.data.dataset import Dataset, Examples
from rp_jax.data.files import read
from rp_jax.data.sets.download import fetch

_FOLDER = "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/binary"


@dataclasses.dataclass(frozen=True)
class Release:
    """A set's files with their numbers of rows, and its features, from the paper's Table 2."""

    files: dict[str, int]
    features: int


RELEASES = {
    "webspam": Release({"webspam_wc_normalized_trigram.svm.xz": 350_000}, 16_609_143),
    "kdda": Release({"kdda.bz2": 8_407_752, "kdda.t.bz2": 510_302}, 20_216_830),
    "kddb": Release({"kddb.bz2": 19_264_097, "kddb.t.bz2": 748_401}, 29_890_095),
}


def benchmark(name: str, *, path: str, mirror: str) -> Dataset:
    """The KDD sets come split. webspam is split 80/20 at random, the same way in every run.

    Args:
        name: One of `RELEASES`.
        path: A folder with the release's files, compressed or not, or the first of those files.
            If empty, they are downloaded.
        mirror: An address to download them from in place of the release's.
    """
    release = RELEASES[name]
    parts = [
        read(_local(Path(path), file, is_first=not i)) if path else _downloaded(file, rows, mirror)
        for i, (file, rows) in enumerate(release.files.items())
    ]
    for part in parts:
        if (largest := part.X.source.ids.max(initial=0)) > release.features:
            raise InputError(
                f"{part.name} has id {largest}; {name} has {release.features:,} features"
            )
    train, test = parts if len(parts) == 2 else _split(parts[0])
    return Dataset(train, test, release.features + 1)


def _local(path: Path, file: str, *, is_first: bool) -> Path:
    if not path.exists() or (is_first and path.is_file()):
        return path
    folder, stem = path if path.is_dir() else path.parent, Path(file).stem
    names = (folder / f"{stem}{suffix}" for suffix in ("", ".gz", ".xz", ".bz2"))
    return next(filter(Path.is_file, names), folder / file)


def _downloaded(file: str, rows: int, mirror: str) -> Examples:
    def checked(path: Path) -> Examples:
        if len((examples := read(path)).y) != rows:
            raise InputError(f"{path} has {len(examples.y):,} rows, not the paper's {rows:,}")
        return examples.renamed(file)

    return fetch(mirror or _FOLDER, file, checked)


def _split(examples: Examples) -> list[Examples]:
    n = len(examples.y)
    # NumPy promises this legacy generator's stream for good.
    parts = map(np.sort, np.split(np.random.RandomState(0).permutation(n), [n * 4 // 5]))
    return [examples.subset(rows) for rows in parts]

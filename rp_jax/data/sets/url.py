"""The url data set of Ma, Saul, Savage and Voelker (2009): one LIBSVM file a day."""

import re
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from rp_jax.core.errors import InputError
from rp_jax.data.blocks import Block, is_text
from rp_jax.data.cache import cached
from rp_jax.data.dataset import Dataset, Examples
from rp_jax.data.readers.libsvm import parse, stream_libsvm
from rp_jax.data.readers.opening import open_decompressed
from rp_jax.data.sets.download import fetch
from rp_jax.data.view import View

_FOLDER, _ARCHIVE = "http://www.sysnet.ucsd.edu/projects/url", "url_svmlight.tar.gz"

# Table 2 of the paper, whose training set is the first 100 days. Ids count from one.
FEATURES = 3_231_961
ROWS = 1_976_130, 420_000

_DAY = re.compile(r"(?:.*/)?Day(\d+)\.svm(\.gz|\.bz2|\.xz)?")

Day = tuple[int, Iterable[Block]]


def url(*, path: str, mirror: str, train_days: int) -> Dataset:
    """Trains on the days before `train_days` and tests on the rest.

    Args:
        path: The archive or a folder of `DayN.svm` files. If empty, the archive is downloaded.
        mirror: An address to download it from in place of the release's.
        train_days: The paper's split is 100.
    """
    rows, days = _read(Path(path)) if path else fetch(mirror or _FOLDER, _ARCHIVE, _read_release)
    source = path or _ARCHIVE
    if not days.min() < train_days <= days.max():
        raise InputError(
            f"data.train_days={train_days} leaves no training or no test rows: {source} has days "
            f"{days.min()} to {days.max()}"
        )
    early, late = np.split(np.argsort(days, kind="stable"), [int(np.sum(days < train_days))])
    train = rows.subset(early).renamed(f"{source} (training days)")
    return Dataset(train, rows.subset(late).renamed(f"{source} (test days)"), FEATURES + 1)


def _read(path: Path) -> tuple[Examples, np.ndarray]:
    """The rows in the order that they are stored, and the day of each."""
    names = [*path.glob("Day*"), *path.glob("url_svmlight/Day*")]
    files = {int(match[1]): file for file in names if (match := _DAY.fullmatch(file.name))}
    days: Iterator[Day] = ((day, stream_libsvm(files[day])) for day in sorted(files))
    days = days if path.is_dir() else _in_archive(path)
    X, y, *_ = cached([path, *sorted(files.values())], "url", lambda: _checked(days, path))
    return Examples(View(X), y[:, 0], str(path)), y[:, 1].astype(int)


def _checked(days: Iterator[Day], path: Path) -> Iterator[Block]:
    """Blocks whose labels have the day beside them."""
    seen = set()
    for day, blocks in tqdm(days, "Reading", unit="day", leave=False, disable=None):
        if day in seen:
            raise InputError(f"{path}: Day{day}.svm occurs twice")
        seen.add(day)
        for X, y, *_ in blocks:
            if is_text(y):
                raise InputError(f"{path}: day {day} has labels that are not numbers")
            if (largest := X.ids.max(initial=0)) > FEATURES:
                raise InputError(
                    f"{path}: day {day} has id {largest}, but url has {FEATURES:,} features"
                )
            yield Block(X, np.c_[y, np.full(len(y), day)])
    if not seen:
        raise InputError(f"{path}: found no files named Day0.svm, Day1.svm, ...")
    if missing := sorted(set(range(min(seen), max(seen))) - seen):
        raise InputError(f"{path}: Day{missing[0]}.svm is missing")


def _in_archive(path: Path) -> Iterator[Day]:
    """Parses members straight from the archive. Nothing is unpacked, so nothing is misplaced."""
    with open_decompressed(path) as file:
        try:
            with tarfile.open(fileobj=file, mode="r|", bufsize=1 << 20) as archive:
                for member in archive:
                    if member.isfile() and (match := _DAY.fullmatch(member.name)):
                        text = archive.extractfile(member)
                        assert text is not None
                        yield int(match[1]), list(parse(text, f"{path}/{member.name}"))
        except tarfile.TarError as error:
            raise InputError(f"{path}: not a whole tar archive ({error})") from None
        file.read()  # gzip's checksum comes last


def _read_release(path: Path) -> tuple[Examples, np.ndarray]:
    examples, days = _read(path)
    if (rows := (np.sum(days < 100), np.sum(days >= 100))) != ROWS:
        raise InputError(
            f"{path} has {rows[0]:,} training and {rows[1]:,} test rows, not the paper's "
            f"{ROWS[0]:,} and {ROWS[1]:,}"
        )
    return examples, days

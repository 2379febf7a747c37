"""The url data set of Ma, Saul, Savage and Voelker (2009): one LIBSVM file a day."""

import re
import tarfile
from pathlib import Path

import xopen
from tqdm.auto import tqdm

from rp_jax.data.dataset import Dataset, Examples
from rp_jax.data.download import fetch
from rp_jax.data.libsvm import Block, joined, parse, reading, stream_libsvm
from rp_jax.errors import InputError

_FOLDER, _ARCHIVE = "http://www.sysnet.ucsd.edu/projects/url", "url_svmlight.tar.gz"

# Table 2 of the paper, whose training set is the first 100 days. Ids count from one.
FEATURES = 3_231_961
ROWS = 1_976_130, 420_000

_DAY = re.compile(r"(?:.*/)?Day(\d+)\.svm(\.gz|\.bz2|\.xz)?")

Days = dict[int, list[Block]]


def url(*, path: str, mirror: str, train_days: int) -> Dataset:
    """Trains on the days before `train_days` and tests on the rest.

    Args:
        path: The archive or a folder of `DayN.svm` files. If empty, the archive is downloaded.
        mirror: An address to download it from in place of the release's.
        train_days: The paper's split is 100.
    """
    days = _read(Path(path)) if path else fetch(mirror or _FOLDER, _ARCHIVE, _read_release)
    source = path or _ARCHIVE
    if not min(days) < train_days <= max(days):
        raise InputError(
            f"data.train_days={train_days} leaves no training or no test rows: {source} has days "
            f"{min(days)} to {max(days)}"
        )

    def examples(name: str, chosen: list[int]) -> Examples:
        blocks = [block for day in sorted(chosen) for block in days.pop(day)]
        return Examples(*joined(blocks), f"{source} ({name} days)")

    train = examples("training", [day for day in days if day < train_days])
    return Dataset(train, examples("test", list(days)), FEATURES + 1)


def _read(path: Path) -> Days:
    days = _read_folder(path) if path.is_dir() else _read_archive(path)
    if not days:
        raise InputError(f"{path}: found no files named Day0.svm, Day1.svm, ...")
    if missing := sorted(set(range(min(days), max(days))) - set(days)):
        raise InputError(f"{path}: Day{missing[0]}.svm is missing")
    for day, blocks in days.items():
        if (largest := max(X.ids.max(initial=0) for X, _ in blocks)) > FEATURES:
            raise InputError(
                f"{path}: day {day} has id {largest}, but url has {FEATURES:,} features"
            )
    return days


def _read_folder(folder: Path) -> Days:
    names = [*folder.glob("Day*"), *folder.glob("url_svmlight/Day*")]
    files = {int(match[1]): file for file in names if (match := _DAY.fullmatch(file.name))}
    progress = tqdm(files.items(), "Reading", unit="day", leave=False, disable=None)
    return {day: list(stream_libsvm(file)) for day, file in progress}


def _read_archive(path: Path) -> Days:
    """Parses members straight from the archive. Nothing is unpacked, so nothing is misplaced."""
    days = {}
    with reading(str(path)), xopen.xopen(path, "rb", threads=0) as file:
        try:
            with tarfile.open(fileobj=file, mode="r|") as archive:
                for member in tqdm(archive, "Reading", unit="day", leave=False, disable=None):
                    if member.isfile() and (match := _DAY.fullmatch(member.name)):
                        text = archive.extractfile(member)
                        assert text is not None
                        days[int(match[1])] = list(parse(text, f"{path}/{member.name}"))
        except tarfile.TarError as error:
            raise InputError(f"{path}: not a whole tar archive ({error})") from None
        file.read()  # gzip's checksum comes last
    return days


def _read_release(path: Path) -> Days:
    days = _read(path)
    counts = [(day < 100, X.n) for day, blocks in days.items() for X, _ in blocks]
    rows = tuple(sum(n for early, n in counts if early == part) for part in (True, False))
    if rows != ROWS:
        raise InputError(
            f"{path} has {rows[0]:,} training and {rows[1]:,} test rows, not the paper's "
            f"{ROWS[0]:,} and {ROWS[1]:,}"
        )
    return days

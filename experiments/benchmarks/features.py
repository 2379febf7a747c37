"""Featurizing text beside scikit-learn's `HashingVectorizer`, for the same n-grams."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import HashingVectorizer

from experiments.benchmarks.timing import Row, median
from rp_jax.data.features import Column, Schema, featurize_frame

_COUNTS = {"n_features": 2**30, "norm": None, "alternate_sign": False, "dtype": np.float32}
_PEERS = {
    "words": HashingVectorizer(token_pattern=r"\w+(?:'\w+)*|\S", ngram_range=(1, 2), **_COUNTS),
    "characters": HashingVectorizer(analyzer="char_wb", ngram_range=(2, 5), **_COUNTS),
}


def _made_up_texts(letters: str, n: int = 20_000) -> list[str]:
    """Sentences of 20 words, drawn by Zipf's law from 30,000."""
    random = np.random.default_rng(0)
    words = np.array(
        ["".join(random.choice(list(letters), size)) for size in random.integers(2, 10, 30_000)]
    )
    return [" ".join(row) for row in words[random.zipf(1.2, (n, 20)) % len(words)]]


def _corpora(folder: Path) -> Iterator[tuple[str, list[str]]]:
    """Made-up text in two scripts, and the column "text" of each NAME/train.csv* in `folder`."""
    yield "made-up Latin", _made_up_texts("abcdefghijklmnopqrstuvwxyz")
    yield "made-up Cyrillic", _made_up_texts("абвгдежзиклмнопрстуфхцчшыэюя")
    for path in sorted(folder.glob("*/train.csv*")):
        table = pd.read_csv(path, dtype=str, keep_default_na=False)
        if "text" in table:
            yield path.parent.name, table["text"].tolist()


def _compare(name: str, texts: list[str], parts: tuple[str, ...]) -> Row:
    schema = Schema((Column("text", parts),))
    ours = median(lambda: featurize_frame(texts, schema))
    peer = median(lambda: [_PEERS[part].transform(texts) for part in parts])
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    case = f"N-grams of {' and '.join(parts)}: {name}, {len(texts):,} rows"
    return Row(case, ours, "HashingVectorizer", peer, f"{megabytes / ours:.0f} MB/s; target 10×")


def features(folder: Path) -> Iterator[Row]:
    """Both sides start from a list of Python strings and end with sparse rows of counts."""
    for name, texts in _corpora(folder):
        yield _compare(name, texts, ("words", "characters"))
        yield _compare(name, texts, ("words",))

"""Compares the scanner with a slow, obvious parser on mutated text: fuzz_libsvm.py ROUNDS"""

import collections
import contextlib
import io
import itertools
import random
import re
import sys

import numpy as np

from rp_jax.core.errors import InputError
from rp_jax.data.readers import libsvm, scanner
from rp_jax.data.readers.options import Request

NUMBER = rb"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
PIECES = [*(bytes([c]) for c in b"0123456789  ::..-+eE#\n\n\r\t,\0\xff\xc2q?"), b"qid:", b"9" * 18]
CLEAN = b"1 1:0.5 3:2 7:-1.25\n-1 qid:3 9:1e-3 2:0 # note\r\n+1\n\n0 4:.5 5:5.\n"


def plainly(text):
    """Each row's first field, label and entries, and the number of the first bad line or None."""
    rows = []
    for number, line in enumerate(re.split(rb"\r\n|\r|\n", text), 1):
        if not (tokens := re.findall(rb"[^ \t]+", line.partition(b"#")[0])):
            continue
        field = b"" if re.match(rb"\+?\d+:|qid:", tokens[0]) else tokens.pop(0)
        label = float(field) if re.fullmatch(NUMBER, field) else np.inf
        entries = [t for t in tokens if not re.fullmatch(b"qid:" + NUMBER, t)]
        pairs = [re.fullmatch(rb"\+?(\d+):(" + NUMBER + b")", t) for t in entries]
        if not all(pairs):
            return rows, number
        sums = collections.defaultdict(float)
        with np.errstate(over="ignore"):
            for pair in pairs:
                sums[int(pair[1])] += float(np.float32(float(pair[2])))
            row = {feature: np.float32(total) for feature, total in sums.items()}
        if max(row, default=0) >= 2**63 or not np.isfinite(list(row.values())).all():
            return rows, number
        rows.append((field, abs(label) < np.inf, sorted(x for x in row.items() if x[1])))
    return rows, None


def scanned(text):
    chunk = scanner.scan(text + b"\n")
    entries = list(zip(chunk.X.ids.tolist(), chunk.X.values, strict=True))
    rows = [entries[start:stop] for start, stop in itertools.pairwise(chunk.X.indptr)]
    found = list(zip(chunk.fields(slice(None)), np.isfinite(chunk.numbers), rows, strict=True))
    return found, chunk.lines + 1 if chunk.fault else None


def read_or_refuse(text):
    """Any error but an `InputError` fails the run."""
    for request in (Request(need_labels=False), Request(whole=True)):
        with contextlib.suppress(InputError):
            list(libsvm.parse(io.BytesIO(text), "", request))


if __name__ == "__main__":
    rng = random.Random(0)
    for _ in range(int(sys.argv[1])):
        text = rng.choice([CLEAN, CLEAN, b"1\n" * 9, b"1" + b" 1:1" * 9, b""])
        for _ in range(rng.randint(1, 4)):
            at = rng.randint(0, len(text))
            text = text[:at] + rng.choice(PIECES) + text[at + rng.choice([0, 0, 1, 3, 99]) :]
        assert scanned(text) == plainly(text), text
        if rng.random() < 0.1:
            read_or_refuse(text)

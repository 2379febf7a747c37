"""Compares the scanner with a slow, obvious parser on mutated text: fuzz_libsvm.py ROUNDS"""

import io
import random
import re
import sys

import numpy as np

from rp_jax.core.errors import InputError
from rp_jax.data.readers import libsvm

NUMBER = rb"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
PIECES = [*(bytes([c]) for c in b"0123456789  ::..-+eE#\n\n\r\t,\0\xff\xc2q?"), b"qid:", b"9" * 18]
CLEAN = b"1 1:0.5 3:2 7:-1.25\n-1 qid:3 9:1e-3 2:0 # note\r\n+1\n\n0 4:.5 5:5.\n"


def plainly(text):
    """The rows, or the number of the first bad line."""
    rows = []
    for number, line in enumerate(re.split(rb"\r\n|\r|\n", text), 1):
        if not (tokens := re.findall(rb"[^ \t]+", line.partition(b"#")[0])):
            continue
        entries = [t for t in tokens[1:] if not re.fullmatch(b"qid:" + NUMBER, t)]
        pairs = [re.fullmatch(rb"\+?(\d+):(" + NUMBER + b")", t) for t in entries]
        if not re.fullmatch(NUMBER, tokens[0]) or not all(pairs):
            return number
        with np.errstate(over="ignore"):
            row = {int(m[1]): np.float32(float(m[2])) for m in pairs}
        finite = np.isfinite([float(tokens[0]), *row.values()]).all()
        if len(row) < len(pairs) or max(row, default=0) >= 2**63 or not finite:
            return number
        rows.append(sorted((feature, value) for feature, value in row.items() if value))
    return rows


def ours(text):
    try:
        X, _ = libsvm.joined(list(libsvm.parse(io.BytesIO(text), "", eager=True)))
    except InputError as error:
        return int(str(error).split(":")[1]) if "no rows" not in str(error) else []
    entries = list(zip(X.ids.tolist(), X.values, strict=True))
    return [entries[X.indptr[i] : X.indptr[i + 1]] for i in range(X.n)]


if __name__ == "__main__":
    rng = random.Random(0)
    for _ in range(int(sys.argv[1])):
        text = rng.choice([CLEAN, CLEAN, b"1\n" * 9, b"1" + b" 1:1" * 9, b""])
        for _ in range(rng.randint(1, 4)):
            at = rng.randint(0, len(text))
            text = text[:at] + rng.choice(PIECES) + text[at + rng.choice([0, 0, 1, 3, 99]) :]
        assert ours(text) == plainly(text), text

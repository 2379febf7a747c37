"""Small data and shortcuts that several test files share."""

import contextlib
import http.server
import resource
import subprocess
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.sparse

import rp_jax as rp
from rp_jax import cli

CONFIG_FILES = sorted(Path(__file__).parent.parent.glob("configs/[a-z]*.py"))
KEY = jax.random.key(0)

QUICK = {"projection.dim": 32, "model.hidden": (16,), "train.epochs": 4, "verbose": False}
QUICK_FLAGS = [f"--config.{name}={value}" for name, value in QUICK.items()]


def quick_config(**changes):
    # Not at the top: the projections' tests need no flax.nnx.
    from rp_jax.pipeline.config import updated

    changes = {name.replace("__", "."): value for name, value in changes.items()}
    return updated(rp.default_config(), QUICK | changes)


def random_rows(n, d, density=0.1, seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, d)) * (rng.random((n, d)) < density)
    return scipy.sparse.csr_matrix(X.astype(dtype))


def documents(n, classes=2, d=600, seed=0):
    """Bags of 12 words. Three of them, on average, come from the 20 that belong to the class."""
    rng = np.random.default_rng(seed)
    y = np.arange(n) % classes
    topical = 20 * y[:, None] + rng.integers(1, 21, (n, 12))
    ids = np.where(rng.random((n, 12)) < 0.25, topical, rng.integers(100, d, (n, 12)))
    rows = np.repeat(np.arange(n), 12)
    return scipy.sparse.csr_matrix((np.ones(12 * n, np.float32), (rows, ids.ravel())), (n, d)), y


def libsvm_text(X, y=None, offset=0):
    lines = []
    for i, row in enumerate(X):
        entries = [f"{offset + int(j)}:{v:.9g}" for j, v in zip(row.indices, row.data, strict=True)]
        lines.append(" ".join(entries if y is None else [str(y[i]), *entries]))
    return "\n".join(lines) + "\n"


@contextlib.contextmanager
def serving(body, sent=None, status=200):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            content = body(self.path) if callable(body) else body
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[:sent])

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def files_limited_to(size):
    """As a full disk, it makes a write fail half way."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def rp_jax(*arguments):
    cli.main([str(argument) for argument in arguments])


def refused(*arguments):
    """The one line with which a command stops."""
    with pytest.raises(SystemExit) as stop:
        rp_jax(*arguments)
    assert isinstance(stop.value.code, str)
    assert "\n" not in stop.value.code
    return stop.value.code


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=280, **options)


def answers_line_by_line(workdir, lines):
    """The rows that `predict -` writes when each line is sent only after the last was answered."""
    command = [sys.executable, "-m", "rp_jax.cli", "predict", str(workdir), "-"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, encoding="utf-8") as process:
        (deadline := threading.Timer(60, process.kill)).start()
        answers = []
        for line in lines:
            process.stdin.write(line)
            process.stdin.flush()
            if not answers:
                process.stdout.readline()  # the header
            answers.append(process.stdout.readline())
        deadline.cancel()
    assert process.returncode == 0
    return answers

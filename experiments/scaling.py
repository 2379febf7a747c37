"""Time and peak memory of training on generated text files with the shapes of the paper's sets.

python -m experiments.scaling FOLDER [--only url kddb webspam rows]

FOLDER needs 40 GB. Memory is what is resident less the file-backed pages, which the system can
take back. Linux only.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from experiments.benchmarks.data import SHAPES, generated
from rp_jax.cpu.runtime import cpu_kernel, parallel_map
from rp_jax.data.sets import url
from rp_jax.data.sets.collection import RELEASES

_STEADY_STEPS = 600


@cpu_kernel
def _text(indptr: np.ndarray, ids: np.ndarray, y: np.ndarray, value: np.ndarray) -> np.ndarray:
    out, end = np.empty(len(ids) * (10 + len(value)) + 2 * len(y), np.uint8), 0
    for row in range(len(y)):
        out[end] = ord("0") + y[row]
        end += 1
        for feature in ids[indptr[row] : indptr[row + 1]]:
            out[end], digits = ord(" "), int(np.log10(feature + 1.5)) + 1
            feature += 1
            for place in range(digits):
                out[end + digits - place], feature = ord("0") + feature % 10, feature // 10
            end += digits + 1
            for byte in value:
                out[end] = byte
                end += 1
        out[end] = ord("\n")
        end += 1
    return out[:end]


def write(path: Path, n: int, name: str, value: str = "1", seed: int = 0) -> None:
    """Rows like those of `name`. A linear model with noise gives their labels."""
    _, d, nonzeros = SHAPES[f"{name}-like"]
    draws = nonzeros
    for _ in range(3):  # Some of a row's draws repeat an id.
        draws *= nonzeros * 500 / generated(500, d, draws).nnz
    step, suffix = 2_000_000 // nonzeros, np.frombuffer(f":{value}".encode(), np.uint8)

    def block(start: int) -> np.ndarray:
        X = generated(min(step, n - start), d, draws, seed * n + start)
        score = np.add.reduceat(np.sin(X.indices.astype(np.float32)), X.indptr[:-1])
        noise = np.random.default_rng(start).normal(0, 0.2 * score.std(), len(score))
        return _text(X.indptr, X.indices, (score + noise > np.median(score)).astype(int), suffix)

    with path.open("wb") as file:
        for start in range(0, n, 4 * step):
            for text in parallel_map(block, range(start, min(n, start + 4 * step), step)):
                file.write(text.data)


def measure(title: str, folder: Path, *arguments: object, steps: int = 0) -> None:
    """Runs `python -m ARGUMENTS` from an empty cache; if `steps`, stops it after that many."""
    size = sum(file.stat().st_size for file in folder.iterdir())
    workdir, peak, started = folder / "run", 0, time.time()
    command = [sys.executable, "-m", *map(str, arguments), f"--workdir={workdir}"]
    environment = os.environ | {"RP_JAX_DATA": str(folder / "cache")}
    process = subprocess.Popen(command, env=environment, stdout=sys.stderr)
    watched, board, points = psutil.Process(process.pid), None, []
    while process.poll() is None:
        memory = watched.memory_info()
        peak = max(peak, memory.rss - memory.shared)
        board = board or next(
            (EventAccumulator(str(p)) for p in workdir.glob("tensorboard/*")), None
        )
        if board and "batch_loss" in board.Reload().Tags()["scalars"]:
            points = board.Scalars("batch_loss")
        if steps and points and points[-1].step >= steps:
            process.terminate()
            process.wait()
        time.sleep(0.1)
    if process.returncode != (143 if steps else 0):
        sys.exit(f"error: {title} ended with status {process.returncode}")
    total, read = time.time() - started, (workdir / "config.json").stat().st_mtime - started
    first, last = points[0], points[-1]
    step = (last.wall_time - first.wall_time) / (last.step - first.step)
    before = board.FirstEventTimestamp() - started - read
    print(
        f"| {title} | {size / 1e9:.1f} GB | {read:.0f} s | {before:.0f} s | {1000 * step:.1f} ms | "
        f"{total:.0f} s | {peak / 1e9:.2f} GB |",
        flush=True,
    )


def _config(name: str, folder: Path) -> tuple[str, ...]:
    return "rp_jax.main", f"--config=configs/{name}.py", f"--config.data.path={folder}"


def url_like(folder: Path) -> None:
    counts = [*np.diff(np.linspace(0, url.ROWS[0], 101, dtype=int)), *[url.ROWS[1] // 21] * 21]
    for day, n in enumerate(counts):
        write(folder / f"Day{day}.svm", int(n), "url", seed=day)
    measure(
        "url, one epoch", folder, *_config("url_countsketch", folder), "--config.train.epochs=1"
    )


def _release(name: str, config: str, value: str, folder: Path) -> None:
    for seed, (file, n) in enumerate(RELEASES[name].files.items()):
        write(folder / Path(file).stem, n, name, value, 100 * seed)
    measure(f"{name}, {_STEADY_STEPS} steps", folder, *_config(config, folder), steps=_STEADY_STEPS)


def own_file(n: int, folder: Path) -> None:
    write(folder / "train.svm", n, "url")
    measure(f"`rp-jax train`, {n:,} rows", folder, "rp_jax.cli", "train", folder / "train.svm")


CASES = {
    "url": [url_like],
    "kddb": [lambda folder: _release("kddb", "kddb_srht", "1", folder)],
    "webspam": [lambda folder: _release("webspam", "webspam_countsketch", "0.0163865", folder)],
    "rows": [lambda folder, n=n: own_file(n, folder) for n in (100_000, 1_000_000)],
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    print("| Run | Text | Reading | Before the first step | A step | In all | Peak memory |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for case in (case for name in arguments.only for case in CASES[name]):
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            case(Path(folder))


if __name__ == "__main__":
    main()

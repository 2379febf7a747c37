"""Kills a training command at random moments, and checks that it ends as if it had not been.

python -m tests.kill_runs [KILLS]
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.support import documents, libsvm_text

FIELDS = "pretrain.epochs=2", "train.epochs=4", "train.patience=0", "verbose=False"


def attempt(folder, workdir, seconds=None):
    """Whether the command finished in time."""
    command = [sys.executable, "-m", "rp_jax.cli", "train", folder / "rows.svm"]
    command += ["--workdir", folder / workdir, *(f"--config.{field}" for field in FIELDS)]
    environment = os.environ | {"RP_JAX_DATA": str(folder / f"{workdir}-cache")}
    try:
        subprocess.run(command, env=environment, timeout=seconds, check=True)  # SIGKILL on timeout
    except subprocess.TimeoutExpired:
        return False
    return True


def main(kills=20):
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("rows.svm").write_text(libsvm_text(*documents(90_000)))
        started = time.perf_counter()
        attempt(folder, "whole")
        seconds, rng, killed, run = time.perf_counter() - started, random.Random(0), 0, 0
        while killed < kills:
            run += 1
            while not attempt(folder, f"run{run}", rng.uniform(0.1, 0.7) * seconds):
                killed += 1
                stages = sorted(p.name for p in folder.glob(f"run{run}/checkpoints/*"))
                print(f"Kill {killed}, with checkpoints of {', '.join(stages) or 'nothing'}")
            whole, resumed = (np.load(folder / w / "model.npz") for w in ("whole", f"run{run}"))
            np.testing.assert_equal(dict(resumed), dict(whole))
        print(f"After {killed} kills, all {run} runs ended with the same bits.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

"""Kills a training command at random moments, and checks that it ends as if it had not been.

python -m tests.kill_runs [KILLS [--config.FIELD=VALUE ...]]

It trains the default network. Add --config.pretrain.epochs=2 for the paper's layer and its RBMs.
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

FIELDS = "train.epochs=4", "train.patience=0", "verbose=False"


def attempt(folder, workdir, flags, seconds=None):
    """Whether the command finished in time."""
    command = [sys.executable, "-m", "rp_jax.cli", "train", folder / "rows.svm"]
    command += ["--workdir", folder / workdir, *(f"--config.{field}" for field in FIELDS), *flags]
    environment = os.environ | {"RP_JAX_DATA": str(folder / f"{workdir}-cache")}
    environment["XDG_CACHE_HOME"] = environment["RP_JAX_DATA"]
    try:
        subprocess.run(command, env=environment, timeout=seconds, check=True)  # SIGKILL on timeout
    except subprocess.TimeoutExpired:
        return False
    return True


def main(kills=20, *flags):
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("rows.svm").write_text(libsvm_text(*documents(90_000)))
        started = time.perf_counter()
        attempt(folder, "whole", flags)
        seconds, rng, killed, run = time.perf_counter() - started, random.Random(0), 0, 0
        while killed < int(kills):
            run += 1
            while not attempt(folder, f"run{run}", flags, rng.uniform(0.1, 0.7) * seconds):
                killed += 1
                stages = sorted(p.name for p in folder.glob(f"run{run}/checkpoints/*"))
                print(f"Kill {killed}, with checkpoints of {', '.join(stages) or 'nothing'}")
            whole, resumed = (np.load(folder / w / "model.npz") for w in ("whole", f"run{run}"))
            np.testing.assert_equal(dict(resumed), dict(whole))
        print(f"After {killed} kills, all {run} runs ended with the same bits.")


if __name__ == "__main__":
    main(*sys.argv[1:])

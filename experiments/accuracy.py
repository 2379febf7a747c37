"""Test error of `rp-jax train` on several data sets, and what each part of its recipe is worth.

python -m experiments.accuracy FOLDER            the defaults, three seeds, timed as commands
python -m experiments.accuracy FOLDER --ablate   one seed for each part left out

FOLDER holds NAME/train.svm* and NAME/test.svm* for each data set.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ABLATIONS = {
    "defaults": [],
    "fixed projection, k = 1000": ["projection.mode=fixed", "projection.dim=1000"],
    "initial weights at full size": ["projection.init_scale=1"],
    "no feature weights for the network": ["features.weighting=plain"],
    "with BatchNorm": ["projection.batch_norm=True"],
    "no refit on all rows": ["train.refit=False"],
    "SGD in place of Adagrad": ["projection.optimizer=sgd"],
    "one nonzero a feature": ["projection.nonzeros=1"],
    "no feature dropout": ["features.dropout=0"],
}


def train(data: Path, fields: list[str]) -> dict[str, float]:
    files = next(data.glob("train.svm*")), "--test", next(data.glob("test.svm*"))
    flags = [f"--config.{field}" for field in ("verbose=False", *fields)]
    with tempfile.TemporaryDirectory() as workdir:
        started = time.perf_counter()
        command = [
            sys.executable,
            "-m",
            "rp_jax.cli",
            "train",
            *files,
            "--workdir",
            workdir,
            *flags,
        ]
        subprocess.run(command, check=True)
        seconds = time.perf_counter() - started
        return json.loads(Path(workdir, "results.json").read_text()) | {"seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--ablate", action="store_true")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="default: every data set")
    arguments = parser.parse_args()
    names = arguments.only or sorted(f.parent.name for f in arguments.folder.glob("*/train.svm*"))
    sets = [arguments.folder / name for name in names]
    if arguments.ablate:
        print(
            f"| Error (%): model / network alone | {' | '.join(names)} |\n|---|{'--:|' * len(sets)}"
        )
        for title, fields in ABLATIONS.items():
            runs = (train(data, fields) for data in sets)
            cells = (
                f"{100 * r['test_error']:.2f} / {100 * r['network_test_error']:.2f}" for r in runs
            )
            print(f"| {title} | {' | '.join(cells)} |", flush=True)
        return
    print("| Error (%) | Model | Its seeds | Network alone | Linear baseline | Slowest run |")
    print("|---|--:|--:|--:|--:|--:|")
    for data in sets:
        runs = [train(data, [f"seed={seed}"]) for seed in range(3)]
        errors = [
            [100 * r[f"{part}test_error"] for r in runs] for part in ("", "network_", "baseline_")
        ]
        model, network, baseline = (f"{np.mean(e):.2f}" for e in errors)
        seeds, slowest = ", ".join(f"{e:.2f}" for e in errors[0]), max(r["seconds"] for r in runs)
        print(
            f"| {data.name} | {model} | {seeds} | {network} | {baseline} | {slowest:.0f} s |",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""How `rp-jax train` does on real data beside its peers, and what each part of it is worth.

python -m experiments.accuracy FOLDER            the defaults, three seeds, on the test files
python -m experiments.accuracy FOLDER --ablate   one seed for each part left out, on validation rows

Below FOLDER, each set has a folder NAME with its train.* and test.* files. docs/accuracy.md says
where the sets come from, and how the peers' scores were measured.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xopen


class Peer(NamedTuple):
    """The best of the peers that were tried on a set. `metric` is "error" or "loss"."""

    metric: str
    score: float
    name: str


PEERS = {
    "sms": Peer("loss", 0.0438, "linear"),
    "banking77": Peer("error", 0.0880, "linear"),
    "goemotions": Peer("loss", 0.0934, "linear"),
    "amazon": Peer("loss", 0.1293, "CatBoost"),
    "chess": Peer("error", 0.1283, "LightGBM"),
    "movielens": Peer("loss", 0.7773, "linear on pairs"),
    "tox21": Peer("loss", 0.2304, "random forest"),
    "lipo": Peer("loss", 0.4015, "ridge"),
    "imdb": Peer("error", 0.0853, "linear SVM"),
    "phishing_urls": Peer("error", 0.0299, "linear SVM"),
    "reuters": Peer("error", 0.0258, "linear SVM"),
}

ABLATIONS = {
    "no skip connection": ["model.skip=0"],
    "no averaging of weights": ["train.average=0"],
    "no pooling of pairs": ["projection.pairs=0"],
    "no label counts": ["features.label_counts=False"],
    "the paper's sparse layer": ["projection.nonzeros=4"],
}


def file_of(folder: Path, name: str, part: str) -> Path | None:
    files = folder.glob(f"**/{name}/{part}.*")
    return next((file for file in files if not file.name.endswith(".npy")), None)


def train(folder: Path, name: str, fields: list[str], *, test: bool) -> dict[str, Any]:
    """The results of one whole command, with its time and the size of its model."""
    file = file_of(folder, name, "train")
    options = ["--test", file_of(folder, name, "test")] if test else []
    if name == "goemotions":  # Every column after the text is a label.
        with xopen.xopen(file) as table:
            options += ["--label", *table.readline().strip().split(",")[1:]]
    options += [f"--config.{field}" for field in ("verbose=False", *fields)]
    with tempfile.TemporaryDirectory() as workdir:
        command = [sys.executable, "-m", "rp_jax.cli", "train", file, "--workdir", workdir]
        started = time.perf_counter()
        subprocess.run([*command, *options], check=True)
        seconds, size = time.perf_counter() - started, Path(workdir, "model.npz").stat().st_size
        results = json.loads(Path(workdir, "results.json").read_text())
    numbers = {field: value for field, value in results.items() if isinstance(value, int | float)}
    return numbers | {"seconds": seconds, "model_bytes": size}


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def compare(folder: Path, names: list[str], seeds: int) -> dict[str, Any]:
    print_row("Set", "Score", "rp_jax", "Best peer", "Ratio", "Network ÷ baseline", "Command")
    print("|---|---|--:|--:|--:|--:|--:|")
    recorded, ratios = {}, []
    for name in names:
        runs = [train(folder, name, [f"seed={seed}"], test=True) for seed in range(seeds)]
        mean = {field: np.mean([run[field] for run in runs]) for field in runs[0]}
        peer, recorded[name] = PEERS[name], runs
        score, form = mean[f"test_{peer.metric}"], ".2%" if peer.metric == "error" else ".4f"
        ratios.append((score / peer.score, mean["network_test_loss"] / mean["baseline_test_loss"]))
        metric = "squared error" if "test_rmse" in mean else peer.metric.replace("loss", "log loss")
        scores = format(score, form), f"{peer.score:{form}}, {peer.name}"
        seconds = np.median([run["seconds"] for run in runs])
        print_row(name, metric, *scores, *(f"{x:.3f}" for x in ratios[-1]), f"{seconds:.0f} s")
    overall = np.exp(np.log(ratios).mean(axis=0))
    print_row("Geometric mean", "", "", "", *(f"{x:.3f}" for x in overall), "")
    return recorded


def ablate(folder: Path, names: list[str]) -> dict[str, Any]:
    print_row("Validation loss ÷ the defaults': model, network", *ABLATIONS)
    print(f"|---|{'--:|' * len(ABLATIONS)}")
    recorded, losses = {}, ("validation_loss", "network_validation_loss")
    for name in names:
        changes = {"defaults": []} | ABLATIONS
        runs = {title: train(folder, name, fields, test=False) for title, fields in changes.items()}
        ratios = ([runs[title][x] / runs["defaults"][x] for x in losses] for title in ABLATIONS)
        print_row(name, *(f"{model:.2f}, {network:.2f}" for model, network in ratios))
        recorded[name] = runs
    return recorded


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--ablate", action="store_true")
    parser.add_argument("--only", nargs="+", choices=PEERS, metavar="NAME", help="default: all")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--record", type=Path, metavar="FILE.json", help="for every run's metrics")
    given = parser.parse_args()
    names = given.only or list(PEERS)
    if missing := [name for name in names if not file_of(given.folder, name, "train")]:
        parser.error(f"{given.folder} has no {missing[0]}/train.*; name the others with --only")
    runs = (
        ablate(given.folder, names) if given.ablate else compare(given.folder, names, given.seeds)
    )
    if given.record:
        given.record.write_text(json.dumps(runs, indent=1) + "\n")


if __name__ == "__main__":
    main()

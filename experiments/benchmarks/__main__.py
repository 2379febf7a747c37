"""Times rp_jax beside its peers and prints Markdown tables. Needs the `bench` extra."""

import argparse
import importlib
import warnings
from pathlib import Path

import jax

from experiments.benchmarks.timing import HEADER
from rp_jax.cpu.runtime import THREADS

SUITES = {
    "sparse": "projection",
    "dense": "projection",
    "one_row": "projection",
    "tall": "sketching",
    "scaling": "projection",
    "fwht": "transforms",
    "tree": "transforms",
    "reading": "transforms",
    "features": "features",
    "training": "training",
    "own_models": "own_models",
    "resnet": "resnet",
    "interfaces": "interfaces",
    "commands": "commands",
    "gpu": "gpu",
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.benchmarks", description=__doc__)
    parser.add_argument("folder", type=Path, help="holds NAME/train.svm.* for each real data set")
    parser.add_argument(
        "--only", nargs="+", choices=SUITES, help="default: all but gpu, unless there is one"
    )
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # The peers warn that k exceeds d, and of beta features.
    print(f"jax {jax.__version__}, {jax.devices()[0].device_kind}, {THREADS} threads")
    for suite in arguments.only or [
        s for s in SUITES if s != "gpu" or jax.default_backend() == "gpu"
    ]:
        module = importlib.import_module(f"experiments.benchmarks.{SUITES[suite]}")
        print(f"\n### {suite}\n\n{HEADER}")
        for row in getattr(module, suite)(arguments.folder):
            print(row, flush=True)


if __name__ == "__main__":
    main()

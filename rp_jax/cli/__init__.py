"""The `rp-jax` command. Nothing heavy is imported until the arguments are known to be good."""

import argparse
import importlib
import signal
from collections.abc import Sequence

from rp_jax.system.terminal import short_errors

_FILE = "LIBSVM text (plain, .gz, .bz2 or .xz; - for standard input), .npz or .npy"
_WORKDIR = "the --workdir of a training run"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "rp-jax", description="Random projections, and networks on millions of sparse features."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str, epilog: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=text, description=text, epilog=epilog, allow_abbrev=False
        )

    train = command(
        "train",
        "Train a classifier and compare it with a linear baseline.",
        "Set any config field as --config.FIELD=VALUE, such as --config.seed=1 or "
        "--config.train.class_weights=balanced.",
    )
    train.add_argument("train", metavar="TRAIN", help=_FILE)
    train.add_argument("--test", default="", metavar="FILE", help="labelled rows to report on")
    train.add_argument("--workdir", required=True, metavar="DIR", help="for the model and report")
    train.add_argument("--config", default="", metavar="FILE.py", help="in place of the defaults")
    hosts = train.add_argument_group("on several hosts")
    hosts.add_argument("--coordinator", default="", help="auto, or ADDRESS:PORT of process 0")
    hosts.add_argument("--processes", type=int, metavar="N", help="how many there are")
    hosts.add_argument("--process", type=int, metavar="I", help="which this is, from 0")

    evaluate = command("evaluate", "Measure a trained model on labelled rows.")
    evaluate.add_argument("workdir", metavar="DIR", help=_WORKDIR)
    evaluate.add_argument("file", metavar="FILE", help=_FILE)
    evaluate.add_argument("--json", action="store_true", help="print JSON in place of a table")

    predict = command("predict", "Write each row's label and class probabilities as CSV.")
    predict.add_argument("workdir", metavar="DIR", help=_WORKDIR)
    predict.add_argument("file", metavar="FILE", help=f"{_FILE}; labels are optional")
    predict.add_argument(
        "-o", "--output", default="-", metavar="FILE.csv", help="default: standard output"
    )

    project = command("project", "Project a file's rows to a dense .npy.")
    project.add_argument("file", metavar="FILE", help=_FILE)
    project.add_argument(
        "--scheme",
        default="sparse_jl",
        metavar="NAME",
        help="sparse_jl (default), count_sketch, li, srht, achlioptas or gaussian",
    )
    project.add_argument("--dim", type=int, required=True, metavar="K", help="output dimension")
    project.add_argument("-o", "--output", required=True, metavar="FILE.npy")
    project.add_argument("--seed", type=int, default=0, help="files that share it share the matrix")
    project.add_argument(
        "--features", type=int, metavar="D", help="input dimension, on which li and srht depend"
    )

    inspect = command("inspect", "Describe a file and recommend a scheme and k for it.")
    inspect.add_argument("file", metavar="FILE", help=_FILE)
    inspect.add_argument(
        "--plot", default="", metavar="FILE.png", help="default: NAME.distortion.png"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    known, rest = parser.parse_known_args(argv)
    arguments = vars(known)
    command = arguments.pop("command")
    if command == "train":
        arguments["overrides"] = rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}; see rp-jax {command} --help")
    with short_errors():
        # JAX's import can swallow a KeyboardInterrupt, or report it as a broken install.
        handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
        module = importlib.import_module(f"rp_jax.cli.{command}")
        signal.signal(signal.SIGINT, handler)
        module.run(**arguments)

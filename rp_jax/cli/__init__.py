"""The `rp-jax` command. Nothing heavy is imported until the arguments are known to be good."""

import argparse
import gc
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from rp_jax.system.terminal import short_errors

_FILE = (
    "LIBSVM text, .npz, .npy or .mtx; compressed or not; a folder of parts; - for standard input"
)
_FILES = f"a table (CSV, TSV, Parquet, JSON Lines), {_FILE}"
_OVERRIDES = (
    "Set any config field as --config.FIELD=VALUE, such as --config.seed=1 or "
    "--config.train.class_weights=balanced."
)
_SEVERAL: dict[str, Any] = {"action": "extend", "nargs": "+"}
_COLUMN_OPTIONS = "--keep", "--label", "--text", "--category", "--number", "--ignore"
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

    train = command("train", "Train a model and compare it with a linear baseline.", _OVERRIDES)
    _add_training_options(train)

    evaluate = command("evaluate", "Measure a trained model on labelled rows.")
    _add_model_options(evaluate, _FILES)
    evaluate.add_argument("--json", action="store_true", help="print JSON in place of a table")

    predict = command("predict", "Write each row's prediction as CSV.")
    _add_model_options(predict, f"{_FILES}. Labels are optional")
    predict.add_argument(
        "-o", "--output", default="-", metavar="FILE.csv", help="default: standard output"
    )
    keep = "copy it beside each prediction; LIBSVM text has label and comment"
    predict.add_argument("--keep", **_SEVERAL, default=[], metavar="COLUMN", help=keep)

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


def _add_training_options(train: argparse.ArgumentParser) -> None:
    """Most of these stand for the config's `data` field that has the name of their `dest`."""
    train.add_argument("path", nargs="+", metavar="TRAIN", help=_FILES)
    files: dict[str, Any] = {"action": "append", "metavar": "FILE"}
    train.add_argument("--test", dest="test_path", **files, help="labelled rows to report on")
    train.add_argument(
        "--validation",
        dest="validation_path",
        **files,
        help="labelled rows to choose the model by, in place of a share of TRAIN",
    )
    train.add_argument("--workdir", required=True, metavar="DIR", help="for the model and report")
    train.add_argument("--config", default="", metavar="FILE.py", help="in place of the defaults")
    train.add_argument(
        "--task",
        choices=("classes", "regression"),
        help="default: regression if the labels are numbers that are not all whole",
    )
    train.add_argument("--positive", metavar="CLASS", help="the one to detect; default: the rarer")
    table = train.add_argument_group("for a table")
    columns: dict[str, Any] = {**_SEVERAL, "metavar": "COLUMN"}
    table.add_argument("--label", dest="labels", **columns, help="what to predict; default: label")
    table.add_argument(
        "--group", metavar="COLUMN", help="validation never parts rows that share it"
    )
    for kind in ("text", "category", "number"):
        table.add_argument(
            f"--{kind}", **columns, help=f"take it as {kind}, whatever it looks like"
        )
    table.add_argument("--ignore", **columns, help="leave it out")
    _add_host_options(train)


def _add_host_options(parser: argparse.ArgumentParser) -> None:
    hosts = parser.add_argument_group("on several hosts")
    hosts.add_argument("--coordinator", default="", help="auto, or ADDRESS:PORT of process 0")
    hosts.add_argument("--processes", type=int, metavar="N", help="how many there are")
    hosts.add_argument("--process", type=int, metavar="I", help="which this is, from 0")


def _add_model_options(parser: argparse.ArgumentParser, about_files: str) -> None:
    parser.add_argument("workdir", metavar="DIR", help=_WORKDIR)
    parser.add_argument("files", nargs="+", metavar="FILE", help=about_files)
    about_config = "the training config, if the model has a scheme or a module of your own"
    parser.add_argument("--config", default="", metavar="FILE.py", help=about_config)


def _with_column_lists_ended(argv: Sequence[str]) -> list[str]:
    """Spells `--label a b train.csv` as `--label=a --label=b train.csv`.

    argparse would take the file for a third column. A list ends at the first existing path after
    its first name, unless the command's files stand before its options and so cannot be meant.
    """
    leading = argv[1 : 3 if "predict" in argv[:1] else 2]
    if not any(map(_is_option, leading)):
        return list(argv)
    words: list[str] = []
    option = ""  # whose list is being read
    for word in argv:
        if _is_option(word):
            option = word if word in _COLUMN_OPTIONS else ""
            words.append(word)
        elif option and words[-1] == option:
            words[-1] = f"{option}={word}"
        elif option and word != "-" and not os.path.exists(word):  # noqa: PTH110
            words.append(f"{option}={word}")
        else:
            option = ""
            words.append(word)
    return words


def _is_option(word: str) -> bool:
    return word.startswith("-") and word != "-"


def main(argv: Sequence[str] | None = None) -> None:
    """`rp-jax`."""
    parser = _parser()
    argv = _with_column_lists_ended(sys.argv[1:] if argv is None else argv)
    known, rest = parser.parse_known_args(argv)
    arguments = vars(known)
    command = arguments.pop("command")
    if command == "train":
        arguments["overrides"] = rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}; see rp-jax {command} --help")
    _run(command, arguments)


def run_config(argv: Sequence[str] | None = None) -> None:
    """`python -m rp_jax.main`, which is `rp-jax train` with its data named by the config."""
    parser = argparse.ArgumentParser(
        "python -m rp_jax.main", description="Run a config.", epilog=_OVERRIDES, allow_abbrev=False
    )
    about_config = "a file with a get_config(), such as configs/demo.py"
    parser.add_argument("--config", required=True, metavar="FILE.py", help=about_config)
    parser.add_argument("--workdir", default="", metavar="DIR", help="default: runs/NAME-DIGEST")
    _add_host_options(parser)
    known, overrides = parser.parse_known_args(argv)
    _run("train", vars(known) | {"overrides": overrides})


def _run(command: str, arguments: dict[str, Any]) -> None:
    with short_errors():
        _import_command(command).run(**arguments)


def _import_command(command: str) -> ModuleType:
    name = f"rp_jax.cli.{command}"
    if name in sys.modules:
        return sys.modules[name]
    # JAX's import can swallow a KeyboardInterrupt, or report it as a broken install.
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Imports make many objects and little garbage. Searching them for it, now and again at exit,
    # would be a quarter of a short command's time.
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()
        signal.signal(signal.SIGINT, handler)

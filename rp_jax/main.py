"""Runs a config: python -m rp_jax.main --config=configs/NAME.py [--config.FIELD=VALUE ...]"""

import json
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path

from absl import app, flags

from rp_jax.core.errors import InputError
from rp_jax.pipeline.config import flattened, from_file, with_flags
from rp_jax.pipeline.run import run as run_config
from rp_jax.system import devices
from rp_jax.system.terminal import short_errors

_CONFIG = flags.DEFINE_string("config", None, "A Python file with a get_config().")
_WORKDIR = flags.DEFINE_string("workdir", None, "Default: runs/NAME-DIGEST, one for each config.")
_HOSTS: tuple[flags.FlagHolder, ...] = (
    flags.DEFINE_string("coordinator", "", "On several hosts: auto, or ADDRESS:PORT of process 0."),
    flags.DEFINE_integer("processes", None, "How many hosts there are."),
    flags.DEFINE_integer("process", None, "Which this is, from 0."),
)


def main(argv: Sequence[str]) -> None:
    if _CONFIG.value is None:
        raise InputError("give a config, such as --config=configs/demo.py")
    config = with_flags(from_file(_CONFIG.value), argv[1:])
    digest = zlib.crc32(json.dumps(flattened(config), sort_keys=True).encode())
    run_config(config, _WORKDIR.value or f"runs/{Path(_CONFIG.value).stem}-{digest:08x}")


def _parse(argv: list[str]) -> list[str]:
    try:
        app.define_help_flags()
        return flags.FLAGS(argv, known_only=True)
    except flags.Error as error:
        raise InputError(str(error)) from None


if __name__ == "__main__":
    with short_errors():
        arguments = _parse(sys.argv)  # `app.run` would also turn on JAX's informational logs.
        with devices.joining(*(flag.value for flag in _HOSTS)):
            main(arguments)

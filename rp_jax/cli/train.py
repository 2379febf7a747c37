"""`rp-jax train`."""

from collections.abc import Sequence
from typing import Any

from rp_jax.pipeline.config import default_config, from_file, updated, with_flags
from rp_jax.pipeline.run import run as run_config
from rp_jax.system import devices


def run(
    train: str, test: str, workdir: str, config: str, overrides: Sequence[str], **hosts: Any
) -> None:
    files = {"data.name": "file", "data.path": train, "data.test_path": test}
    with devices.joining(**hosts):
        base = from_file(config) if config else default_config()
        run_config(with_flags(updated(base, files), overrides), workdir)

"""`rp-jax train`."""

from collections.abc import Sequence

from rp_jax import pipeline
from rp_jax.config import default_config, from_file, updated, with_flags


def run(train: str, test: str, workdir: str, config: str, overrides: Sequence[str]) -> None:
    files = {"data.name": "file", "data.path": train, "data.test_path": test}
    base = from_file(config) if config else default_config()
    pipeline.run(with_flags(updated(base, files), overrides), workdir)

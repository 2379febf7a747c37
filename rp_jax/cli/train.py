"""`rp-jax train`, and `python -m rp_jax.main`."""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rp_jax.pipeline import config as configs
from rp_jax.pipeline.run import run as run_config
from rp_jax.system import devices
from rp_jax.system.compilation import use_compilation_cache


def run(
    *,
    workdir: str,
    config: str,
    overrides: Sequence[str],
    coordinator: str,
    processes: int | None,
    process: int | None,
    **data: Any,
) -> None:
    """`data` has the options that stand for fields of the config's section of that name."""
    fields = {f"data.{name}": value for name, value in data.items() if value}
    for name in ("data.path", "data.test_path", "data.validation_path"):
        if len(fields.get(name, ())) == 1:
            [fields[name]] = fields[name]
    if "data.path" in fields:
        fields["data.name"] = "file"
    with devices.joining(coordinator, processes, process):
        use_compilation_cache()
        base = configs.from_file(config) if config else configs.default_config()
        whole = configs.with_flags(configs.updated(base, fields), overrides)
        text = json.dumps(configs.as_json(configs.flattened(whole)), sort_keys=True)
        run_config(whole, workdir or f"runs/{Path(config).stem}-{zlib.crc32(text.encode()):08x}")

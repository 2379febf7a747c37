"""`rp-jax train`, and `python -m rp_jax.main`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rp_jax.pipeline import config as configs
from rp_jax.pipeline.effects import without_leftovers
from rp_jax.pipeline.migrations import holds_first_format_run
from rp_jax.pipeline.run import run as run_config
from rp_jax.pipeline.run_identity import default_folder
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
        folder = Path(workdir) if workdir else default_folder(Path(config).stem, whole)
        if not holds_first_format_run(folder):  # Such a run goes on with the fields that it has.
            whole = without_leftovers(whole, base)
        run_config(whole, folder)

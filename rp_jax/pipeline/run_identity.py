"""Which folder a run gets by default, and whether a folder holds that same run."""

import json
import zlib
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from rp_jax.core.errors import InputError
from rp_jax.pipeline import migrations
from rp_jax.pipeline.config import as_json, completed, flattened, result_fields
from rp_jax.pipeline.fields import FIELDS
from rp_jax.pipeline.workdir import CHECKPOINTS, CONFIG, FILES
from rp_jax.system.files import read_json
from rp_jax.training.checkpoints import has_progress


def default_folder(name: str, config: ConfigDict) -> Path:
    """`runs/NAME-DIGEST`, where the digest differs for each set of values."""

    def folder_of(config: ConfigDict) -> Path:
        fields = migrations.identifying_fields(as_json(flattened(config)))
        return Path(f"runs/{name}-{zlib.crc32(json.dumps(fields, sort_keys=True).encode()):08x}")

    earlier = folder_of(completed(config, {}))  # The first format left no field to the data.
    return earlier if migrations.holds_first_format_run(earlier) else folder_of(config)


def check_same_run(folder: Path, fields: dict[str, Any]) -> bool:
    """Refuses a folder with anything to lose, unless its config agrees with these dotted `fields`.

    Returns whether it holds the mere start of another run, whose checkpoints must not be used.
    """
    if not (found := [name for name in (*FILES, CHECKPOINTS) if (folder / name).exists()]):
        return False
    old, new = read_json(folder / CONFIG), json.loads(json.dumps(fields))
    if "data.fingerprint" not in old:
        raise InputError(f"{folder} already holds {found[0]}; choose another workdir")
    # A field that the stored config lacks was added later, so that run had its usual value.
    old = json.loads(json.dumps({name: field.value for name, field in FIELDS.items()} | old))
    changed = [name for name, value in result_fields(new).items() if old[name] != value]
    if changed and (has_progress(folder) or set(found) - {CONFIG, CHECKPOINTS}):
        how = ", ".join(
            "the data has changed" if name == "data.fingerprint" else f"{name} was {old[name]!r}"
            for name in changed
        )
        raise InputError(
            f"{folder} holds a different run ({how}); choose another workdir or delete it"
        )
    return bool(changed) or ("format" not in old and not has_progress(folder))

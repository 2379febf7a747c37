"""Fetching a data set's file into the cache."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import filelock
import pooch

from rp_jax.errors import InputError

T = TypeVar("T")

_TIMEOUTS = (5, 60)  # seconds to connect, and of silence once connected


def cache_folder() -> Path:
    """`RP_JAX_DATA`, or else the user's cache folder."""
    return Path(os.environ.get("RP_JAX_DATA") or pooch.os_cache("rp_jax")).expanduser()


def fetch(folder: str, name: str, read: Callable[[Path], T]) -> T:
    """Returns `read` of the cached file `name`, first downloading it from `folder` if need be.

    There are no published checksums, so a download takes its name only once `read` has accepted it.
    """
    url, path = f"{folder.rstrip('/')}/{name}", cache_folder() / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{path}.lock"):
        if path.exists():
            return read(path)
        partial = path.with_name(f"partial-{name}")
        print(f"Downloading {url}", file=sys.stderr)
        try:
            pooch.HTTPDownloader(progressbar=True, timeout=_TIMEOUTS)(url, str(partial), None)
            result = read(partial)
            partial.replace(path)
            return result
        except (OSError, InputError) as error:
            cause = error if isinstance(error, InputError) else type(error).__name__
            raise InputError(
                f"could not download {url} ({cause}). Put that file at {path}, or give a copy with "
                "--config.data.path=PATH. For a demo that needs no network, run: "
                "python -m rp_jax.main --config=configs/demo.py"
            ) from None
        finally:
            partial.unlink(missing_ok=True)

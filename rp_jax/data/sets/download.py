"""Fetching a data set's file into the cache."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import filelock
import platformdirs

from rp_jax.core.errors import InputError, NoRoomError

T = TypeVar("T")

_TIMEOUTS = (5, 60)  # seconds to connect, and of silence once connected


def cache_folder() -> Path:
    """`RP_JAX_DATA`, or else the user's cache folder."""
    return Path(os.environ.get("RP_JAX_DATA") or platformdirs.user_cache_dir("rp_jax")).expanduser()


def _download(url: str, path: Path) -> None:
    import pooch  # Importing it prints a warning in a notebook that has no widgets.

    print(f"Downloading {url}", file=sys.stderr)
    pooch.HTTPDownloader(progressbar=True, timeout=_TIMEOUTS)(url, str(path), None)


def fetch(folder: str, name: str, read: Callable[[Path], T]) -> T:
    """Returns `read` of the cached file `name`, first downloading it from `folder` if need be.

    There are no published checksums, so a download is kept only if `read` accepts it.
    """
    url, path = f"{folder.rstrip('/')}/{name}", cache_folder() / name
    partial, unchecked = (path.with_name(f"{state}-{name}") for state in ("partial", "unchecked"))
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{path}.lock"):
        if path.exists() and not unchecked.exists():
            return read(path)
        try:
            if not path.exists():
                _download(url, partial)
                unchecked.touch()
                partial.replace(path)  # now, since the cache of rows goes by the file's name
            result = read(path)
        except NoRoomError:
            raise
        except (OSError, InputError) as error:
            for file in (path, unchecked):
                file.unlink(missing_ok=True)
            cause = error if isinstance(error, InputError) else error.strerror
            raise InputError(
                f"could not download {url} ({cause or type(error).__name__}). Put that file at "
                f"{path}, or give a copy with --config.data.path=PATH. For a demo that needs no "
                "network, run: python -m rp_jax.main --config=configs/demo.py"
            ) from None
        finally:
            partial.unlink(missing_ok=True)
        unchecked.unlink()
        return result

"""Fetching a data set's file into the cache."""

import os
import sys
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

import filelock
import platformdirs
from tqdm import tqdm

from rp_jax.core.errors import InputError, NoRoomError

RETRIES = 5
"""How often in a row a request may fail before any more of the file has arrived."""

BACKOFF = 0.5
"""The pause between failed requests doubles from twice this many seconds."""

_TIMEOUTS = (5, 60)  # seconds to connect, and of silence once connected
_TEMPORARY_STATUSES = 408, 429, 500, 502, 503, 504


def cache_folder() -> Path:
    """`RP_JAX_DATA`, or else the user's cache folder."""
    return Path(os.environ.get("RP_JAX_DATA") or platformdirs.user_cache_dir("rp_jax")).expanduser()


def fetch[T](folder: str, name: str, read: Callable[[Path], T]) -> T:
    """Returns `read` of the cached file `name`, first downloading it from `folder` if need be.

    An interrupted download goes on from where it stopped, in this run or a later one. There are no
    published checksums, so a finished download is kept only if `read` accepts it.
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
                partial.replace(path)  # before reading, since the cache of rows goes by the name
            result = read(path)
        except NoRoomError:
            raise
        except (OSError, InputError) as error:
            for file in (path, unchecked):
                file.unlink(missing_ok=True)
            cause = error if isinstance(error, InputError) else error.strerror
            advice = "Run again to resume, put" if partial.exists() else "Put"
            raise InputError(
                f"could not download {url} ({cause or type(error).__name__}). {advice} that file "
                f"at {path}, or give a copy with --config.data.path=PATH. For a demo that needs no "
                "network, run: python -m rp_jax.main --config=configs/demo.py"
            ) from None
        unchecked.unlink()
        return result


def _download(url: str, partial: Path) -> None:
    """Completes `partial`. urllib3 retries a request, but not a body that breaks off midway."""
    import urllib3  # Here, as every command imports this module and few download.

    print(f"Downloading {url}", file=sys.stderr)
    most_bytes, failures = _size(partial), 0
    while True:
        try:
            return _download_rest(url, partial)
        except urllib3.exceptions.HTTPError:
            failures = 0 if _size(partial) > most_bytes else failures + 1
            most_bytes = max(most_bytes, _size(partial))
            if failures > RETRIES:
                raise InputError(f"the connection broke after {most_bytes:,} bytes") from None


def _download_rest(url: str, partial: Path) -> None:
    import requests

    retry = requests.adapters.Retry(
        RETRIES,
        connect=2,  # A user who is offline should hear so at once.
        other=2,
        backoff_factor=BACKOFF,
        status_forcelist=_TEMPORARY_STATUSES,
        raise_on_status=False,
        respect_retry_after_header=False,  # It may ask for hours.
    )
    done = _size(partial)
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={done}-"} if done else {})
    with requests.Session() as session:
        for protocol in ("http://", "https://"):
            session.mount(protocol, requests.adapters.HTTPAdapter(max_retries=retry))
        with session.get(url, headers=headers, stream=True, timeout=_TIMEOUTS) as response:
            if done and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return  # Every byte is here already.
            if not response.ok:
                raise InputError(f"HTTP {response.status_code} {response.reason}")
            if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                done = 0  # This server can only send the whole file.
            left = response.raw.length_remaining
            bar = tqdm(
                initial=done, total=left and done + left, unit="B", unit_scale=True, disable=None
            )
            with bar, partial.open("ab" if done else "wb") as file:
                # Some servers label a .gz file as encoded. It must be stored as it is.
                for chunk in response.raw.stream(1 << 20, decode_content=False):
                    bar.update(file.write(chunk))


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0

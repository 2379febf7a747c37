"""`rp-jax project`."""

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import jax
import numpy as np

from rp_jax.core.blocks import BLOCK
from rp_jax.core.errors import InputError, check_count
from rp_jax.core.sparse import MAX_DEVICE_FEATURES, Csr
from rp_jax.data.files import check_not_table, files_read, merge_small_blocks, stream
from rp_jax.data.readers.opening import name_of
from rp_jax.projections import schemes
from rp_jax.projections.base import Projection
from rp_jax.projections.project import project
from rp_jax.system.files import atomic_write, check_distinct, is_stream

_LI_NONZEROS = 16  # for a feature on average, so that only one in nine million maps to nothing


def _projection(name: str, d: int | None, k: int, seed: int) -> Projection:
    """Without `d`, takes the widest, so that files of different widths share the matrix."""
    scheme, key = schemes.resolve_scheme(name), jax.random.key(seed)
    if d is not None:
        return scheme(key, d, k)
    if name == "li":
        return schemes.li(key, schemes.MAX_FEATURES, k, density=min(1, _LI_NONZEROS / k))
    return scheme(key, MAX_DEVICE_FEATURES if name == "srht" else schemes.MAX_FEATURES, k)


def _write_header(file: IO[bytes], rows: int, Y: np.ndarray) -> None:
    """NumPy pads the header so that the number of rows can grow in place."""
    file.seek(0)
    header = np.lib.format.header_data_from_array_1_0(Y) | {"shape": (rows, Y.shape[1])}
    np.lib.format.write_array_header_1_0(file, header)


@contextlib.contextmanager
def _seekable_output(path: Path) -> Iterator[IO[bytes]]:
    """The header is written last, so a pipe gets the array by way of a temporary file."""
    with atomic_write(path, "wb") as out:
        if not is_stream(path):
            yield out
            return
        with tempfile.TemporaryFile() as whole:
            yield whole
            whole.seek(0)
            shutil.copyfileobj(whole, out)


def run(file: str, scheme: str, dim: int, output: str, features: int | None, seed: int) -> None:
    check_distinct(output, files_read(file))
    check_count("--dim", dim, most=schemes.MAX_COLUMNS)
    check_count("--seed", seed, least=0, most=2**31 - 1)
    p = _projection(scheme, features, dim, seed)
    rows, step = 0, max(1, 4 * BLOCK // dim)
    with _seekable_output(Path(output)) as out:
        check_not_table(file)
        for X, y, *_ in merge_small_blocks(stream(file, need_labels=False, part="", dense=True)):
            is_sparse = isinstance(X, Csr)
            if not is_sparse and features is None:  # A dense array does state its width.
                features = X.shape[1]
                p = _projection(scheme, features, dim, seed)
            for start in range(0, len(y), step):
                part = X.between(start, start + step) if is_sparse else X[start : start + step]
                try:
                    Y = project(p, part)
                except InputError as error:
                    where = f", counting from row {rows}" if rows else ""
                    raise InputError(f"{name_of(file)}{where}: {error}") from None
                if not rows:
                    _write_header(out, 0, Y)
                out.write(Y.data)
                rows += len(Y)
        _write_header(out, rows, Y)
    print(f"Wrote {rows:,} x {dim:,} to {output}", file=sys.stderr)

"""Compiling kernels, caching them between processes, and running them on every core."""

import collections
import contextlib
import functools
import hashlib
import itertools
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

THREADS: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
"""The cores this process may use, unless `NUMBA_NUM_THREADS` says otherwise."""


@functools.cache
def _shared_sources() -> str:
    """A digest of the files that kernels compile besides their own, the only one Numba watches."""
    package = Path(__file__).parent.parent
    patterns = ("core/hashing.py", "cpu/*.py", "projections/*.py")
    files = [file for pattern in patterns for file in sorted(package.glob(pattern))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]


def cpu_kernel(function: Callable[..., Any], **options: Any) -> Any:
    """`numba.njit`, free of the GIL and cached beside the source or else in the user's cache."""
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    parts = [function.__name__, *(getattr(x, "__name__", x) for x in closure), _shared_sources()]
    function.__qualname__ = "_".join(map(str, parts))  # names both the cache file and the symbol
    compiled = numba.njit(function, nogil=True, error_model="numpy", **options)
    with contextlib.suppress(RuntimeError):  # With no writable folder, each process compiles.
        compiled.enable_caching()
    return compiled


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool a process: a forked child inherits its parent's pool but not the threads."""
    return ThreadPoolExecutor(THREADS, thread_name_prefix="rp_jax")


class _Job(threading.local):
    """What the current thread is doing for `parallel_map` and `prefetch_map`."""

    flags: tuple[np.ndarray, ...] = ()  # whether each map around it is cancelled, outermost first
    is_in_shared_pool = False


_job = _Job()


def raise_if_cancelled() -> None:
    """Ends a job of `parallel_map` or `prefetch_map` whose result is no longer wanted.

    Ctrl-C reaches only the main thread, and Python waits for the others before it exits. So a long
    job calls this between its passes. Anywhere else it does nothing.
    """
    if any(flag[0] for flag in _job.flags):
        raise CancelledError


def cancellation_flag() -> np.ndarray:
    """For a long kernel: a boolean `[1]` that turns true once its result will be thrown away."""
    return _job.flags[-1] if _job.flags else np.zeros(1, bool)


@contextlib.contextmanager
def _cancellable[T, R](function: Callable[[T], R], *, shared: bool) -> Iterator[Callable[[T], R]]:
    """`function` as a job for another thread, which is cancelled when the block is left."""
    cancelled = np.zeros(1, bool)
    flags = (*_job.flags, cancelled)
    is_in_shared_pool = shared or _job.is_in_shared_pool

    def job(item: T) -> R:
        _job.flags, _job.is_in_shared_pool = flags, is_in_shared_pool
        raise_if_cancelled()
        return function(item)

    try:
        yield job
    finally:
        cancelled[0] = True


def parallel_map[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Maps `function` over `items` on all cores. An error or Ctrl-C cancels the other jobs.

    Numba's own `prange` is either unsafe across a fork or unsafe under threads, by its backend.
    """
    items = list(items)
    if len(items) <= 1 or _job.is_in_shared_pool:  # A job that waited for its pool would deadlock.
        return [function(item) for item in items]
    with _cancellable(function, shared=True) as job:
        return list(_pool(os.getpid()).map(job, items))


def prefetch_map[T, R](
    function: Callable[[T], R], items: Iterable[T], threads: int = THREADS
) -> Iterator[R]:
    """Maps `function` over `items` in other threads, which stay a few results ahead."""
    pool = ThreadPoolExecutor(threads, thread_name_prefix="rp_jax_streamed")
    try:
        with _cancellable(function, shared=False) as job:
            futures = (pool.submit(job, item) for item in items)
            pending = collections.deque(itertools.islice(futures, 2 * threads))
            while pending:
                pending.extend(itertools.islice(futures, 1))
                yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def split(size: int, most: int) -> list[slice]:
    """`range(size)` in equal slices of at most `most`: one, or the same number for each core."""
    count = -(-size // max(most, 1))
    if count > 1:
        count = min(size, -(-count // THREADS) * THREADS)
    return [slice(size * i // count, size * (i + 1) // count) for i in range(count)]


def share(size: int) -> list[slice]:
    """`range(size)` in one slice for each core."""
    return split(size, -(-size // THREADS))


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that, unless it is small, starts on a cache line so that no vector straddles two."""
    size = math.prod(shape)
    if size < 1 << 14:
        return np.empty(shape, dtype)
    raw = np.empty(size + 64 // dtype.itemsize, dtype)
    start = -raw.ctypes.data % 64 // dtype.itemsize
    return raw[start : start + size].reshape(shape)


@register_jitable
def scratch(size: int, dtype: Any) -> np.ndarray:
    """`aligned_empty` for kernels."""
    raw = np.empty(size + 16, dtype)
    return raw[-np.intp(raw.ctypes.data) % 64 // raw.itemsize :][:size]

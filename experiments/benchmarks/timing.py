"""Timing, and the rows of the table."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax


class Row(NamedTuple):
    """One comparison. `note` says how far ours is from a hardware limit, or its cold time."""

    case: str
    ours: float
    peer_name: str
    peer: float
    note: str = ""

    def __str__(self) -> str:
        times = f"{_readable(self.ours)} | {self.peer_name} | {_readable(self.peer)}"
        return f"| {self.case} | {times} | {self.peer / self.ours:.2f}× | {self.note} |"


HEADER = "| Case | rp_jax | Peer | Peer's time | Ratio | Note |\n|---|--:|---|--:|--:|---|"


def _readable(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def once(function: Callable[[], Any]) -> float:
    started = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - started


def median(function: Callable[[], Any], *, budget: float = 1.0) -> float:
    """The median of the calls that fit in `budget` seconds, after a warm-up. Both sides get this.

    A call that takes over five seconds is not repeated: a warm-up would not matter to it.
    """
    if (first := once(function)) > 5:
        return first
    times = [once(function)]
    while sum(times) < budget and len(times) < 2000:
        times.append(once(function))
    return statistics.median(times)

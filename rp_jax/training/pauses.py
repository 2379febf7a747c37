"""When the loop pauses, to look at its loss, to save a checkpoint or to stop on a signal."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rp_jax.system import devices
from rp_jax.training import checkpoints

_PAUSE_EVERY, _LONGEST_UNSAVED = 0.25, 600.0  # seconds
_SIGNALS = signal.SIGINT, signal.SIGTERM


class Decision(NamedTuple):
    """Whether to save, and the signal to stop on, or zero."""

    save: bool
    stop: int


class PauseSchedule:
    """Pauses are counted in steps, so that all hosts take them together."""

    def __init__(self, stage: checkpoints.Stage) -> None:
        self._stage, self._signal = stage, 0
        self._steps = self._stride = 0
        self._paused = self._saved = time.perf_counter()
        self._saving_takes = 0.0

    @property
    def steps_left(self) -> int:
        """How many steps to take before the next pause: at least one."""
        return max(self._stride - self._steps, 1)

    def stepped(self, count: int) -> bool:
        """Counts steps, and says whether to pause after them."""
        self._steps += count
        return self._steps >= self._stride

    @property
    def has_unsaved_work(self) -> bool:
        return self._stage.clock.is_worth_saving(time.perf_counter() - self._saved)

    def decide(self, *, is_long: bool = False) -> Decision:
        """Decides, together with all hosts, whether to save or to stop, and when to pause next.

        A checkpoint is due once a tenth of the run so far is unsaved, but never so often that
        saving takes over a tenth of the time.

        Args:
            is_long: Whether the next pause may be long in coming, too late for a signal.
        """
        now = time.perf_counter()
        longest = _LONGEST_UNSAVED / (10 if is_long else 1)
        interval = min(max(self._stage.clock() / 10, 10 * self._saving_takes), longest)
        is_due = self.has_unsaved_work and now - self._saved >= interval
        stride = float(self._stride)
        if self._steps:  # Aim at a pause every `_PAUSE_EVERY`, without trusting a few quick steps.
            stride = min(self._steps * _PAUSE_EVERY / (now - self._paused), 2 * self._stride + 1)
        votes = devices.from_all_hosts(np.array([is_due, self._signal, stride], np.int32))
        save, stop, self._stride = votes.max(axis=0).tolist()
        self._steps, self._paused = 0, now
        return Decision(bool(self._stage.workdir and (save or stop)), stop)

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._saved = time.perf_counter()
        self._saving_takes = self._saved - started

    @contextlib.contextmanager
    def holding_signals(self) -> Iterator[None]:
        """Puts off Ctrl-C and SIGTERM until the next pause. A second Ctrl-C acts at once."""
        if not self._stage.workdir or threading.current_thread() is not threading.main_thread():
            yield
            return
        handlers = {
            n: h for n in _SIGNALS if (h := signal.getsignal(n)) not in (None, signal.SIG_IGN)
        }

        def hold(number: int, _: Any) -> None:
            self._signal = number
            if number == signal.SIGINT:
                signal.signal(number, handlers[signal.SIGINT])

        for number in handlers:
            signal.signal(number, hold)
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        if self._signal:  # It came after the last pause.
            end_on_signal(self._signal)


def end_on_signal(number: int) -> None:
    """Ends the run as that signal would have."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

"""Metrics for TensorBoard."""

import contextlib
import os
import time
from collections.abc import Mapping
from typing import Any

from rp_jax.system import devices
from rp_jax.training.checkpoints import Stage

FOLDER = "tensorboard"


class CurveWriter:
    """A stage's curves from step `after` on. What an earlier attempt wrote past that is hidden."""

    def __init__(self, stage: Stage, after: int) -> None:
        self._path = None
        if stage.workdir and devices.is_leader():
            name = f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
            self._path = stage.workdir / FOLDER / stage.name / name
        self._append(file_version="brain.Event:2")
        self._append(step=after + 1, session_log={"status": "START"})

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        self._append(step=step, summary={"value": values})

    def _append(self, **fields: Any) -> None:
        """TensorBoard's own writer has a thread, and imports TensorFlow wherever it finds it."""
        if self._path is None:
            return
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with contextlib.suppress(OSError):  # A plot is not worth a run. Checkpoints will tell.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())

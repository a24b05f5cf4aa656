"""TensorBoard event files."""

import math
import os
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


class EventFile:
    """A new file in `folder`. TensorBoard hides what earlier files there hold past `after_steps`."""

    def __init__(self, folder: Path, after_steps: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._file = (folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}").open("wb", buffering=0)
        self._records = RecordWriter(self._file)
        self._write(file_version="brain.Event:2")
        self._write(step=after_steps + 1, session_log=SessionLog(status=SessionLog.START))

    def add(self, steps: int, scalars: Mapping[str, float | None]) -> None:
        values = [
            Summary.Value(tag=tag, simple_value=_as_float32(value))
            for tag, value in scalars.items()
            if value is not None
        ]
        self._write(step=steps, summary=Summary(value=values))

    def close(self) -> None:
        self._file.close()

    def _write(self, **fields: object) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())


def _as_float32(value: float) -> float:
    return value if abs(value) < 3e38 else math.inf * value

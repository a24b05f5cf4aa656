"""The files that grow with a run: progress.csv, monitor.csv, traces.jsonl, TensorBoard and changes.jsonl.

On resume they are cut back to the checkpoint.
"""

import contextlib
import csv
import json
import math
import os
import struct
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import structlog
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from rollcast_config.changes import LOG_NAME, change_lines, hold_secrets, write_changes
from rollcast_config.settings import to_toml
from rollcast_learner.data.episodes import Episode
from rollcast_learner.storage.checkpoints import RunState
from rollcast_proto.secrets import has_secrets, scrubbed
from rollcast_runtime.csv_files import (
    FIRST_COLUMNS,
    OWN_COLUMNS,
    REWARD_PER_STEP,
    TIME_COLUMNS,
    cell,
    csv_lines,
)
from rollcast_runtime.files import open_to_append, remove_file, replace_file
from rollcast_runtime.runfolder import RunFolder

log = structlog.get_logger()

_SHORTER = "a log is shorter than at the checkpoint; its missing rows are lost"


class EventFile:
    """A TensorBoard event file. TensorBoard hides the events of earlier files after `after_steps`."""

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

    def add_gif(self, steps: int, tag: str, gif: bytes) -> None:
        width, height = struct.unpack_from("<HH", gif, 6)
        image = Summary.Image(width=width, height=height, colorspace=3, encoded_image_string=gif)
        self._write(step=steps, summary=Summary(value=[Summary.Value(tag=tag, image=image)]))

    def close(self) -> None:
        self._file.close()

    def _write(self, **fields: object) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())


def _as_float32(value: float) -> float:
    return value if abs(value) < 3e38 else math.inf * value


class ProgressFile:
    def __init__(self, path: Path, columns: Sequence[str], updates: int) -> None:
        """Keep the rows of the first `updates` updates, and add any of `columns` that are missing."""
        self._path = path
        header, *rows = self._read() or [[]]
        rows = [row for row in rows if row and row[0].isdigit() and int(row[0]) <= updates]
        self.lacks_rows = len(rows) < updates
        self._columns = header if rows else []
        self._rewrite(rows, columns)

    def add(self, row: Mapping[str, Any]) -> None:
        named = {cell(name): value for name, value in row.items()}
        if not named.keys() <= set(self._columns):
            self.close()
            self._rewrite(self._read()[1:], list(named))
        self._file.write(csv_lines([[_short(named.get(name)) for name in self._columns]]))
        self._file.flush()

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _read(self) -> list[list[str]]:
        """The rows of the file, without a last line that is incomplete."""
        if not self._path.exists():
            return []
        with self._path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
            return list(csv.reader(line for line in file if line.endswith("\n")))

    def _rewrite(self, rows: list[list[str]], columns: Sequence[str]) -> None:
        self._columns = list(dict.fromkeys([*self._columns, *map(cell, columns)]))
        padded = (row + [""] * (len(self._columns) - len(row)) for row in rows)
        replace_file(self._path, csv_lines([self._columns, *padded]))
        self._file = open_to_append(self._path)


def _short(value: Any) -> Any:
    return float(f"{value:.7g}") if isinstance(value, float) else cell(value)


def _score(value: float) -> float:
    return round(value, 6) if abs(value) >= 0.1 else float(f"{value:.6g}")


class RunLogs:
    def __init__(self, folder: RunFolder, state: RunState, columns: Sequence[str]) -> None:
        """`state` is the one that the run resumes from, and `columns` are the algorithm's metrics."""
        config, started, sizes = state.config, state.started, state.log_sizes
        self._started = started
        self._progress = ProgressFile(
            folder / "progress.csv",
            [*FIRST_COLUMNS, *columns, *TIME_COLUMNS, REWARD_PER_STEP],
            state.version - bool(state.unanswered),
        )
        if self._progress.lacks_rows and sizes:
            log.warning(_SHORTER, file="progress.csv")
        self._traces = [key for key in config.env.info_keys if key.endswith(":trace")]
        self._keys = [key for key in config.env.info_keys if key not in self._traces]
        preamble = f"#{json.dumps({'t_start': started, 'env_id': scrubbed(config.env.id)})}\n".encode()
        headers = {
            "monitor.csv": preamble + csv_lines([["r", "l", "t", *map(cell, self._keys)]]),
            **({"traces.jsonl": b""} if self._traces else {}),
        }
        self._files = {}
        for name, header in headers.items():
            self._files[name] = file = open_to_append(folder / name)
            file.seek(0)
            size = sizes.get(name, 0)
            if os.fstat(file.fileno()).st_size < size:
                log.warning(_SHORTER, file=name)
                size = file.read().rfind(b"\n") + 1
            file.truncate(size)
            self._append(name, b"" if size else header)
        self._events = EventFile(folder / "tensorboard", state.steps)

    def add_episodes(self, episodes: Sequence[Episode], steps: int) -> None:
        if self._keys or self._traces:
            episodes = [episode._replace(info=scrubbed(episode.info)) for episode in episodes]
        now = round(time.time() - self._started, 6)
        rows = (
            [_score(e.score), e.length, now, *(cell(e.info.get(k)) for k in self._keys)] for e in episodes
        )
        self._append("monitor.csv", csv_lines(rows))
        if self._traces:
            self._append("traces.jsonl", b"".join(self._trace(episode, steps) for episode in episodes))

    def add_row(self, row: Mapping[str, Any], episodes: Sequence[Episode]) -> None:
        """Log an update, with the episodes that ended in its horizon."""
        self._progress.add(row)
        scalars = {f"rollout/{name}": row[name] for name in ("mean_return", "mean_length")}
        scalars[f"rollout/{REWARD_PER_STEP}"] = row.get(REWARD_PER_STEP)
        for name, value in row.items():
            if name not in (*OWN_COLUMNS, REWARD_PER_STEP, *self._keys) and isinstance(value, int | float):
                scalars[f"train/{name}"] = value
        scalars |= {f"time/{name}": row[name] for name in ("steps_per_second", *TIME_COLUMNS)}
        for key in self._keys:
            numbers = [value for e in episodes if isinstance(value := e.info.get(key), int | float)]
            scalars[f"info/{key}"] = sum(numbers) / len(numbers) if numbers else None
        self._events.add(row["steps"], scalars)

    def sync(self) -> dict[str, int]:
        """Make the logs durable, and give the sizes of those that are cut back by size."""
        self._progress.sync()
        for file in self._files.values():
            os.fsync(file.fileno())
        return {name: os.fstat(file.fileno()).st_size for name, file in self._files.items()}

    def close(self) -> None:
        self._events.close()
        for close in (self._progress.close, *(file.close for file in self._files.values())):
            with contextlib.suppress(OSError):  # a full disk has been reported by the write that met it
                close()

    def _trace(self, episode: Episode, steps: int) -> bytes:
        traces = {key.removesuffix(":trace"): episode.info.get(key, []) for key in self._traces}
        line = {"steps": steps, "env": episode.env, "r": episode.score, "l": episode.length, **traces}
        return json.dumps(line, default=repr).encode() + b"\n"

    def _append(self, name: str, data: bytes) -> None:
        self._files[name].write(data)
        self._files[name].flush()


class SettingsFiles:
    """Writes config.toml and changes.jsonl, which reproduce a run. A file with a secret is made private."""

    def __init__(self, folder: RunFolder, state: RunState) -> None:
        self._folder = folder
        self._state = state
        self._changes_written = 0

    def rewrite(self) -> None:
        changes, path = self._state.changes, self._folder.pinned() / LOG_NAME
        if changes:
            write_changes(path, changes)
        else:
            remove_file(path)
        self._changes_written = len(changes)
        named = self._state.config.model_copy(update={"changes": str(path) if changes else None})
        replace_file(
            self._folder / "config.toml", to_toml(named).encode(), private=has_secrets(named.model_dump())
        )

    def add_changes(self) -> None:
        if not (new := self._state.changes[self._changes_written :]):
            return
        # With the first change, the config begins to name the log.
        if not self._changes_written or hold_secrets(new):
            return self.rewrite()
        with open_to_append(self._folder / LOG_NAME) as file:
            file.write(change_lines(new))
        self._changes_written += len(new)

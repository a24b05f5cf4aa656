"""progress.csv, monitor.csv, traces.jsonl and TensorBoard. On resume they are cut back to the checkpoint."""

import contextlib
import json
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

import structlog

from rollcast_learner.data.episodes import Episode
from rollcast_learner.logs.events import EventFile
from rollcast_learner.logs.progress import ProgressFile
from rollcast_learner.storage.checkpoints import RunState
from rollcast_runtime.runfolder import RunFolder
from rollcast_runtime.tables import FIRST_COLUMNS, OWN_COLUMNS, TIME_COLUMNS, cell, csv_lines

log = structlog.get_logger()

_SHORTER = "a log is shorter than at the checkpoint; its missing rows are lost"


class RunLogs:
    def __init__(self, folder: RunFolder, state: RunState, columns: Sequence[str]) -> None:
        """`state` is that of the checkpoint that the run goes on from, and `columns` are the algorithm's."""
        config, started, sizes = state.config, state.started, state.log_sizes
        self._started = started
        self._progress = ProgressFile(
            folder / "progress.csv",
            [*FIRST_COLUMNS, *columns, *TIME_COLUMNS],
            state.version - bool(state.unanswered),
        )
        if self._progress.lacks_rows and sizes:
            log.warning(_SHORTER, file="progress.csv")
        self._traces = [key for key in config.env.info_keys if key.endswith(":trace")]
        self._keys = [key for key in config.env.info_keys if key not in self._traces]
        preamble = f"#{json.dumps({'t_start': started, 'env_id': config.env.id})}\n".encode()
        headers = {
            "monitor.csv": preamble + csv_lines([["r", "l", "t", *map(cell, self._keys)]]),
            **({"traces.jsonl": b""} if self._traces else {}),
        }
        self._files = {}
        for name, header in headers.items():
            self._files[name] = file = (folder / name).open("a+b")
            file.seek(0)
            size = sizes.get(name, 0)
            if os.fstat(file.fileno()).st_size < size:
                log.warning(_SHORTER, file=name)
                size = file.read().rfind(b"\n") + 1
            file.truncate(size)
            self._append(name, b"" if size else header)
        self._events = EventFile(folder / "tensorboard", state.steps)

    def add_episodes(self, episodes: Sequence[Episode], steps: int) -> None:
        now = round(time.time() - self._started, 6)
        rows = (
            [round(e.score, 6), e.length, now, *(cell(e.info.get(k)) for k in self._keys)] for e in episodes
        )
        self._append("monitor.csv", csv_lines(rows))
        if self._traces:
            self._append("traces.jsonl", b"".join(self._trace(episode, steps) for episode in episodes))

    def add_row(self, row: Mapping[str, Any], episodes: Sequence[Episode]) -> None:
        """Log an update, in whose horizon these episodes ended."""
        self._progress.add(row)
        scalars = {f"rollout/{name}": row[name] for name in ("mean_return", "mean_length")}
        for name, value in row.items():
            if name not in (*OWN_COLUMNS, *self._keys) and isinstance(value, int | float):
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

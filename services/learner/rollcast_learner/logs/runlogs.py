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
from rollcast_proto.errors import UsageError
from rollcast_runtime.runfolder import RunFolder
from rollcast_runtime.tables import cell, csv_lines

log = structlog.get_logger()

_FIRST_COLUMNS = ("update", "steps", "episodes", "mean_return", "mean_length", "steps_per_second", "seconds")
TIME_COLUMNS = ("stepping_seconds", "inference_seconds", "transfer_seconds", "training_seconds")
_SHORTER = "a log is shorter than at the checkpoint; its missing rows are lost"


def free_names(metrics: Mapping[str, Any]) -> list[str]:
    """The names of logged values, none of which may be one of the run's own columns."""
    for name in metrics:
        if name in _FIRST_COLUMNS + TIME_COLUMNS or not isinstance(name, str):
            raise UsageError(
                f"{name!r} cannot be logged: it needs a name that progress.csv does not have already."
            )
    return list(metrics)


class RunLogs:
    def __init__(self, folder: RunFolder, state: RunState, columns: Sequence[str]) -> None:
        """`state` is that of the checkpoint that the run goes on from, and `columns` are the algorithm's."""
        config, started, sizes = state.config, state.started, state.log_sizes
        self._started = started
        self._progress = ProgressFile(
            folder / "progress.csv", [*_FIRST_COLUMNS, *columns, *TIME_COLUMNS], state.version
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

    def add(self, row: Mapping[str, Any], episodes: Sequence[Episode]) -> None:
        """Log an update, and the episodes that ended in its horizon."""
        now = round(time.time() - self._started, 6)
        rows = (
            [round(e.score, 6), e.length, now, *(cell(e.info.get(k)) for k in self._keys)] for e in episodes
        )
        self._append("monitor.csv", csv_lines(rows))
        if self._traces:
            self._append("traces.jsonl", b"".join(self._trace(episode, row["steps"]) for episode in episodes))
        self._progress.add(row)
        scalars = {f"rollout/{name}": row[name] for name in ("mean_return", "mean_length")}
        scalars |= {f"train/{name}": row[name] for name in row if name not in _FIRST_COLUMNS + TIME_COLUMNS}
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

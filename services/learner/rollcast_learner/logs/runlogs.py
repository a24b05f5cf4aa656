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
from rollcast_proto.config import Config
from rollcast_runtime.runfolder import RunFolder
from rollcast_runtime.tables import cell, csv_lines

log = structlog.get_logger()

_FIRST_COLUMNS = ("update", "steps", "episodes", "mean_return", "mean_length", "steps_per_second", "seconds")
TIME_COLUMNS = ("stepping_seconds", "inference_seconds", "transfer_seconds", "training_seconds")


class RunLogs:
    def __init__(
        self,
        folder: RunFolder,
        config: Config,
        figures: Sequence[str],
        started: float,
        steps: int,
        sizes: Mapping[str, int],
    ) -> None:
        """`steps` and `sizes` are those at the checkpoint that the run goes on from."""
        self._started, self._figures = started, figures
        self._columns = [*_FIRST_COLUMNS, *figures, *TIME_COLUMNS]
        self._traces = [key for key in config.env.info_keys if key.endswith(":trace")]
        self._keys = [key for key in config.env.info_keys if key not in self._traces]
        preamble = f"#{json.dumps({'t_start': started, 'env_id': config.env.id})}\n".encode()
        headers = {
            "progress.csv": csv_lines([self._columns]),
            "monitor.csv": preamble + csv_lines([["r", "l", "t", *map(cell, self._keys)]]),
            **({"traces.jsonl": b""} if self._traces else {}),
        }
        self._files = {}
        for name, header in headers.items():
            self._files[name] = file = (folder / name).open("a+b")
            file.seek(0)
            size = sizes.get(name, 0)
            if os.fstat(file.fileno()).st_size < size:
                log.warning("a log is shorter than at the checkpoint; its missing rows are lost", file=name)
                size = file.read().rfind(b"\n") + 1
            file.truncate(size)
            self._append(name, b"" if size else header)
        self._events = EventFile(folder / "tensorboard", steps)

    def add(self, row: Mapping[str, Any], episodes: Sequence[Episode]) -> None:
        """Log an update, and the episodes that ended in its horizon."""
        now = round(time.time() - self._started, 6)
        rows = (
            [round(e.score, 6), e.length, now, *(cell(e.info.get(k)) for k in self._keys)] for e in episodes
        )
        self._append("monitor.csv", csv_lines(rows))
        if self._traces:
            self._append("traces.jsonl", b"".join(self._trace(episode, row["steps"]) for episode in episodes))
        self._append("progress.csv", csv_lines([[short(row.get(name)) for name in self._columns]]))
        scalars = {f"rollout/{name}": row[name] for name in ("mean_return", "mean_length")}
        scalars |= {f"train/{name}": row.get(name) for name in self._figures}
        scalars |= {f"time/{name}": row[name] for name in ("steps_per_second", *TIME_COLUMNS)}
        for key in self._keys:
            numbers = [value for e in episodes if isinstance(value := e.info.get(key), int | float)]
            scalars[f"info/{key}"] = sum(numbers) / len(numbers) if numbers else None
        self._events.add(row["steps"], scalars)

    def sync(self) -> dict[str, int]:
        """Make the logs durable, and give their sizes."""
        for file in self._files.values():
            os.fsync(file.fileno())
        return {name: os.fstat(file.fileno()).st_size for name, file in self._files.items()}

    def close(self) -> None:
        self._events.close()
        for file in self._files.values():
            with contextlib.suppress(OSError):  # a full disk has been reported by the write that met it
                file.close()

    def _trace(self, episode: Episode, steps: int) -> bytes:
        traces = {key.removesuffix(":trace"): episode.info.get(key, []) for key in self._traces}
        line = {"steps": steps, "env": episode.env, "r": episode.score, "l": episode.length, **traces}
        return json.dumps(line, default=repr).encode() + b"\n"

    def _append(self, name: str, data: bytes) -> None:
        self._files[name].write(data)
        self._files[name].flush()


def short(value: Any) -> Any:
    return float(f"{value:.7g}") if isinstance(value, float) else value

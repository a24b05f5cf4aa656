"""`rollcast track`: follows a run's CSV files, and sends their new rows to its trackers.

It is a process of its own, so nothing that a tracker does can stop, slow or disturb training.
tracking.json has each tracked run's id and the steps that it has been sent, so a resumed run continues it.
"""

import contextlib
import importlib.util
import json
import math
import os
import re
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Protocol

import structlog

from rollcast_config.reading import find_saved_settings
from rollcast_config.settings import flatten
from rollcast_proto.config import Settings
from rollcast_proto.errors import RollcastError, UsageError, missing_extra
from rollcast_proto.secrets import scrubbed, without_secrets
from rollcast_runtime.csv_files import number_in, read_rows
from rollcast_runtime.files import read_json, write_json
from rollcast_runtime.logs import configure_logging
from rollcast_runtime.processes import Child, to_parent
from rollcast_runtime.runfolder import RunFolder
from rollcast_runtime.system import redirect

log = structlog.get_logger()

_POLL_SECONDS = 2.0
_MAX_POLL_SECONDS = 60.0
_FINISH_SECONDS = 60.0
"""How long the end of a run waits for its trackers."""
Scalars = Mapping[str, float]
"""A row's numbers by column. `steps` is always among them."""
_FILES = {"progress.csv": "", "eval.csv": "eval/"}


@contextlib.contextmanager
def tracked(settings: Settings, folder: RunFolder, log_format: str) -> Iterator[None]:
    """A context during which a child process uploads the run's metrics, if the run has trackers."""
    if not (names := settings.get("track", _saved_settings(folder).get("track"))):
        yield
        return
    require_clients(names)
    # The child finishes when its connection closes, so it uploads the last rows even if we are killed.
    follower = Child("track", partial(_follow, folder.pinned(), names, log_format), outlives=True)
    try:
        yield
    finally:
        follower.connection.close()
        if follower.poll(_FINISH_SECONDS) is None:
            follower.kill()
            log.warning(f"a tracker is stuck. To send it the rest, run: rollcast track {folder.path}")


def _follow(folder: RunFolder, names: Sequence[str], log_format: str) -> None:
    configure_logging("track", log_format, "warning")
    redirect(1, 2)  # standard output is for the run's summary
    uploaders = [_Uploader(folder, name) for name in dict.fromkeys(names)]
    pause = _POLL_SECONDS
    while not wait([to_parent()], pause):
        failed = [uploader for uploader in uploaders if not uploader.attempt()]
        pause = min(2 * pause, _MAX_POLL_SECONDS) if failed else _POLL_SECONDS
    if trouble := _finish(uploaders, folder):
        log.warning(trouble)


def require_clients(names: Sequence[str]) -> None:
    for name in names:
        if name not in TRACKERS:
            raise UsageError(f"a tracker must be {' or '.join(TRACKERS)}, not {name!r}.")
        if importlib.util.find_spec(name) is None:
            raise missing_extra(f"tracking with {name}", name)


def track_run(folder: RunFolder, names: Sequence[str]) -> None:
    """Upload the rows that the trackers have not received yet."""
    if not (names := names or _saved_settings(folder).get("track", [])):
        raise UsageError(f"{folder.path} has no tracker. Name one, as in --to mlflow.")
    if not (folder / "progress.csv").exists():
        raise UsageError(f"{folder.path} holds no run. Give the --out folder of one.")
    require_clients(names)
    if trouble := _finish([_Uploader(folder, name) for name in dict.fromkeys(names)], folder):
        raise RollcastError(trouble)


def _finish(uploaders: list["_Uploader"], folder: RunFolder) -> str | None:
    if failed := [uploader.name for uploader in uploaders if not uploader.attempt(last=True)]:
        return f"{failed[0]} lacks some of the run. To send it the rest, run: rollcast track {folder.path}"
    return None


class _Uploader:
    def __init__(self, folder: RunFolder, name: str) -> None:
        self.name = name
        self._folder = folder
        self._tracker: Tracker | None = None
        self._failing = False

    def attempt(self, last: bool = False) -> bool:
        try:
            if (self._folder / "progress.csv").exists():
                self._send_new(last)
        except Exception as error:
            if not self._failing:
                log.warning(
                    f"{self.name} failed, and training is not affected", error=scrubbed(str(error))[:300]
                )
            self._failing = True
        else:
            self._failing = False
        return not self._failing

    def _send_new(self, last: bool) -> None:
        """Updates that a crash made the run repeat have been sent already, with the same numbers."""
        record = (read_json(self._folder / "tracking.json") or {}).get(self.name, {})
        new = {name: self._rows(name, record.get(name, 0)) for name in _FILES}
        if self._tracker is None and any(new.values()):
            self._tracker = TRACKERS[self.name](self._folder, _saved_settings(self._folder), record.get("id"))
            self._save_progress("id", self._tracker.id)
        if self._tracker is None:
            return
        for name, rows in new.items():
            if rows:
                self._tracker.send(rows)
                for steps in [int(row["steps"]) for row in rows if name == "eval.csv"]:
                    if self._folder.video_at(steps).exists():
                        self._tracker.send_video(steps, self._folder.video_at(steps))
                self._save_progress(name, rows[-1]["steps"])
        if last:
            self._tracker.close((read_json(self._folder / "summary.json") or {}).get("status", "interrupted"))

    def _rows(self, name: str, after_steps: float) -> list[Scalars]:
        texts = read_rows(self._folder / name) if (self._folder / name).exists() else []
        return [
            {
                column if column == "steps" else _FILES[name] + column: number
                for column, text in row.items()
                if (number := number_in(text)) is not None and math.isfinite(number)
            }
            for row in texts
            if int(row["steps"]) > after_steps
        ]

    def _save_progress(self, key: str, value: Any) -> None:
        records = read_json(self._folder / "tracking.json") or {}
        records.setdefault(self.name, {})[key] = value
        write_json(self._folder / "tracking.json", records)


def _saved_settings(folder: RunFolder) -> Settings:
    return dict(without_secrets(find_saved_settings(folder.path)))


class Tracker(Protocol):
    id: str

    def __init__(self, folder: RunFolder, settings: Settings, id: str | None) -> None:
        """Open the tracked run with this `id`, or a new one."""

    def send(self, rows: list[Scalars]) -> None: ...

    def send_video(self, steps: int, path: Path) -> None: ...

    def close(self, status: str) -> None:
        """`status` is that of summary.json."""


class Mlflow:
    """MLflow, configured by MLFLOW_TRACKING_URI, and MLFLOW_EXPERIMENT_NAME or MLFLOW_EXPERIMENT_ID."""

    def __init__(self, folder: RunFolder, settings: Settings, id: str | None) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # the follower tries again by itself
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
        from mlflow import MlflowClient, entities

        self._entities = entities
        self._client = client = MlflowClient()
        if id is None:
            id = client.create_run(self._experiment(), run_name=folder.path.name).info.run_id
            texts = {
                key: value if isinstance(value, str) else json.dumps(value)
                for key, value in flatten(settings)
            }
            client.log_batch(
                id, params=[entities.Param(_safe(key), text[:6000]) for key, text in texts.items()]
            )
        self.id: str = str(id)
        client.update_run(self.id, "RUNNING")

    def _experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name and (number := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return number
        experiment = self._client.get_experiment_by_name(name := name or "Default")
        return str(experiment.experiment_id if experiment else self._client.create_experiment(name))

    def send(self, rows: list[Scalars]) -> None:
        now = int(time.time() * 1000)
        metrics = [
            self._entities.Metric(_safe(name), value, now, int(row["steps"]))
            for row in rows
            for name, value in row.items()
        ]
        self._client.log_batch(self.id, metrics)

    def send_video(self, steps: int, path: Path) -> None:
        self._client.log_artifact(self.id, str(path), "videos")

    def close(self, status: str) -> None:
        ending = {"finished": "FINISHED", "failed": "FAILED"}.get(status, "KILLED")
        self._client.set_terminated(self.id, ending)


class Wandb:
    """Weights & Biases, configured by variables such as WANDB_PROJECT. Its files go in the run's folder."""

    def __init__(self, folder: RunFolder, settings: Settings, id: str | None) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self.id = id or uuid.uuid4().hex[:12]
        self._run: Any = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "rollcast"),
            name=os.environ.get("WANDB_NAME", folder.path.name),
            dir=os.environ.get("WANDB_DIR", folder.path),
            id=self.id,
            resume="allow",
            config=settings,
            settings=wandb.Settings(console="off", silent=True),
        )
        # Evaluations come late, and W&B's own step can only rise, so the curves are drawn against `steps`.
        self._run.define_metric("*", step_metric="steps")

    def send(self, rows: list[Scalars]) -> None:
        for row in rows:
            self._run.log(dict(row))

    def send_video(self, steps: int, path: Path) -> None:
        import wandb

        self._run.log({"steps": steps, "eval/video": wandb.Video(str(path), format="mp4")})

    def close(self, status: str) -> None:
        self._run.finish(exit_code=int(status == "failed"))


TRACKERS: dict[str, type[Tracker]] = {"mlflow": Mlflow, "wandb": Wandb}


def _safe(name: str) -> str:
    """MLflow allows few characters in a name, and only a short one that is a tidy relative path."""
    pieces = re.sub(r"[^\w./ -]", "_", name)[:240].split("/")
    return "/".join(re.sub(r"^\.+", "_", piece) or "_" for piece in pieces)[:250]

"""`rollcast.train` and `rollcast.fork`: the commands as functions."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import structlog

from rollcast.flags import Steps, with_groups
from rollcast.frames import is_frame, saved_frame
from rollcast.launch.launcher import launch, launch_fork
from rollcast.launch.options import LaunchOptions, TrainOptions
from rollcast.run_settings import RunKeys, new_folder
from rollcast.steering.callbacks import Callback, require_callables
from rollcast_proto.errors import UsageError
from rollcast_runtime.event_loops import outside_event_loop
from rollcast_runtime.files import read_json
from rollcast_runtime.logs import configure_logging
from rollcast_runtime.runfolder import RunFolder
from rollcast_runtime.service import ServiceOptions
from rollcast_runtime.trust import trusting
from rollcast_runtime.usercode import being_imported


@dataclass(frozen=True)
class Run:
    """A run that has ended: its folder, and the content of its summary.json."""

    path: Path
    summary: dict[str, Any]

    def __fspath__(self) -> str:
        return str(self.path)


@with_groups
def train(
    keys: RunKeys,
    launching: LaunchOptions,
    *,
    out: str | Path | None = None,
    progress: bool = True,
    callbacks: Sequence[Callback | str] | Callback = (),
    trust: bool = False,
) -> Run:
    """Train as `rollcast train` does. `config` is a nested dict of config keys, or a config file.

    Raises UsageError for bad settings and RollcastError if the run fails. Ctrl-C saves a checkpoint,
    and then raises KeyboardInterrupt.
    """
    callbacks = [callbacks] if callable(callbacks) or isinstance(callbacks, str) else list(callbacks)
    options = _options(launching, progress, [own for own in callbacks if not isinstance(own, str)])
    named = [own for own in callbacks if isinstance(own, str)] or None
    if is_frame(keys.data):  # other processes read it, and so does a resume, so the run keeps a copy
        settings = replace(keys, data="data").settings(callbacks=named)
        RunFolder(out := Path(out or new_folder(settings))).require_ours()
        keys = replace(keys, data=saved_frame(keys.data, out))
    settings = keys.settings(callbacks=named)
    with trusting(trust), outside_event_loop():
        return _ended(*launch(settings, None if out is None else Path(out), options))


@with_groups
def fork(
    run: str | Path,
    out: str | Path,
    launching: LaunchOptions,
    *,
    at: Steps = None,
    steps: Steps = None,
    progress: bool = True,
    callbacks: Sequence[Callback] = (),
    trust: bool = False,
) -> Run:
    """Train a new run that is `run` up to the step `at`, as `rollcast fork` does."""
    options = _options(launching, progress, callbacks)
    with trusting(trust), outside_event_loop():
        return _ended(*launch_fork(Path(run), Path(out), at, steps, options))


def _options(launching: LaunchOptions, progress: bool, callbacks: Sequence[Callback]) -> TrainOptions:
    if module := being_imported():
        raise UsageError(
            f"{module} calls rollcast.train as it is imported, "
            "and Rollcast's processes import it to find your code. "
            'Pass the class itself instead of its name, or put that call under `if __name__ == "__main__":`.'
        )
    require_callables(callbacks)
    if not structlog.is_configured():
        configure_logging("train", "text", "warning")
    service = ServiceOptions(log_level="warning")
    return TrainOptions(**vars(launching), service=service, progress=progress, callbacks=callbacks)


def _ended(folder: RunFolder, status: int) -> Run:
    if status:
        raise KeyboardInterrupt if status == 128 + signal.SIGINT else SystemExit(status)
    return Run(folder.path, read_json(folder / "summary.json") or {"status": "interrupted", "steps": 0})

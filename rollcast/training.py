"""`rollcast.train` and `rollcast.fork`: the commands as functions."""

import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import structlog

from rollcast.launch.launcher import launch
from rollcast.launch.options import TrainOptions
from rollcast.run_settings import gather_settings, parse_count, parse_device, parse_duration
from rollcast.steering.callbacks import Callback, require_callables
from rollcast_config.settings import flatten
from rollcast_proto.config import Settings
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


def train(
    env: str | Callable[..., Any] | None = None,
    *,
    steps: int | float | str | None = None,
    seed: int | None = None,
    algo: str | type | None = None,
    out: str | Path | None = None,
    config: Mapping[str, Any] | str | Path | None = None,
    init_from: str | Path | None = None,
    data: str | Path | None = None,
    teacher: str | Path | None = None,
    max_time: float | str | None = None,
    env_servers: int | None = None,
    inference_servers: int | None = None,
    learners: int = 1,
    device: str = "auto",
    progress: bool = True,
    callbacks: Sequence[Callback | str] | Callback = (),
    change: Mapping[str, Any] | None = None,
    stop_at: float | None = None,
    track: str | Sequence[str] | None = None,
    debug: bool = False,
    trust: bool = False,
) -> Run:
    """Train as `rollcast train` does. `config` is a nested dict of config keys, or a config file.

    Raises UsageError for bad settings and RollcastError if the run fails. Ctrl-C saves a checkpoint,
    and then raises KeyboardInterrupt.
    """
    callbacks = [callbacks] if callable(callbacks) or isinstance(callbacks, str) else list(callbacks)
    functions = [callback for callback in callbacks if not isinstance(callback, str)]
    options = _options(env_servers, inference_servers, learners, device, max_time, progress, debug, functions)
    settings = gather_settings(
        env,
        config,
        steps=steps,
        seed=seed,
        algo=algo,
        init_from=init_from,
        data=data,
        teacher=teacher,
        callbacks=[callback for callback in callbacks if isinstance(callback, str)] or None,
        stop_at=stop_at,
        track=track,
    )
    with trusting(trust), outside_event_loop():
        options = replace(options, changes=dict(flatten(change or {})))
        return _run(settings, None if out is None else Path(out), options)


def fork(
    run: str | Path,
    out: str | Path,
    *,
    at: int | float | str | None = None,
    change: Mapping[str, Any] | None = None,
    steps: int | float | str | None = None,
    max_time: float | str | None = None,
    env_servers: int | None = None,
    inference_servers: int | None = None,
    learners: int = 1,
    device: str = "auto",
    progress: bool = True,
    callbacks: Sequence[Callback] = (),
    debug: bool = False,
    trust: bool = False,
) -> Run:
    """Train a new run that is `run` up to the step `at`, as `rollcast fork` does."""
    from rollcast.steering.forks import prepare_fork

    options = _options(env_servers, inference_servers, learners, device, max_time, progress, debug, callbacks)
    counts = parse_count(at, "at"), parse_count(steps, "steps")
    with trusting(trust), outside_event_loop():
        settings = prepare_fork(
            RunFolder(Path(run)), RunFolder(Path(out)), *counts, dict(flatten(change or {}))
        )
        return _run(settings, Path(out), options)


def _options(
    env_servers: int | None,
    inference_servers: int | None,
    learners: int,
    device: str,
    max_time: float | str | None,
    progress: bool,
    debug: bool,
    callbacks: Sequence[Callback],
) -> TrainOptions:
    if module := being_imported():
        raise UsageError(
            f"{module} calls rollcast.train as it is imported, "
            "and Rollcast's processes import it to find your code. "
            'Pass the class itself instead of its name, or put that call under `if __name__ == "__main__":`.'
        )
    require_callables(callbacks)
    if not structlog.is_configured():
        configure_logging("train", "text", "warning")
    return TrainOptions(
        env_servers=env_servers,
        inference_servers=inference_servers,
        learners=learners,
        device=parse_device(device),
        max_seconds=None if max_time is None else parse_duration(str(max_time)),
        service=ServiceOptions(log_level="warning"),
        progress=progress,
        debug=debug,
        callbacks=callbacks,
    )


def _run(settings: Settings, out: Path | None, options: TrainOptions) -> Run:
    folder, status = launch(settings, out, options)
    if status:
        raise KeyboardInterrupt if status == 128 + signal.SIGINT else SystemExit(status)
    return Run(folder.path, read_json(folder / "summary.json") or {"status": "interrupted", "steps": 0})

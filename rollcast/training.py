"""`rollcast.train`: the `train` command as a function."""

import signal
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import structlog

from rollcast.launch.launcher import launch
from rollcast.launch.plan import Launch
from rollcast.run_settings import gather_settings, new_folder, parse_duration
from rollcast_proto.errors import UsageError
from rollcast_runtime.logs import configure_logging
from rollcast_runtime.runfolder import RunFolder, read_json
from rollcast_runtime.usercode import being_imported


@dataclass(frozen=True)
class Run:
    """A run that has ended: its folder, and the content of its summary.json."""

    path: Path
    summary: dict[str, Any]


def train(
    env: str | Callable[..., Any] | None = None,
    *,
    steps: int | float | str | None = None,
    seed: int | None = None,
    algo: str | type | None = None,
    out: str | Path | None = None,
    config: Mapping[str, Any] | str | Path | None = None,
    init_from: str | Path | None = None,
    max_time: float | str | None = None,
    env_servers: int | None = None,
    inference_servers: int | None = None,
    device: str = "auto",
    progress: bool = True,
) -> Run:
    """Train as `rollcast train` does. `config` is a nested dict of config keys, or a config file.

    Raises UsageError for bad settings and RollcastError if the run fails. Ctrl-C saves a checkpoint,
    and then raises KeyboardInterrupt.
    """
    if module := being_imported():
        raise UsageError(
            f"{module} calls rollcast.train as it is imported, "
            "and Rollcast's processes import it to find your code. "
            'Put that call under `if __name__ == "__main__":`.'
        )
    if device not in ("auto", "cpu", "cuda"):
        raise UsageError(f"device must be auto, cpu or cuda, not {device!r}.")
    if any(count is not None and count < 1 for count in (env_servers, inference_servers)):
        raise UsageError("a run needs at least one env server and one inference server.")
    if not structlog.is_configured():
        configure_logging("train", "text", "warning")
    settings = gather_settings(env, config, steps=steps, seed=seed, algo=algo, init_from=init_from)
    folder = RunFolder(Path(out) if out is not None else new_folder(settings))
    seconds = None if max_time is None else parse_duration(str(max_time))
    plan = Launch(env_servers, inference_servers, device, seconds, log_level="warning", progress=progress)
    if status := launch(settings, folder, plan):
        raise KeyboardInterrupt if status == 128 + signal.SIGINT else SystemExit(status)
    return Run(folder.path, read_json(folder / "summary.json") or {"status": "interrupted", "steps": 0})

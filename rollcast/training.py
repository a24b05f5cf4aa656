"""`rollcast.train` and `rollcast.fork`, the Python forms of those commands."""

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
    """A training run that has ended. It is path-like, so it works wherever a run's folder does."""

    path: Path
    """The run's folder."""
    summary: dict[str, Any]
    """The content of summary.json, such as `status`, `steps` and `mean_return`."""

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
    """Train an agent, as `rollcast train` does. Ctrl-C saves a checkpoint, and raises `KeyboardInterrupt`.

    Args:
        env: A Gymnasium id, a name such as `file.py:Class`, or a class or function that makes the env.
        steps: The number of env steps to train for, such as `50_000` or `"1M"`.
        seed: The seed of every random number in the run. The default is 0.
        algo: A built-in algorithm's name, `file.py:Class`, or an `Algorithm` subclass. The default is PPO.
        config: Hyperparameters and other settings, as a nested dictionary or a TOML or YAML file.
        init_from: A run or a policy file whose weights to start from, even of another algorithm. Policies
            and parts of spaces are matched by name. A setting that would change what the weights mean is
            refused.
        data: A dataset, as a path or a DataFrame, for offline learning or as demonstrations.
        teacher: The run or policy file that `algo="distil"` imitates.
        stop_at: Stop once the mean return reaches this value, over ten episodes or more.
        track: `"mlflow"`, `"wandb"`, or a list of both.
        max_time: Save and stop after this long: seconds, or text such as `"8h"`.
        change: Hyperparameters to change from now on when resuming, such as `{"ppo.lr": 1e-4}`.
        debug: Run everything in this process, so that breakpoints work.
        env_servers: The number of env servers. The default is one per core, and at most one per group.
        inference_servers: The number of inference replicas. By default, env servers on a CPU host their own.
        learners: The number of learners that share each gradient step. It must divide `learner.shards`.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"cuda:N"`.
        out: The run's folder, by default a new one under `runs`. If it holds a run, that run resumes.
        progress: Show a progress bar.
        callbacks: Functions that receive an `Update` after every update, or their `file.py:function` names.
        trust: Allow code that a saved run or policy names, but that you have never named yourself.

    Raises:
        UsageError: The settings are invalid.
        RollcastError: The run failed.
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
        return _run_or_raise(*launch(settings, None if out is None else Path(out), options))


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
    """Branch a new run from another and train it, as `rollcast fork` does. Other options are as for `train`.

    Args:
        run: The parent run, which is not modified.
        out: The new run's folder. If it already holds this fork, the fork resumes.
        change: Hyperparameters that differ from the parent's, such as `{"ppo.lr": 1e-4}`.
        at: The step to branch at. The default is the parent's last checkpoint.
        steps: The fork's total length, counted from the parent's start. The default is the parent's.
        progress: Show a progress bar.
        callbacks: Functions that receive an `Update` after every update.
        trust: Allow code that the parent names, but that you have never named yourself.
    """
    options = _options(launching, progress, callbacks)
    with trusting(trust), outside_event_loop():
        return _run_or_raise(*launch_fork(Path(run), Path(out), at, steps, options))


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


def _run_or_raise(folder: RunFolder, status: int) -> Run:
    if status:
        raise KeyboardInterrupt if status == 128 + signal.SIGINT else SystemExit(status)
    return Run(folder.path, read_json(folder / "summary.json") or {"status": "interrupted", "steps": 0})

"""The commands that train whole runs."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from rollcast.cli import options as o
from rollcast.flags import Device, EnvServers, Flag, MaxTime, PlainFlag, Steps
from rollcast.launch.options import LaunchOptions, TrainOptions, quietened
from rollcast.sweeps.trials import SweepOptions, first_env, parse_varied
from rollcast_config.algorithms import is_offline
from rollcast_runtime.files import read_json
from rollcast_runtime.logs import configure_logging
from rollcast_runtime.runfolder import RunFolder
from rollcast_runtime.streams import write_line


def train(
    run: o.RunFlags,
    launching: LaunchOptions,
    service: o.ServiceFlags,
    out: o.Out = None,
    ray: Annotated[str | None, Flag("Have this Ray cluster run the workers.", "ADDRESS")] = None,
    bind: Annotated[str | None, Flag("Let further workers join here.", "HOST:PORT")] = None,
    quiet: Annotated[bool, Flag("Show neither progress nor the summary.")] = False,
    trust: o.Trust = False,
) -> None:
    """Train an agent: start the learner, inference and env servers, and restart any that dies."""
    from rollcast.launch.launcher import launch

    options = TrainOptions(
        **vars(launching),
        service=service.options(),
        bind=o.address(bind, "--bind"),
        ray=ray,
        progress=not quiet,
    )
    options.service.set_up("train")
    _summarise_and_exit(*launch(run.settings(), out, options), options)


def fork(
    run: o.RunPath,
    out: Annotated[Path, PlainFlag("The fork's folder. If it holds this fork, that resumes.", "DIR")],
    launching: LaunchOptions,
    logs: o.LogFlags,
    at: Annotated[str | None, PlainFlag("Where to branch. Default: the last checkpoint.", "STEPS")] = None,
    steps: Steps = None,
    trust: o.Trust = False,
) -> None:
    """Branch a new run from RUN at a given step, and train it. RUN is not modified."""
    from rollcast.launch.launcher import launch_fork

    options = TrainOptions(**vars(launching), service=logs.options())
    options.service.set_up("fork")
    _summarise_and_exit(*launch_fork(run, out, at, steps, options), options)


def sweep(
    run: o.RunFlags,
    out: Annotated[Path, PlainFlag("The sweep's folder. If it holds this sweep, that resumes.", "DIR")],
    search: SweepOptions,
    logs: o.LogFlags,
    vary: Annotated[
        list[str] | None,
        PlainFlag("A list, or a range like {low=1e-4,high=1e-2,log=true}.", "KEY=VALUES", repeatable=True),
    ] = None,
    by: Annotated[
        str | None,
        PlainFlag(
            "The score: a column of progress.csv, or eval.COLUMN. A leading - minimises it. "
            "Default: mean_return, or eval.mean_return for offline algorithms.",
            "COLUMN",
        ),
    ] = None,
    max_time: MaxTime = None,
    env_servers: EnvServers = None,
    device: Device = "auto",
    trust: o.Trust = False,
) -> None:
    """Search over hyperparameters and seeds, and write DIR/results.csv. --max-time limits each run."""
    from rollcast.sweeps.sweep import SweepPlan, run_sweep

    configure_logging("sweep", logs.log_format, logs.log_level)
    varied = parse_varied(vary or (), search=bool(search.trials or search.population))
    settings = replace(run, env=run.env or first_env(varied)).settings()
    service = quietened(logs.options())
    plan = SweepPlan(
        **vars(search),
        settings=settings,
        varied=varied,
        folder=RunFolder(out).pinned(),
        by=by or ("eval.mean_return" if is_offline(settings.get("algo", "ppo")) else "mean_return"),
        training=TrainOptions(
            env_servers=env_servers or None, device=device, max_time=max_time, service=service, progress=False
        ),
        trust=trust,
    )
    status, report = run_sweep(plan)
    if status:
        raise typer.Exit(status)
    print(report)


def _summarise_and_exit(folder: RunFolder, status: int, options: TrainOptions) -> None:
    if options.progress and (summary := read_json(folder / "summary.json")):
        write_line(sys.stdout, json.dumps({"out": str(folder.path), **summary}, indent=2))
        if summary["status"] == "interrupted" and options.service.log_format == "text":
            write_line(sys.stderr, f"To resume, run the same command with --out {folder.path}")
    raise typer.Exit(status)

"""The commands that train whole runs."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from rollcast.cli import options as o
from rollcast.launch.options import TrainOptions
from rollcast.run_settings import parse_changes, parse_count
from rollcast.sweeps.trials import MOST_TRIALS, first_env, parse_varied
from rollcast_config.algorithms import is_offline
from rollcast_proto.config import Settings
from rollcast_runtime.files import read_json
from rollcast_runtime.logs import configure_logging
from rollcast_runtime.runfolder import RunFolder
from rollcast_runtime.service import ServiceOptions
from rollcast_runtime.streams import write_line


def train(
    run: o.RunFlags,
    service: o.ServiceFlags,
    out: o.Out = None,
    max_time: o.MaxTime = None,
    change: o.Changes = None,
    debug: o.Debug = False,
    env_servers: o.EnvServers = None,
    inference_servers: o.InferenceServers = None,
    learners: o.Learners = 1,
    device: o.Device = "auto",
    ray: Annotated[str | None, o.flag("ray", "Have this Ray cluster run the workers.", "ADDRESS")] = None,
    bind: Annotated[str | None, o.flag("bind", "Let further workers join here.", "HOST:PORT")] = None,
    quiet: Annotated[bool, o.flag("quiet", "Show neither progress nor the summary.")] = False,
    trust: o.Trust = False,
) -> None:
    """Train an agent: start the learner, inference and env servers, and restart any that dies."""
    options = TrainOptions(
        env_servers=env_servers,
        inference_servers=inference_servers,
        learners=learners,
        device=device,
        max_seconds=o.seconds(max_time),
        service=service.options(),
        bind=o.address(bind, "--bind"),
        ray=ray,
        progress=not quiet,
        debug=debug,
        changes=parse_changes(change),
    )
    options.service.set_up("train")
    _launch(run.settings(), out, options)


def fork(
    run: o.RunPath,
    out: Annotated[Path, typer.Option(help="The new run's folder. The same one resumes.", metavar="DIR")],
    at: Annotated[
        str | None, typer.Option(help="Where they part; RUN's last checkpoint unless set.", metavar="STEPS")
    ] = None,
    change: o.Changes = None,
    steps: o.Steps = None,
    max_time: o.MaxTime = None,
    debug: o.Debug = False,
    env_servers: o.EnvServers = None,
    inference_servers: o.InferenceServers = None,
    learners: o.Learners = 1,
    device: o.Device = "auto",
    log_format: o.LogFormat = o.Format.text,
    log_level: o.LogLevel = o.Level.info,
    trust: o.Trust = False,
) -> None:
    """Train a new run that is RUN up to a step: weights, optimiser, envs and logs. RUN stays as it is."""
    from rollcast.steering.forks import prepare_fork

    service = ServiceOptions(log_format=log_format.value, log_level=log_level.value)
    service.set_up("fork")
    options = TrainOptions(
        env_servers, inference_servers, learners, device, o.seconds(max_time), service, debug=debug
    )
    counts = parse_count(at, "--at"), parse_count(steps, "--steps")
    _launch(prepare_fork(RunFolder(run), RunFolder(out), *counts, parse_changes(change)), out, options)


def sweep(
    run: o.RunFlags,
    out: Annotated[Path, typer.Option(help="The sweep's folder. The same one resumes.", metavar="DIR")],
    max_time: o.MaxTime = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(
            help="A key's values, as [1e-4,3e-4], or as a range {low=1e-4,high=1e-2,log=true}. Repeatable.",
            metavar="KEY=VALUES",
        ),
    ] = None,
    seeds: Annotated[
        int, typer.Option(help="Runs for each trial, counting up from --seed.", min=1, max=10_000)
    ] = 1,
    trials: Annotated[
        int | None,
        typer.Option(help="Search with Optuna, instead of trying the grid.", min=1, max=MOST_TRIALS),
    ] = None,
    population: Annotated[
        int | None,
        typer.Option(
            help="Train so many side by side, and replace the worse by changed copies of the best.",
            min=2,
            max=1000,
        ),
    ] = None,
    generations: Annotated[int, typer.Option(help="How often a population is judged.", min=1, max=1000)] = 10,
    by: Annotated[
        str | None,
        typer.Option(
            help="The score: a column of progress.csv, or eval.COLUMN. A leading - seeks the lowest. "
            "Unset, mean_return, which for bc and iql is the evaluation's."
        ),
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(help="Runs at a time: 1, or all that Ray can hold.", min=1)
    ] = None,
    ray: Annotated[str | None, o.flag("ray", "Have this Ray cluster train the runs.", "ADDRESS")] = None,
    env_servers: o.EnvServers = None,
    device: o.Device = "auto",
    log_format: o.LogFormat = o.Format.text,
    log_level: o.LogLevel = o.Level.info,
    trust: o.Trust = False,
) -> None:
    """Train a run for each seed and each choice of settings, into DIR/results.csv."""
    from rollcast.sweeps.sweep import SweepPlan, run_sweep

    configure_logging("sweep", log_format, log_level)
    level = "debug" if log_level is o.Level.debug else "warning"
    service = ServiceOptions(log_format=log_format.value, log_level=level)
    varied = parse_varied(vary or (), search=bool(trials or population))
    settings = replace(run, env=run.env or first_env(varied)).settings()
    plan = SweepPlan(
        settings=settings,
        varied=varied,
        folder=RunFolder(out).pinned(),
        seeds=seeds,
        trials=trials,
        population=population,
        generations=generations,
        by=by or ("eval.mean_return" if is_offline(settings.get("algo", "ppo")) else "mean_return"),
        jobs=jobs,
        ray=ray,
        training=TrainOptions(
            env_servers or None, None, 1, device, o.seconds(max_time), service, progress=False
        ),
        trust=trust,
    )
    status, report = run_sweep(plan)
    if status:
        raise typer.Exit(status)
    print(report)


def _launch(settings: Settings, out: Path | None, options: TrainOptions) -> None:
    from rollcast.launch.launcher import launch

    folder, status = launch(settings, out, options)
    if options.progress and (summary := read_json(folder / "summary.json")):
        write_line(sys.stdout, json.dumps({"out": str(folder.path), **summary}, indent=2))
        if summary["status"] == "interrupted" and options.service.log_format == "text":
            write_line(sys.stderr, f"To go on, run the same command with --out {folder.path}")
    raise typer.Exit(status)

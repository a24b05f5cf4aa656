"""The commands that look at envs, configs and runs."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from rollcast.cli import options as o
from rollcast.flags import Algo, ConfigFile, Device, EnvName, MaxTime
from rollcast.run_settings import gather_layers, gather_settings
from rollcast_proto.errors import UsageError
from rollcast_runtime.logs import configure_logging
from rollcast_runtime.runfolder import RunFolder
from rollcast_runtime.system import leave_pid_1


def evaluate(
    run: o.RunPath,
    play: o.PlayFlags,
    lifetime: o.LifetimeFlags,
    logs: o.LogFlags,
    episodes: Annotated[int | None, typer.Option(help="The run's eval.episodes unless set.", min=1)] = None,
    against: Annotated[
        str | None, typer.Option(help="In a game, who takes the other seats.", metavar="random|RUN")
    ] = None,
    baseline: o.Baseline = None,
    data: o.Data = None,
    video: Annotated[Path | None, typer.Option(help="Record the first episode as .mp4 or .gif.")] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Play each policy that a run saves, into eval.csv.")
    ] = False,
    as_json: o.AsJson = False,
    trust: o.Trust = False,
) -> None:
    """Play a trained policy and print its scores, or estimate its return from logged data."""
    if watch:
        configure_logging("eval", logs.log_format, logs.log_level)
        if video or against or baseline or data or play.env or play.config or play.at != "last":
            raise UsageError(
                "--watch plays every saved policy as the run's `eval` table says, so leave out "
                "--at, --env, --against, --baseline, --data, --set and --video."
            )
        leave_pid_1()
        from rollcast.results.watch import watch_run

        return watch_run(RunFolder(run).pinned(), episodes, play.seed, play.sample, lifetime.lifetime())
    show = o.result_printer("eval", logs.log_format, logs.log_level)
    from rollcast.results import judging

    scores = judging.evaluate(
        run, episodes=episodes, against=against, baseline=baseline, data=data, video=video, **play.keywords()
    )
    show(json.dumps(scores.as_dict()) if as_json else scores)


def report(
    run: o.RunPath,
    play: o.PlayFlags,
    out: Annotated[Path | None, typer.Option(help="RUN/report.html unless set.", metavar="FILE.html")] = None,
    baseline: o.Baseline = None,
    data: o.Data = None,
    episodes: Annotated[int | None, typer.Option(help="How many to play; 100 unless set.", min=2)] = None,
    trust: o.Trust = False,
) -> None:
    """Write one HTML file on a trained policy: the verdict, the curves, its limits and what it relies on."""
    show = o.result_printer("report")
    from rollcast.results.report import report as write

    show(write(run, out, baseline=baseline, data=data, episodes=episodes, **play.keywords()))


def diagnose(run: o.RunPath, at: o.At = "last", as_json: o.AsJson = False, trust: o.Trust = False) -> None:
    """Say why a run does not learn: play it beside random and constant actions, and read its logs."""
    show = o.result_printer("diagnose")
    from rollcast.results.diagnosis import diagnose as examine

    diagnosis = examine(run, at=at)
    show(json.dumps(dataclasses.asdict(diagnosis)) if as_json else diagnosis)


def config(
    run: o.RunFlags,
    out: o.Out = None,
    max_time: MaxTime = None,
    device: Device = "auto",
    why: Annotated[bool, typer.Option("--why", help="Print each value with its origin.")] = False,
    trust: o.Trust = False,
) -> None:
    """Print the config that `train` would resolve from the same flags, as TOML."""
    show = o.result_printer("config", log_level="info")
    from rollcast.configuration import describe_config

    show(describe_config(gather_layers(**vars(run)), out, device, why))


def check(
    env: EnvName = None,
    algo: Algo = None,
    config: ConfigFile = None,
    assignments: o.Assignments = None,
    trust: o.Trust = False,
) -> None:
    """Look an env over: its spaces, its preset, mistakes in its API, its speed, and whether it repeats."""
    show = o.result_printer("check", log_level="info")
    from rollcast.check import check_guarded

    show(findings := check_guarded(gather_settings(env, config, assignments, algo=algo)))
    raise typer.Exit(findings.exit_status)


def verify(
    run: o.RunPath,
    as_json: o.AsJson = False,
    device: Device = "auto",
    log_level: o.LogLevel = o.Level.info,
    trust: o.Trust = False,
) -> None:
    """Train again between a run's kept checkpoints, in a scratch folder.

    Exit 1 if that gives other weights.
    """
    show = o.result_printer("verify", log_level=log_level)
    from rollcast.results.verification import verify_run

    verdict = verify_run(RunFolder(run).pinned(), device)
    show(json.dumps(dataclasses.asdict(verdict)) if as_json else verdict)
    raise typer.Exit(0 if verdict.agree else 1)


def status(
    target: Annotated[
        str, typer.Argument(help="A run's folder, or its learner's --http.", metavar="RUN|URL")
    ],
    wait: Annotated[
        bool, typer.Option("--wait", help="Until the run is over. Exit 1 unless it has finished.")
    ] = False,
    as_json: o.AsJson = False,
) -> None:
    """Show a run's progress, its servers and its bottleneck."""
    from rollcast.results.status import await_end, fetch_status, status_text

    found = await_end(target) if wait else fetch_status(target)
    print(json.dumps(found, indent=2) if as_json else status_text(found))
    raise typer.Exit(int(wait and found["status"] != "finished"))


def plot(
    runs: Annotated[
        list[Path], typer.Argument(help="Runs that differ only by seed share a band.", metavar="RUN...")
    ],
    out: Annotated[
        Path | None, typer.Option(help="A .png, .svg or .pdf; plot.png in the first run unless set.")
    ] = None,
    x: Annotated[str, typer.Option("--x", help="The horizontal axis.", metavar="steps|time")] = "steps",
    key: Annotated[
        list[str] | None,
        typer.Option(help="A column of progress.csv, or eval.COLUMN; the info keys unless set."),
    ] = None,
) -> None:
    """Plot returns, evaluations, and any other column."""
    from rollcast.results.plots import plot as draw

    out = out or runs[0] / "plot.png"
    draw(*runs, out=out, x=x, keys=key)
    print(out)


def export(
    run: o.RunPath,
    onnx: Annotated[Path | None, typer.Option(help="The ONNX file to write.", metavar="FILE")] = None,
    c: Annotated[
        Path | None, typer.Option("--c", help="Write policy.h and policy.c here.", metavar="DIR")
    ] = None,
    at: o.At = "last",
    agent: Annotated[
        str | None, typer.Option(help="In a game, this agent's policy. Unset, a file for each policy.")
    ] = None,
    trust: o.Trust = False,
) -> None:
    """Write the greedy policy as ONNX or as C, once the result has been seen to agree with it."""
    if not (onnx or c):
        raise UsageError("say what to write, with --onnx FILE or --c DIR.")
    show = o.result_printer("export", log_level="info")
    from rollcast.results.c_export import export as write

    show(write(run, onnx=onnx, c=c, at=at, agent=agent))


def compare(
    runs: Annotated[list[Path], typer.Argument(help="Runs, or the folders of sweeps.", metavar="RUN...")],
    key: Annotated[
        str, typer.Option(help="The score: a column of progress.csv, or eval.COLUMN.")
    ] = "mean_return",
    as_json: o.AsJson = False,
) -> None:
    """Show the settings that differ between runs, and their scores with intervals across seeds."""
    from rollcast.results.comparison import compare_runs, comparison_text

    rows = compare_runs(runs, key)
    print(json.dumps(rows, indent=2) if as_json else comparison_text(rows))


def reproduce(
    run: o.RunPath,
    fault: Annotated[int | None, typer.Option(help="Which one in RUN/faults; the latest unless set.")] = None,
    env: Annotated[
        str | None, typer.Option(help="The env's name here, if the run's does not lead to it.")
    ] = None,
    pdb: Annotated[bool, typer.Option("--pdb", help="Open the debugger where it fails.")] = False,
    trust: o.Trust = False,
) -> None:
    """Play the steps that led to an env's fault or crash again, in this process. Exit 1 if it fails again."""
    from rollcast.results.reproduction import reproduce as play_again

    configure_logging("reproduce", o.Format.text, o.Level.warning)
    raise typer.Exit(play_again(RunFolder(run).pinned(), fault, env, pdb))


def track(
    run: o.RunPath,
    to: Annotated[
        list[str] | None, typer.Option(help="The run's own unless set.", metavar="mlflow|wandb")
    ] = None,
    log_format: o.LogFormat = o.Format.text,
) -> None:
    """Send a tracker whatever it lacks of a run's curves."""
    from rollcast.steering.tracking import track_run

    configure_logging("track", log_format, o.Level.warning)
    track_run(RunFolder(run).pinned(), to or [])

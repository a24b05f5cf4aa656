"""The commands that look at envs, configs and runs."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from rollcast.cli import options as o
from rollcast.flags import Algo, ConfigFile, Device, EnvName, MaxTime, PlainFlag
from rollcast.run_settings import gather_layers, gather_settings
from rollcast_proto.errors import UsageError
from rollcast_runtime.logs import configure_logging
from rollcast_runtime.runfolder import RunFolder
from rollcast_runtime.system import leave_pid_1


def evaluate(
    run: o.RunPath,
    rollout: o.RolloutFlags,
    lifetime: o.LifetimeFlags,
    logs: o.LogFlags,
    episodes: Annotated[int | None, PlainFlag("Episodes to run. Default: eval.episodes.", min=1)] = None,
    against: Annotated[str | None, PlainFlag("In a multi-agent game, the opponents.", "random|RUN")] = None,
    baseline: o.Baseline = None,
    data: o.Data = None,
    video: Annotated[Path | None, PlainFlag("Record the first episode as .mp4 or .gif.")] = None,
    watch: Annotated[bool, PlainFlag("Evaluate each policy that the run saves, into eval.csv.")] = False,
    as_json: o.AsJson = False,
    trust: o.Trust = False,
) -> None:
    """Evaluate a trained policy in its env, or estimate its return from logged data."""
    if watch:
        configure_logging("eval", logs.log_format, logs.log_level)
        if video or against or baseline or data or rollout.env or rollout.config or rollout.at != "last":
            raise UsageError(
                "--watch evaluates every saved policy as the run's `eval` table says, so leave out "
                "--at, --env, --against, --baseline, --data, --set and --video."
            )
        leave_pid_1()
        from rollcast.results.watch import watch_run

        return watch_run(RunFolder(run).pinned(), episodes, rollout.seed, rollout.sample, lifetime.lifetime())
    show = o.result_printer("eval", logs.log_format, logs.log_level)
    from rollcast.results import judging

    scores = judging.evaluate(
        run,
        episodes=episodes,
        against=against,
        baseline=baseline,
        data=data,
        video=video,
        **rollout.keywords(),
    )
    show(json.dumps(scores.as_dict()) if as_json else scores)


def report(
    run: o.RunPath,
    rollout: o.RolloutFlags,
    out: Annotated[Path | None, PlainFlag("The file. Default: RUN/report.html.", "FILE.html")] = None,
    baseline: o.Baseline = None,
    data: o.Data = None,
    episodes: Annotated[int | None, PlainFlag("Episodes to run. Default: 100.", min=2)] = None,
    trust: o.Trust = False,
) -> None:
    """Write an HTML report on a trained policy: verdict, learning curves, cost limits and key inputs."""
    show = o.result_printer("report")
    from rollcast.results.report import report as write

    show(write(run, out, baseline=baseline, data=data, episodes=episodes, **rollout.keywords()))


def diagnose(run: o.RunPath, at: o.At = "last", as_json: o.AsJson = False, trust: o.Trust = False) -> None:
    """Explain why a run does not learn, from its logs and a comparison with random and constant actions."""
    show = o.result_printer("diagnose")
    from rollcast.results.diagnosis import diagnose as examine

    diagnosis = examine(run, at=at)
    show(json.dumps(dataclasses.asdict(diagnosis)) if as_json else diagnosis)


def config(
    run: o.RunFlags,
    out: o.Out = None,
    max_time: MaxTime = None,
    device: Device = "auto",
    why: Annotated[bool, PlainFlag("Print each value with its origin.")] = False,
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
    """Check an env: its spaces, preset, API mistakes, speed, and whether a seed makes it deterministic."""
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
    """Retrain between a run's checkpoints in a scratch folder, and exit 1 if the weights differ."""
    show = o.result_printer("verify", log_level=log_level)
    from rollcast.results.verification import verify_run

    verdict = verify_run(RunFolder(run).pinned(), device)
    show(json.dumps(dataclasses.asdict(verdict)) if as_json else verdict)
    raise typer.Exit(0 if verdict.agree else 1)


def status(
    target: Annotated[str, PlainFlag("A run's folder, or its learner's --http.", "RUN|URL", name="TARGET")],
    wait: Annotated[bool, PlainFlag("Wait for the run to end, and exit 1 unless it finished.")] = False,
    as_json: o.AsJson = False,
) -> None:
    """Show a run's progress, its servers and its bottleneck."""
    from rollcast.results.status import await_end, fetch_status, status_text

    found = await_end(target) if wait else fetch_status(target)
    print(json.dumps(found, indent=2) if as_json else status_text(found))
    raise typer.Exit(int(wait and found["status"] != "finished"))


def plot(
    runs: Annotated[list[Path], PlainFlag("Runs, or the folders of sweeps.", "RUN...", name="RUNS")],
    out: Annotated[Path | None, PlainFlag("A .png, .svg or .pdf. Default: RUN/plot.png.")] = None,
    x: Annotated[str, PlainFlag("The horizontal axis.", "steps|time")] = "steps",
    key: Annotated[
        list[str] | None, PlainFlag("A column of progress.csv, or eval.COLUMN. Default: the info keys.")
    ] = None,
) -> None:
    """Plot learning curves. Runs that differ only by seed share a median and a band."""
    from rollcast.results.plots import plot as draw

    out = out or runs[0] / "plot.png"
    draw(*runs, out=out, x=x, keys=key)
    print(out)


def export(
    run: o.RunPath,
    onnx: Annotated[Path | None, PlainFlag("The ONNX file to write.", "FILE")] = None,
    c: Annotated[Path | None, PlainFlag("Write policy.h and policy.c here.", "DIR")] = None,
    at: o.At = "last",
    agent: Annotated[str | None, PlainFlag("In a game, this agent's policy. Default: every policy.")] = None,
    trust: o.Trust = False,
) -> None:
    """Export the deterministic policy as ONNX or C, after checking that the export agrees with torch."""
    show = o.result_printer("export", log_level="info")
    from rollcast.results.c_export import export as write

    show(write(run, onnx=onnx, c=c, at=at, agent=agent))


def compare(
    runs: Annotated[list[Path], PlainFlag("Runs, or the folders of sweeps.", "RUN...", name="RUNS")],
    key: Annotated[
        str, PlainFlag("The score: a column of progress.csv, or eval.COLUMN.", "COLUMN")
    ] = "mean_return",
    as_json: o.AsJson = False,
) -> None:
    """Show the settings that differ between runs, and their scores with confidence intervals over seeds."""
    from rollcast.results.comparison import compare_runs, comparison_text

    rows = compare_runs(runs, key)
    print(json.dumps(rows, indent=2) if as_json else comparison_text(rows))


def reproduce(
    run: o.RunPath,
    fault: Annotated[int | None, PlainFlag("A fault's number in RUN/faults. Default: the latest.")] = None,
    env: Annotated[str | None, PlainFlag("The env's name on this machine, if it differs.")] = None,
    pdb: Annotated[bool, PlainFlag("Open the debugger where the env fails.")] = False,
    trust: o.Trust = False,
) -> None:
    """Replay the actions that led to an env's fault or crash, in this process. Exit 1 if it fails again."""
    from rollcast.results.reproduction import reproduce as replay

    configure_logging("reproduce", o.Format.text, o.Level.warning)
    raise typer.Exit(replay(RunFolder(run).pinned(), fault, env, pdb))


def track(
    run: o.RunPath,
    to: Annotated[list[str] | None, PlainFlag("The tracker. Default: the run's own.", "mlflow|wandb")] = None,
    log_format: o.LogFormat = o.Format.text,
) -> None:
    """Upload a run's metrics to MLflow or Weights & Biases, from where the last upload stopped."""
    from rollcast.steering.tracking import track_run

    configure_logging("track", log_format, o.Level.warning)
    track_run(RunFolder(run).pinned(), to or [])

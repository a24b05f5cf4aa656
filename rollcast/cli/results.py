"""The commands that look at envs, configs and runs."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from rollcast.cli import options as o
from rollcast.run_settings import gather_settings
from rollcast_config.reading import parse_assignment
from rollcast_config.settings import merge
from rollcast_proto.errors import UsageError
from rollcast_proto.secrets import without_secrets
from rollcast_runtime.logs import configure_logging
from rollcast_runtime.runfolder import RunFolder
from rollcast_runtime.streams import reserve_stdout
from rollcast_runtime.system import leave_pid_1
from rollcast_runtime.trust import require_trust


def evaluate(
    run: o.RunPath,
    lifetime: o.LifetimeFlags,
    episodes: Annotated[int | None, typer.Option(help="The run's eval.episodes unless set.", min=1)] = None,
    seed: o.EpisodesSeed = None,
    sample: o.Sample = False,
    at: o.At = "last",
    env: o.OtherEnv = None,
    assignments: o.EnvForm = None,
    against: Annotated[
        str | None, typer.Option(help="In a game, who takes the other seats.", metavar="random|RUN")
    ] = None,
    video: Annotated[Path | None, typer.Option(help="Record the first episode as .mp4 or .gif.")] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Play each policy that a run saves, into eval.csv.")
    ] = False,
    as_json: o.AsJson = False,
    log_format: o.LogFormat = o.Format.text,
    log_level: o.LogLevel = o.Level.info,
    trust: o.Trust = False,
) -> None:
    """Play a trained policy, and print its scores."""
    configure_logging("eval", log_format, log_level)
    if watch:
        if video or env or against or assignments or at != "last":
            raise UsageError(
                "--watch plays every saved policy as the run's `eval` table says, so leave out "
                "--at, --env, --against, --set and --video."
            )
        leave_pid_1()
        from rollcast.results.watch import watch_run

        return watch_run(RunFolder(run).pinned(), episodes, seed, sample, lifetime.lifetime())
    from rollcast.results.evaluation import evaluate as play

    result = reserve_stdout()
    settings = merge(*map(parse_assignment, assignments or ()))
    scores = play(
        run,
        at=at,
        env=env,
        episodes=episodes,
        seed=seed,
        sample=sample,
        against=against,
        config=settings,
        video=video,
    )
    print(json.dumps(scores.as_dict()) if as_json else scores, file=result)


def diagnose(run: o.RunPath, at: o.At = "last", as_json: o.AsJson = False, trust: o.Trust = False) -> None:
    """Say why a run does not learn: play it beside random and constant actions, and read its logs."""
    configure_logging("diagnose", o.Format.text, o.Level.warning)
    from rollcast.results.diagnosis import diagnose as examine

    result = reserve_stdout()
    diagnosis = examine(run, at=at)
    print(json.dumps(dataclasses.asdict(diagnosis)) if as_json else diagnosis, file=result)


def config(
    run: o.RunFlags,
    out: o.Out = None,
    max_time: o.MaxTime = None,
    device: o.Device = "auto",
    trust: o.Trust = False,
) -> None:
    """Print the config that `train` would resolve from the same flags, as TOML."""
    from rollcast.placement import device_for
    from rollcast.run_settings import resolve_for_env
    from rollcast_config.reading import read_saved_settings
    from rollcast_config.resolve import resume
    from rollcast_config.settings import to_toml, validate
    from rollcast_env_server.factory.exclusive import keeping_exclusive_envs
    from rollcast_policy.devices import choose_device

    settings = run.settings()
    result = reserve_stdout()
    unknown: set[str] = set()
    if out and (checkpoints := RunFolder(out).checkpoints()) and (out / "config.toml").exists():
        done_steps = int(checkpoints[-1].name.removeprefix("step-"))
        saved = read_saved_settings(out)
        require_trust(saved, out, RunFolder(out).origin(), ["algo"])
        resolved = resume(validate(saved), settings, done_steps)
    else:
        with keeping_exclusive_envs():
            resolved, _ = resolve_for_env(
                settings, choose_device(device_for(device, settings, None)).type == "cuda"
            )
        unknown = set() if "generators" in settings["env"] else {"generators"}  # only playing shows them all
        unknown |= set() if "item_bounds" in settings["env"] else {"item_bounds"}
    shown = validate(without_secrets(resolved.model_dump(exclude_none=True)))
    print(to_toml(shown, exclude={"env": unknown}), end="", file=result)


def check(
    env: o.EnvName = None,
    algo: o.Algo = None,
    config: o.ConfigFile = None,
    assignments: o.Assignments = None,
    trust: o.Trust = False,
) -> None:
    """Look an env over: its spaces, its preset, mistakes in its API, its speed, and whether it repeats."""
    from rollcast.check import check_guarded

    result = reserve_stdout()
    findings = check_guarded(gather_settings(env, config, assignments or (), algo=algo))
    print(findings, file=result)
    raise typer.Exit(findings.exit_status)


def verify(
    run: o.RunPath,
    as_json: o.AsJson = False,
    device: o.Device = "auto",
    log_level: o.LogLevel = o.Level.info,
    trust: o.Trust = False,
) -> None:
    """Train again between a run's kept checkpoints, in a scratch folder.

    Exit 1 if that gives other weights.
    """
    configure_logging("verify", o.Format.text, log_level)
    from rollcast.results.verification import verify_run

    result = reserve_stdout()
    verdict = verify_run(RunFolder(run).pinned(), device)
    print(json.dumps(dataclasses.asdict(verdict)) if as_json else verdict, file=result)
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
    onnx: Annotated[Path, typer.Option(help="The file to write.", metavar="FILE")],
    at: o.At = "last",
    agent: Annotated[
        str | None, typer.Option(help="In a game, this agent's policy. Unset, a file for each policy.")
    ] = None,
    trust: o.Trust = False,
) -> None:
    """Write the greedy policy as ONNX, once ONNX Runtime has been seen to agree with it."""
    from rollcast.results.export import export_onnx

    result = reserve_stdout()
    print(export_onnx(run, onnx.absolute(), at, agent), file=result)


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

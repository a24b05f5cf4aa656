"""The commands that bring data and models in and out."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from rollcast.cli import options as o
from rollcast.run_settings import gather_settings
from rollcast_config.reading import parse_assignment
from rollcast_config.settings import merge
from rollcast_proto.errors import UsageError
from rollcast_runtime.logs import configure_logging
from rollcast_runtime.streams import reserve_stdout


def record(
    run: o.RunPath,
    out: Annotated[str, typer.Option(help="A new folder, or an id such as hopper/mine-v0.", metavar="DATA")],
    episodes: Annotated[int, typer.Option(help="How many.", min=1)] = 100,
    seed: o.EpisodesSeed = None,
    sample: o.Sample = False,
    at: o.At = "last",
    env: o.OtherEnv = None,
    assignments: o.EnvForm = None,
    trust: o.Trust = False,
) -> None:
    """Play a trained policy, and write its episodes as a Minari data set."""
    configure_logging("record", o.Format.text, o.Level.warning)
    from rollcast.results.recording import record as play

    result = reserve_stdout()
    settings = merge(*map(parse_assignment, assignments or ()))
    recorded = play(run, out, episodes=episodes, at=at, env=env, seed=seed, sample=sample, config=settings)
    print(f"{recorded.path}\n{recorded.scores}", file=result)


def import_model(
    model: Annotated[Path, typer.Argument(help="The zip from `model.save`.", metavar="MODEL.zip")],
    out: Annotated[Path, typer.Option(help="The policy file to write.", metavar="FILE")],
    env: Annotated[str | None, typer.Option(help="The env that it was trained on.")] = None,
    normaliser: Annotated[
        Path | None, typer.Option(help="Its saved VecNormalize. That needs --trust.", metavar="FILE")
    ] = None,
    no_normaliser: Annotated[
        bool, typer.Option("--no-normaliser", help="Its observations were not normalised.")
    ] = False,
    config: o.ConfigFile = None,
    assignments: o.EnvForm = None,
    trust: o.Trust = False,
) -> None:
    """Make a policy file of a model from Stable-Baselines3 or sb3-contrib."""
    configure_logging("import", o.Format.text, o.Level.warning)
    from rollcast.importing.models import import_model as convert

    if normaliser and no_normaliser:
        raise UsageError("--normaliser and --no-normaliser contradict each other. Give one of them.")
    result = reserve_stdout()
    settings = gather_settings(env, config, assignments or ())
    stated: Path | Literal[False] | None = False if no_normaliser else normaliser
    convert(model, settings["env"]["id"], out, normaliser=stated, config=settings, trust=trust)
    print(out, file=result)

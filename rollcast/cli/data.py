"""The commands that bring data and models in and out."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from rollcast.cli import options as o
from rollcast.flags import ConfigFile
from rollcast.run_settings import gather_settings
from rollcast_config.settings import split_facts
from rollcast_proto.errors import UsageError


def record(
    run: o.RunPath,
    out: Annotated[str, typer.Option(help="A new folder, or an id such as hopper/mine-v0.", metavar="DATA")],
    play: o.PlayFlags,
    episodes: Annotated[int, typer.Option(help="How many.", min=1)] = 100,
    trust: o.Trust = False,
) -> None:
    """Play a trained policy, and write its episodes as a Minari data set."""
    show = o.result_printer("record")
    from rollcast.results import recording

    recorded = recording.record(run, out, episodes=episodes, **play.keywords())
    show(f"{recorded.path}\n{recorded.scores}")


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
    config: ConfigFile = None,
    assignments: o.EnvForm = None,
    trust: o.Trust = False,
) -> None:
    """Make a policy file of a model from Stable-Baselines3 or sb3-contrib."""
    if normaliser and no_normaliser:
        raise UsageError("--normaliser and --no-normaliser contradict each other. Give one of them.")
    show = o.result_printer("import")
    from rollcast.importing import models

    settings, _ = split_facts(gather_settings(env, config, assignments))
    stated: Path | Literal[False] | None = False if no_normaliser else normaliser
    models.import_model(model, settings["env"]["id"], out, normaliser=stated, config=settings, trust=trust)
    show(out)

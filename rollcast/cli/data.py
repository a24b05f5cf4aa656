"""The commands that bring data and models in and out."""

from pathlib import Path
from typing import Annotated, Literal

from rollcast.cli import options as o
from rollcast.flags import ConfigFile, PlainFlag
from rollcast.run_settings import gather_settings
from rollcast_config.settings import split_facts
from rollcast_proto.errors import UsageError


def record(
    run: o.RunPath,
    out: Annotated[str, PlainFlag("A new folder, or a Minari id such as hopper/mine-v0.", "DATA")],
    rollout: o.RolloutFlags,
    episodes: Annotated[int, PlainFlag("The number of episodes.", min=1)] = 100,
    trust: o.Trust = False,
) -> None:
    """Roll out a trained policy, and save its episodes as a Minari dataset."""
    show = o.result_printer("record")
    from rollcast.results import recording

    recorded = recording.record(run, out, episodes=episodes, **rollout.keywords())
    show(f"{recorded.path}\n{recorded.scores}")


def import_model(
    model: Annotated[Path, PlainFlag("The zip from `model.save`.", "MODEL.zip", name="MODEL")],
    out: Annotated[Path, PlainFlag("The policy file to write.", "FILE")],
    env: Annotated[str | None, PlainFlag("The env that the model was trained on.")] = None,
    normaliser: Annotated[Path | None, PlainFlag("The saved VecNormalize. Needs --trust.", "FILE")] = None,
    no_normaliser: Annotated[bool, PlainFlag("The model's observations were not normalised.")] = False,
    config: ConfigFile = None,
    assignments: o.EnvOverrides = None,
    trust: o.Trust = False,
) -> None:
    """Convert a model from Stable-Baselines3 or sb3-contrib to a policy file."""
    if normaliser and no_normaliser:
        raise UsageError("--normaliser and --no-normaliser contradict each other. Give one of them.")
    show = o.result_printer("import")
    from rollcast.importing import models

    settings, _ = split_facts(gather_settings(env, config, assignments))
    stated: Path | Literal[False] | None = False if no_normaliser else normaliser
    models.import_model(model, settings["env"]["id"], out, normaliser=stated, config=settings, trust=trust)
    show(out)

"""Finds and loads a saved policy, and makes the env that it was trained on."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym

from rollcast.agent import Agent, spec_in
from rollcast.run_settings import name_env
from rollcast_config.settings import validate
from rollcast_env_server.factory.build import Env, build_env
from rollcast_env_server.factory.generators import OwnStreams
from rollcast_env_server.games.game import Game
from rollcast_policy.saved import SavedPolicy
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.gym_spaces import parts_of
from rollcast_proto.packing import padding_observation
from rollcast_runtime.runfolder import RunFolder
from rollcast_runtime.trust import remember, trusting


def find_policy(run: str | Path, at: str | int = "last") -> Path:
    if Path(run).is_file():
        return Path(run)
    if at not in ("last", "best"):
        try:
            at = validate({"eval": {"every_steps": at}}).eval.every_steps
        except UsageError:
            raise UsageError(f"--at must be best, last or a number of steps, not {at!r}.") from None
    return RunFolder(Path(run)).find_policy(at)


def read_policy(run: str | Path, at: str | int = "last") -> SavedPolicy:
    return SavedPolicy.read(find_policy(run, at))


def load(run: str | Path, at: str | int = "last", *, trust: bool = False) -> Agent:
    """Load a trained policy as an `Agent`. No service needs to be running.

    Args:
        run: A run's folder, or a policy file.
        at: `"last"`, `"best"`, or a number of steps, which picks the first policy saved at or after it.
        trust: Allow code that the policy names, but that you have never named yourself.
    """
    with trusting(trust):
        return Agent(read_policy(run, at))


def make_env(
    run: str | Path, *, env: str | Callable[..., Any] | None = None, trust: bool = False, **kwargs: Any
) -> Any:
    """Make one env with a run's wrappers and preprocessing. For a multi-agent game, it is a PettingZoo env.

    Args:
        run: A run's folder, or a policy file.
        env: Another env to use, named as for `train`. It must have the same spaces.
        trust: Allow code that the run names, but that you have never named yourself.
        **kwargs: Arguments for the env, such as `render_mode`.
    """
    with trusting(trust):
        saved, named = read_policy(run), name_env(env)
        remember({"env": {"id": named}})
        config = _with_env(saved.config, named, kwargs)
        saved.require_env(config)
    with contextlib.ExitStack() as on_error:
        made = on_error.enter_context(env_for(config))
        spec_in(made, config, saved)
        on_error.pop_all()
    return made.unwrapped.game if isinstance(made.unwrapped, Game) else made


def env_for(
    config: Config, env_id: str | None = None, streams: OwnStreams | None = None, /, **kwargs: Any
) -> Env:
    env = build_env(_with_env(config, env_id, kwargs).env, config.atari, streams=streams)
    if (frames := config.env.frame_stack) == 1:
        return env
    padding = padding_observation(parts_of(env.observation_space, "observation"), config.env)
    stacked = gym.wrappers.FrameStackObservation(
        env, frames, padding_type="reset" if padding is None else "zero"
    )
    if padding is not None:  # the wrapper's own padding must lie within the space's bounds
        stacked.padding_value = padding
    return stacked


def _with_env(config: Config, env_id: str | None, kwargs: dict[str, Any]) -> Config:
    changes = {"id": env_id or config.env.id, "kwargs": config.env.kwargs | kwargs}
    return config.model_copy(update={"env": config.env.model_copy(update=changes)})

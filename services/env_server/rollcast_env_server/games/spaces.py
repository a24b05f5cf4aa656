"""Sorting a game's agents into kinds with the same spaces."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast_env_server.games.drivers import Moment
from rollcast_env_server.spaces import parts_of
from rollcast_proto.errors import UsageError
from rollcast_proto.games import MASK, STATE, game_spec
from rollcast_proto.spaces import Array, EnvSpec, Family, Kind, Part


def describe_game(game: Any, first: Moment, turns: bool, state: Array | None) -> EnvSpec:
    """`state` is an example of what a central critic sees, if there is one."""
    classic = type(game.unwrapped).__module__.startswith("pettingzoo.classic.")
    family: Family = "board" if classic and len(game.possible_agents) == 2 else "other"
    infos_have_masks = any(isinstance(info, Mapping) and MASK in info for info in first.infos.values())
    central = () if state is None else _state_parts(game, state)
    kinds: dict[EnvSpec, list[str]] = {}
    for agent in game.possible_agents:
        try:
            seen = parts_of(game.observation_space(agent), "observation")
            action = parts_of(game.action_space(agent), "action")
        except UsageError as error:
            raise UsageError(f"for the agent {agent!r}, {error}") from None
        own = tuple(part for part in seen if not part.is_under(MASK))
        masked = (infos_have_masks or own != seen) and any(part.discrete for part in action)
        spec = EnvSpec(family=family, observation=(own or seen) + central, action=action, masked=masked)
        kinds.setdefault(spec, []).append(str(agent))
    listed = [Kind(agents=tuple(agents), spec=spec) for spec, agents in kinds.items()]
    return game_spec(family, list(map(str, game.possible_agents)), listed, turns)


def _state_parts(game: Any, state: Array) -> tuple[Part, ...]:
    space = getattr(game, "state_space", None)
    if not (isinstance(space, spaces.Box) and space.shape == state.shape):
        space = spaces.Box(-np.inf, np.inf, state.shape)
    [part] = parts_of(spaces.Dict({STATE: space}), "observation")
    return (part.model_copy(update={"central": True}),)

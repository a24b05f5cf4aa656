"""A game of several agents travels as one env, so that seeds, replays and batches need not know of agents.

Its observation is a tuple of arrays. For each kind of agent it has [agents, ...] for each of their parts,
and then their masks if they have any. The game's state follows if a critic is to see it, and last comes
whose turn it is, as [agents, 2]. Its action is each agent's wire action in turn. Each agent's reward and
end are columns of the step's schema.
"""

import re
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from rollcast_proto.spaces import Array, EnvSpec

ACTS, FIRST = range(2)
"""The columns of an agent's turn: whether it acts now, and whether for the first time since it joined.
An agent that does not act has a meaningless observation, unless it has just ended and shows its last."""

MASK = "action_mask"
"""The key of an agent's mask, in its observation or its info."""
STATE = "env_state"
"""The key of the game's state among an agent's parts."""

SIDE, SLOT = "opponent_side", "opponent_slot"
"""The extras of self-play: the side that a past version plays, or NOBODY, and that version's slot."""
NOBODY = -1


class Seat:
    """The position of one agent's observation, mask and action within the game's arrays."""

    def __init__(self, game: EnvSpec, name: str) -> None:
        self.name = name
        self.number = game.agents.index(name)
        widths = {agent: kind.spec.action_width for kind in game.kinds for agent in kind.agents}
        ends = list(accumulate(widths[agent] for agent in game.agents))
        self.columns = slice(ends[self.number] - widths[name], ends[self.number])
        first = 0
        for kind in game.kinds:
            own = sum(not part.central for part in kind.spec.observation)
            if name in kind.agents:
                self.spec = kind.spec
                self.row = kind.agents.index(name)
                self.arrays = range(first, first + own)
                self.mask_array = first + own if kind.spec.masked else None
            first += own + kind.spec.masked
        self.state_arrays = range(first, len(game.observation) - 1)


def flat_state(state: Any) -> Array:
    """Turn a game's state into one array. A dictionary's values are concatenated in key order."""
    if isinstance(state, Mapping):
        state = tuple(state[key] for key in sorted(state, key=str))
    if isinstance(state, tuple):
        pieces = [flat_state(inner).ravel() for inner in state]
        return np.concatenate(pieces, dtype=np.result_type(np.float32, *(piece.dtype for piece in pieces)))
    return np.asarray(state)


def team_of(agent: str) -> str:
    """The team of an agent, such as `adversary` for `adversary_2`."""
    return re.sub(r"[_ -]?\d+$", "", agent) or "agent"


def two_sides(game: EnvSpec) -> list[int] | None:
    """Each agent's side, 0 or 1, if there are two agents or two teams."""
    names = list(game.agents) if len(game.agents) == 2 else list(map(team_of, game.agents))
    return [int(name != names[0]) for name in names] if len(set(names)) == 2 else None

"""Each agent's return in each game that ends."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rollcast_learner.data.horizon import Horizon
from rollcast_proto.games import NOBODY, REWARD, SIDE, SLOT
from rollcast_proto.messages import End
from rollcast_proto.spaces import Array


class Results(NamedTuple):
    """Of G games, in (step, env) order."""

    returns: Array  # [G, agents]
    sides: Array  # [G]: the side that a past version played, or NOBODY. A game cut by a fault has NOBODY
    slots: Array  # [G]


class RunningReturns:
    def __init__(self, envs: int, agents: int) -> None:
        self._returns = np.zeros((envs, agents))

    def add(self, games: Horizon) -> Results:
        over = games.ends >= End.TERMINATED
        totals = games.next_observations[-1][..., REWARD].astype(float) * games.valid[..., None]
        running = self._returns * ~games.fresh[:, None]
        for t, ended in enumerate(over):
            totals[t] += running
            running = totals[t] * ~ended[:, None]
        self._returns = running
        sides = np.where(games.valid, games.actions[..., SIDE], NOBODY)
        return Results(totals[over], sides[over].astype(int), games.actions[over][:, SLOT].astype(int))

    def state(self) -> dict[str, Array]:
        return {"returns": self._returns}

    def restore(self, state: Mapping[str, Array]) -> None:
        self._returns = state["returns"]

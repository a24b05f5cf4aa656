"""Self-play: the pool of past versions, the choice of opponents, and the Elo ratings.

Each past version is an immutable file, and only the current opponents are in memory. A past version keeps the
rating that the policy had when it joined the pool.
"""

import math
from collections.abc import Mapping

import numpy as np
import safetensors.torch

from rollcast_learner.data.episodes import Results
from rollcast_learner.data.horizon import Horizon
from rollcast_learner.storage.chunks import ChunkStore, PastVersion
from rollcast_policy.multi_agent import MultiAgentPolicy
from rollcast_proto.config import Config
from rollcast_proto.games import NOBODY, two_sides
from rollcast_proto.seeding import Purpose, stream
from rollcast_proto.spaces import Array

FIRST_RATING = 1200.0
ELO_STEP = 2.0
"""Elo's K-factor. It is small, since one update may have thousands of games."""


class League:
    def __init__(
        self, config: Config, team: MultiAgentPolicy, pool: list[PastVersion], chunks: ChunkStore
    ) -> None:
        """The league modifies `pool` in place."""
        assert team.past is not None
        self._config = config
        self._team = team
        self._past = team.past
        self._pool = pool
        self._chunks = chunks
        self._sides = np.array(two_sides(team.spec))
        self._rating = FIRST_RATING
        self._slot_ratings = np.full(len(self._past.slots), FIRST_RATING)
        self._offers = np.zeros(config.rollout.lag, np.int64)  # the slots of versions that have yet to act

    def begin(self) -> None:
        self._pool.clear()
        self._join(0)
        self._offer(0, 0)

    def advance(self, games: Horizon, results: Results) -> dict[str, float]:
        """Update the rating, the pool and the opponent after training on `games`, and return the metrics."""
        points = self._rate(results)
        version, every = games.number + 1, self._config.selfplay.every_steps
        steps = version * self._config.horizon_steps
        if steps // every > (steps - self._config.horizon_steps) // every:
            self._join(version)
        assert games.last_state is not None
        code, slot = games.last_state[:, -2:].T
        busy = {*slot[(code == 1) | (code == 2)].astype(int).tolist(), *self._offers.tolist()}
        if self._pool and (idle := [place for place in range(len(self._past.slots)) if place not in busy]):
            self._offer(version, idle[0])
        self._offers = np.append(self._offers, int(self._past.offered))[1:]
        return {"elo": self._rating, "pool": len(self._pool)} | (
            {"pool_score": sum(points) / len(points)} if points else {}
        )

    def state(self) -> dict[str, Array]:
        return {
            "rating": np.array([self._rating]),
            "slot_ratings": self._slot_ratings.copy(),
            "offers": self._offers,
        }

    def restore(self, state: Mapping[str, Array]) -> None:
        self._rating = float(state["rating"][0])
        self._slot_ratings = state["slot_ratings"].copy()
        self._offers = state["offers"]

    def _rate(self, results: Results) -> list[float]:
        """Update the rating, and return the policy's points: 1, ½ or 0. The higher mean return wins."""
        first, second = (results.returns[:, self._sides == side].mean(1) for side in (0, 1))
        rated = results.sides != NOBODY
        points = (np.sign(np.where(results.sides == 0, second - first, first - second)[rated]) + 1) / 2
        opponents = self._slot_ratings[results.slots[rated]]
        for point, theirs in zip(points.tolist(), opponents.tolist(), strict=True):
            self._rating += ELO_STEP * (point - expected_score(self._rating, theirs))
        return list(points.tolist())

    def _join(self, version: int) -> None:
        """Add a version. A full pool drops the one closest to its neighbours, so that it spans the run."""
        tensors = {name: t.cpu().contiguous().clone() for name, t in self._team.policies.state_dict().items()}
        chunk = self._chunks.write(safetensors.torch.save(tensors), version, version)
        self._pool.append(PastVersion(**chunk.model_dump(), rating=self._rating))
        if len(self._pool) > self._config.selfplay.pool:
            versions = np.array([past.first for past in self._pool])
            gaps = versions[2:] - versions[:-2]
            del self._pool[1 + int(np.argmin(gaps)) if len(self._pool) > 2 else 0]

    def _offer(self, version: int, slot: int) -> None:
        past = self._pool[
            stream(self._config.seed, Purpose.OPPONENTS, counter=version).integers(len(self._pool))
        ]
        self._past.slots[slot].load_state_dict(safetensors.torch.load(self._chunks.read(past)))
        self._past.offered.fill_(slot)
        self._slot_ratings[slot] = past.rating


def expected_score(rating: float, other: float) -> float:
    return 1 / (1 + math.pow(10, (other - rating) / 400))

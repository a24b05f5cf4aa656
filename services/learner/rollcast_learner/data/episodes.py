"""Episode returns from the raw rewards, and each agent's returns in a game, in (horizon, step, env) order."""

from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rollcast_learner.data.horizon import Horizon
from rollcast_proto.games import NOBODY, SIDE, SLOT
from rollcast_proto.messages import End
from rollcast_proto.spaces import Array

RECENT = 100
MAX_COMPARED = 2000


class Episode(NamedTuple):
    env: int
    score: float
    length: int
    info: dict[str, Any]


class EpisodeTally:
    def __init__(self, envs: int) -> None:
        self._scores = np.zeros(envs)
        self._lengths = np.zeros(envs, np.int64)
        self._recent: deque[tuple[float, int]] = deque(maxlen=RECENT)
        self._infos: dict[str, deque[float]] = {}
        self.count = 0
        self.first_scores = np.zeros(0)
        """The returns of episodes that began in the first horizon. The first to end would be biased short."""
        self.latest_scores = np.zeros(0)
        """The returns of the last tenth of all episodes, or at least of the last 30."""
        self.first_rates = self.latest_rates = np.zeros(0)
        """The reward per step of the same episodes."""

    def means(self) -> tuple[float | None, float | None]:
        """The mean return and length of the last 100 episodes."""
        score, length = np.mean(self._recent, 0).tolist() if self._recent else (None, None)
        return score, length

    def info_means(self) -> dict[str, float]:
        """For each info key, the mean over the last 100 episodes that had a number there."""
        return {key: sum(numbers) / len(numbers) for key, numbers in sorted(self._infos.items())}

    def add(self, horizon: Horizon) -> list[Episode]:
        """Count a horizon's steps, and return the episodes that end in it."""
        if not len(horizon.ends):
            return []
        self._scores[horizon.fresh] = self._lengths[horizon.fresh] = 0
        over = horizon.ends >= End.TERMINATED
        scores, taken = horizon.raw_rewards.copy(), self._lengths + horizon.valid.cumsum(0)
        for row, going_on in zip(scores, (~over).astype(float), strict=True):
            row += self._scores
            self._scores = row * going_on
        in_ended = np.maximum.accumulate(taken * over)  # how many of the steps belong to finished episodes
        lengths, self._lengths = taken - np.vstack([0 * taken[0], in_ended[:-1]]), taken[-1] - in_ended[-1]
        envs = np.nonzero(over)[1].tolist()
        ended = zip(
            envs,
            scores[over].tolist(),
            lengths[over].tolist(),
            horizon.episode_infos or [{}] * len(envs),
            strict=True,
        )
        episodes = [Episode(*fields) for fields in ended if fields[2]]
        if horizon.episodes is not None:
            episodes = [Episode(0, score, length, {}) for score, length in horizon.episodes]
        self._recent.extend((episode.score, episode.length) for episode in episodes[-RECENT:])
        for key, value in (item for episode in episodes for item in episode.info.items()):
            if isinstance(value, int | float):
                self._infos.setdefault(key, deque(maxlen=RECENT)).append(float(value))
        self.count += len(episodes)
        steps, scored = len(over), over & (lengths > 0)
        began = horizon.number * steps + np.arange(1, steps + 1)[:, None] - lengths
        first, rates = scored & (began < steps), scores / lengths.clip(1)
        self.first_scores = np.append(self.first_scores, scores[first])[:MAX_COMPARED]
        self.first_rates = np.append(self.first_rates, rates[first])[:MAX_COMPARED]
        kept = min(max(self.count // 10, 30), MAX_COMPARED)
        self.latest_scores = np.append(self.latest_scores, scores[scored])[-kept:]
        self.latest_rates = np.append(self.latest_rates, rates[scored])[-kept:]
        return episodes

    def state(self) -> dict[str, Array]:
        recent = np.array(self._recent, np.float64).reshape(-1, 2)
        return {
            "scores": self._scores,
            "lengths": self._lengths,
            "recent": recent,
            "first": self.first_scores,
            "latest": self.latest_scores,
            "first_rates": self.first_rates,
            "latest_rates": self.latest_rates,
            "count": np.array(self.count),
            **{f"info/{key}": np.array(numbers) for key, numbers in self._infos.items()},
        }

    def restore(self, state: dict[str, Array]) -> None:
        self._scores = state["scores"].copy()
        self._lengths = state["lengths"].copy()
        self.count = state["count"].item()
        self.first_scores = state.get("first", self.first_scores)  # format 2 has neither
        self.latest_scores = state.get("latest", self.latest_scores)
        self.first_rates = state.get("first_rates", self.first_rates)  # format 3 has neither
        self.latest_rates = state.get("latest_rates", self.latest_rates)
        self._recent.extend((score, int(length)) for score, length in state["recent"].tolist())
        for name in [name for name in state if name.startswith("info/")]:
            self._infos[name.removeprefix("info/")] = deque(state[name].tolist(), RECENT)


class Results(NamedTuple):
    """The outcomes of G finished games, in (step, env) order."""

    returns: Array  # [G, agents]
    sides: Array  # [G]: the side that a past version played, or NOBODY. A game cut by a fault has NOBODY
    slots: Array  # [G]


class RunningReturns:
    def __init__(self, envs: int, agents: int) -> None:
        self._returns = np.zeros((envs, agents))

    def add(self, games: Horizon) -> Results:
        over = games.ends >= End.TERMINATED
        totals = games.agent_rewards.astype(float) * games.valid[..., None]
        running = self._returns * ~games.fresh[:, None]
        for t, ended in enumerate(over):
            totals[t] += running
            running = totals[t] * ~ended[:, None]
        self._returns = running
        sides = np.where(games.valid, games.extras[SIDE], NOBODY)
        return Results(totals[over], sides[over].astype(int), games.extras[SLOT][over].astype(int))

    def state(self) -> dict[str, Array]:
        return {"returns": self._returns}

    def restore(self, state: Mapping[str, Array]) -> None:
        self._returns = state["returns"]

"""One episode in progress: of an agent alone in its env, or of a game."""

from typing import Any

import numpy as np

from rollcast.agent import Agent
from rollcast_env_server.factory.atari import LIFE_LOST
from rollcast_env_server.factory.build import Env
from rollcast_env_server.factory.masks import mask_reader
from rollcast_env_server.games.game import Game
from rollcast_proto.games import two_sides
from rollcast_proto.packing import pack_reward, uniform_actions
from rollcast_proto.spaces import Array

RANDOM = "random"
OUTCOMES = ("wins", "draws", "losses")


class SoloEpisode:
    def __init__(self, env: Env, agent: Agent, begun: tuple[Any, dict[Any, Any]], sample: bool) -> None:
        self._env = env
        self._agent = agent
        self._sample = sample
        self._read_mask = mask_reader(env)
        self._observation, self._last_info = begun
        self._state: Array | None = None
        self.score = 0.0
        self.info: dict[str, Any] = {}

    def step(self) -> tuple[bool, dict[Any, Any]]:
        """Whether the episode is over, and the step's info."""
        agent = self._agent
        mask = self._read_mask(self._last_info) if agent.spec.choices else None
        action, self._state = agent.act(self._observation, self._state, mask, sample=self._sample)
        self._observation, reward, terminated, truncated, self._last_info = self._env.step(action)
        if agent.spec.family == "atari" and self._last_info.get(LIFE_LOST):
            self._state = None  # as in training
        self.score += pack_reward(reward)
        return terminated or truncated, self._last_info


class GameEpisode:
    """Against an `opponent`, the agent takes each side in turn, or each seat if there are not two sides."""

    def __init__(
        self, env: Env, agent: Agent, opponent: Agent | str | None, episode: int, sample: bool, seed: int
    ) -> None:
        assert isinstance(env.unwrapped, Game)
        self._env = env
        self._game = env.unwrapped
        self._agent = agent
        self._opponent = opponent
        self._sample = sample
        self._random = np.random.default_rng([seed, 1])
        if isinstance(opponent, Agent):
            opponent.seed(seed + 1)
        sides = np.array(two_sides(agent.spec) or range(len(agent.spec.agents)))
        self._ours = (sides == episode % (sides.max() + 1)) | (opponent is None)
        self._returns = np.zeros(len(sides))
        self._states: dict[Any, Array | None] = {}

    @property
    def score(self) -> float:
        """The mean return of our agents."""
        return float(self._returns[self._ours].mean())

    @property
    def info(self) -> dict[str, Any]:
        """Who won, by the mean returns; or else each policy's return, if there are several."""
        if self._opponent is not None and not self._ours.all():
            theirs = self._returns[~self._ours].mean()
            return dict(
                zip(
                    OUTCOMES,
                    map(int, (self.score > theirs, self.score == theirs, self.score < theirs)),
                    strict=True,
                )
            )
        policies = self._agent.policies if len(self._agent.policies) > 1 else {}
        return {
            f"{name}/mean_return": float(
                self._returns[[self._agent.of(a) is own for a in self._agent.spec.agents]].mean()
            )
            for name, own in policies.items()
        }

    def step(self) -> tuple[bool, dict[Any, Any]]:
        game = self._game
        actions = {name: self._choose(name, observation) for name, observation in game.moment.acting.items()}
        _, _, terminated, truncated, info = self._env.step(actions)
        self._returns += game.rewards
        for name in game.moment.ended:
            self._states.pop(name, None)
        return terminated or truncated, info

    def _choose(self, name: Any, observation: Any) -> Any:
        seat, mask = self._game.seats[name], self._game.mask(name)
        player = self._agent if self._ours[seat.number] else self._opponent
        if not isinstance(player, Agent):
            return self._game.unpack(name, uniform_actions(seat.spec, self._random, 1, mask)[0])
        action, self._states[name] = player.act(
            observation, self._states.get(name), mask, sample=self._sample, agent=name
        )
        return action

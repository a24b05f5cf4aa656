"""One episode in progress, in a single-agent or a multi-agent env."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollcast.agent import Agent
from rollcast_env_server.factory.atari import LIFE_LOST
from rollcast_env_server.factory.build import Env
from rollcast_env_server.factory.masks import mask_reader
from rollcast_env_server.games.game import Game
from rollcast_policy.acting import Choice
from rollcast_proto.games import two_sides
from rollcast_proto.packing import pack_reward, uniform_actions
from rollcast_proto.spaces import Array

RANDOM = "random"
OUTCOMES = ("wins", "draws", "losses")


@dataclass(slots=True)
class Step:
    """The result of an env's reset or step. A multi-agent step has `choices` instead of `choice`."""

    observation: Any
    info: dict[Any, Any]
    over: bool = False
    reward: float = 0.0
    terminated: bool = False
    choice: Choice | None = None  # the decision that led to this step
    choices: dict[Any, Choice] | None = None  # by agent, except for opponents


Observer = Callable[[Step], None]
"""A callback for each step. It must copy what it keeps, since an env may reuse its arrays."""


class SoloEpisode:
    def __init__(self, env: Env, agent: Agent, sample: bool) -> None:
        self._env = env
        self._agent = agent
        self._sample = sample
        self._read_mask = mask_reader(env)
        self._state: Array | None = None
        self.score = 0.0
        self.info: dict[str, Any] = {}

    def step(self, last: Step) -> Step:
        agent = self._agent
        mask = self._read_mask(last.info) if agent.spec.choices else None
        action, choice = agent.choose(last.observation, self._state, mask, self._sample)
        observation, reward, terminated, truncated, info = self._env.step(action)
        life_lost = agent.spec.family == "atari" and info.get(LIFE_LOST)  # clears the state, as in training
        self._state = None if life_lost else choice.state
        over = bool(terminated or truncated)
        step = Step(observation, info, over, pack_reward(reward), bool(terminated), choice)
        self.score += step.reward
        return step


class GameEpisode:
    """A multi-agent episode. Against an `opponent`, the agent takes each side, or each seat, in turn."""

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
            results = self.score > theirs, self.score == theirs, self.score < theirs
            return dict(zip(OUTCOMES, map(int, results), strict=True))
        policies = self._agent.policies if len(self._agent.policies) > 1 else {}
        seated = [self._agent.of(name) for name in self._agent.spec.agents]
        return {
            f"{name}/mean_return": float(self._returns[[own is policy for own in seated]].mean())
            for name, policy in policies.items()
        }

    def step(self, last: Step) -> Step:
        game = self._game
        choices: dict[Any, Choice] = {}
        actions = {name: self._choose(name, seen, choices) for name, seen in game.moment.acting.items()}
        observation, _, terminated, truncated, info = self._env.step(actions)
        self._returns += game.rewards
        for name in game.moment.ended:
            self._states.pop(name, None)
        return Step(observation, info, bool(terminated or truncated), choices=choices)

    def _choose(self, name: Any, observation: Any, choices: dict[Any, Choice]) -> Any:
        seat, mask = self._game.seats[name], self._game.mask(name)
        player = self._agent if self._ours[seat.number] else self._opponent
        if not isinstance(player, Agent):
            return self._game.unpack(name, uniform_actions(seat.spec, self._random, 1, mask)[0])
        action, choice = player.of(name).choose(observation, self._states.get(name), mask, self._sample)
        self._states[name] = choice.state
        if self._ours[seat.number]:
            choices[name] = choice
        return action

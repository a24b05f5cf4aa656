"""One interface to PettingZoo's two APIs: after each step, who acts next, who was rewarded and who ended."""

import contextlib
import math
import sys
from collections import Counter
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollcast_proto.errors import UsageError
from rollcast_proto.messages import End
from rollcast_proto.packing import BadValue, pack_reward

BROKEN_CONTRACT = "the env breaks PettingZoo's contract"
_MOST_RESPAWNS = 3
"""An agent that ends in more consecutive steps than this is not respawning: the env failed to remove it."""


@dataclass
class Moment:
    """A game's state after a step, in dictionaries keyed by agent. With nobody `acting`, the game is over."""

    acting: dict[Any, Any] = field(default_factory=dict)  # their observations
    ended: dict[Any, tuple[End, Any]] = field(default_factory=dict)  # how, and their last observations
    rewards: Mapping[Any, Any] = field(default_factory=dict)
    infos: Mapping[Any, Any] = field(default_factory=dict)


def contract_error(agent: Any, rule: str) -> UsageError:
    return UsageError(f"{BROKEN_CONTRACT} for the agent {agent!r}: {rule}.")


def _entry(table: Any, agent: Any, name: str) -> Any:
    if not isinstance(table, Mapping) or agent not in table:
        raise contract_error(agent, f"it is in the game, so `{name}` must be a dict with an entry for it")
    return table[agent]


def _end_of(agent: Any, terminations: Any, truncations: Any) -> End:
    if _entry(terminations, agent, "terminations"):
        return End.TERMINATED
    return End.TRUNCATED if _entry(truncations, agent, "truncations") else End.NONE


def make_driver(env: Any) -> "AecDriver | ParallelDriver":
    return AecDriver(env) if isinstance(env, sys.modules["pettingzoo"].AECEnv) else ParallelDriver(env)


class ParallelDriver:
    turns = False

    def __init__(self, env: Any) -> None:
        self._env = env
        self._agents: list[Any] = []
        self._observations: dict[Any, Any] = {}
        self._respawns: dict[Any, int] = {}  # in a row

    def reset(self, seed: int) -> Moment:
        result = self._env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise UsageError(f"{BROKEN_CONTRACT}: `reset` must give observations and infos.")
        observations, infos = result
        self._observations, self._respawns = {}, {}
        self._agents = list(self._env.agents)
        return Moment(self._acting(observations), infos=infos)

    def step(self, actions: Mapping[Any, Any]) -> Moment:
        result = self._env.step(dict(actions))
        if len(result) != 5:
            raise UsageError(f"{BROKEN_CONTRACT}: `step` must give five dicts.")
        observations, rewards, terminations, truncations, infos = result
        moment = Moment(rewards=rewards, infos=infos)
        before, self._agents = self._agents, list(self._env.agents)
        staying = set(self._agents)
        for agent in before:
            if agent in actions:
                _entry(rewards, agent, "rewards")
            elif agent in staying and agent not in terminations:
                continue  # it sits out
            if end := _end_of(agent, terminations, truncations):
                last = observations.get(agent) if isinstance(observations, Mapping) else None
                if end is End.TRUNCATED:  # its value is bootstrapped, so it needs an observation
                    last = _entry(self._observations | dict(observations), agent, "observations")
                moment.ended[agent] = end, last
            elif agent not in staying:
                raise contract_error(agent, "it left `env.agents`, so it must be terminated or truncated")
        if staying - moment.ended.keys():  # so one that has ended and is still listed has respawned
            respawned = staying & moment.ended.keys()
            self._respawns = {agent: self._respawns.get(agent, 0) + 1 for agent in respawned}
            for agent in [agent for agent, count in self._respawns.items() if count > _MOST_RESPAWNS]:
                raise contract_error(agent, "it has ended, so it must be removed from `env.agents`")
            moment.acting = self._acting(observations)
        return moment

    def observe(self, agent: Any) -> Any:
        """The agent's latest observation, or None if it has had none yet."""
        return self._observations.get(agent)

    def _acting(self, observations: Any) -> dict[Any, Any]:
        """The observations of the agents who act next. An agent with no observation skips the step."""
        given = observations if isinstance(observations, Mapping) else {}
        shown = {agent: given[agent] for agent in self._agents if agent in given}
        if self._agents and not shown:
            _entry(observations, self._agents[0], "observations")
        self._observations |= shown
        return shown


class AecDriver:
    """Takes the `step(None)` turns of ended agents itself, so that they do not count as steps."""

    turns = True

    def __init__(self, env: Any) -> None:
        self._env = env

    def reset(self, seed: int) -> Moment:
        self._env.reset(seed=seed)
        self._owed = Counter[Any]()  # by `rewards`, since each agent's last move
        self._earned = Counter[Any]()  # and since the reset
        self._accumulates = False
        return self._next(Moment())

    def step(self, actions: Mapping[Any, Any]) -> Moment:
        env = self._env
        before = list(env.agents)
        env.step(*actions.values())
        moment = Moment(rewards=dict(env.rewards))
        for agent in actions:
            self._owed[agent] = 0
        with contextlib.suppress(BadValue):  # which `Game` reports
            paid: Any = {
                agent: pack_reward(reward)
                for agent, reward in moment.rewards.items()
                if type(reward) is not int or reward
            }
            self._owed.update(paid)
            self._earned.update(paid)
        self._next(moment)
        for agent in set(before) - {*env.agents, *moment.ended}:
            raise contract_error(agent, "it may leave `env.agents` only after it ends and steps with None")
        return moment

    def observe(self, agent: Any) -> Any:
        return self._env.observe(agent)

    def _next(self, moment: Moment) -> Moment:
        env = self._env
        moment.infos = dict(env.infos)
        while env.agents:
            if (agent := env.agent_selection) not in env.agents:
                raise contract_error(agent, "it is the `agent_selection`, so it must be in `env.agents`")
            if moment.rewards:
                self._require_agreement(agent)
            if not (end := _end_of(agent, env.terminations, env.truncations)):
                moment.acting = {agent: env.observe(agent)}
                break
            if agent in moment.ended:
                raise contract_error(agent, "it has ended, so `step(None)` must remove it from `env.agents`")
            moment.ended[agent] = end, deepcopy(env.observe(agent))
            env.step(None)
        return moment

    def _require_agreement(self, agent: Any) -> None:
        """Check `last()` against the sum of `rewards`. It may also stay at 0, or never be cleared."""
        told = getattr(self._env, "_cumulative_rewards", {}).get(agent, 0)
        self._accumulates = self._accumulates or bool(np.any(told))
        sums = self._owed[agent], self._earned[agent]
        if self._accumulates and not any(
            math.isclose(np.sum(told), own, rel_tol=1e-4, abs_tol=1e-5) for own in sums
        ):
            raise contract_error(
                agent,
                f"`last()` gives it {told} since its last move, but `rewards` added up to {sums[0]}. "
                "After each step, `rewards` must hold that step's rewards alone: clear it as a step begins",
            )

"""PettingZoo's two APIs as one: after each step, who acts next, who was paid, and who has ended."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from rollcast_proto.errors import UsageError
from rollcast_proto.messages import End


@dataclass
class Moment:
    """By agent. With nobody `acting`, the game is over."""

    acting: dict[Any, Any] = field(default_factory=dict)  # their observations
    ended: dict[Any, tuple[End, Any]] = field(default_factory=dict)  # how, and their last observations
    rewards: Mapping[Any, Any] = field(default_factory=dict)
    infos: Mapping[Any, Any] = field(default_factory=dict)


def broken(agent: Any, rule: str) -> UsageError:
    return UsageError(f"the env breaks PettingZoo's contract for the agent {agent!r}: {rule}.")


def _entry(table: Any, agent: Any, name: str) -> Any:
    if not isinstance(table, Mapping) or agent not in table:
        raise broken(agent, f"it is in the game, so `{name}` must be a dict with an entry for it")
    return table[agent]


def _end_of(agent: Any, terminations: Any, truncations: Any) -> End:
    if _entry(terminations, agent, "terminations"):
        return End.TERMINATED
    return End.TRUNCATED if _entry(truncations, agent, "truncations") else End.NONE


class Together:
    """The parallel API."""

    turns = False

    def __init__(self, env: Any) -> None:
        self._env = env
        self._observations: Mapping[Any, Any] = {}

    def reset(self, seed: int) -> Moment:
        result = self._env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise UsageError(
                "the env breaks PettingZoo's contract: `reset` must give observations and infos."
            )
        self._observations, infos = result
        return Moment(self._of(self._env.agents), infos=infos)

    def step(self, actions: Mapping[Any, Any]) -> Moment:
        result = self._env.step(dict(actions))
        if len(result) != 5:
            raise UsageError("the env breaks PettingZoo's contract: `step` must give five dicts.")
        self._observations, rewards, terminations, truncations, infos = result
        moment, staying = Moment(rewards=rewards, infos=infos), list(self._env.agents)
        for agent in actions:
            _entry(rewards, agent, "rewards")
            if end := _end_of(agent, terminations, truncations):
                moment.ended[agent] = end, self.observe(agent) if end is End.TRUNCATED else None
            elif agent not in staying:
                raise broken(agent, "it left `env.agents`, so it must be terminated or truncated")
        if going_on := [agent for agent in staying if agent not in moment.ended]:
            for agent in moment.ended.keys() & staying:
                raise broken(agent, "it has ended, so it must be removed from `env.agents`")
            moment.acting = self._of(going_on)
        return moment

    def observe(self, agent: Any) -> Any:
        return _entry(self._observations, agent, "observations")

    def _of(self, agents: list[Any]) -> dict[Any, Any]:
        return {agent: self.observe(agent) for agent in agents}


class InTurn:
    """The AEC API. The turns of agents who have ended are taken here, and are no steps."""

    turns = True

    def __init__(self, env: Any) -> None:
        self._env = env

    def reset(self, seed: int) -> Moment:
        self._env.reset(seed=seed)
        return self._next(Moment())

    def step(self, actions: Mapping[Any, Any]) -> Moment:
        env = self._env
        before = list(env.agents)
        env.step(*actions.values())
        moment = self._next(Moment(rewards=dict(env.rewards)))
        for agent in set(before) - {*env.agents, *moment.ended}:
            raise broken(agent, "it may leave `env.agents` only once it has ended and had its turn with None")
        return moment

    def observe(self, agent: Any) -> Any:
        return self._env.observe(agent)

    def _next(self, moment: Moment) -> Moment:
        env = self._env
        moment.infos = dict(env.infos)
        while env.agents:
            if (agent := env.agent_selection) not in env.agents:
                raise broken(agent, "it is the `agent_selection`, so it must be in `env.agents`")
            if not (end := _end_of(agent, env.terminations, env.truncations)):
                moment.acting = {agent: env.observe(agent)}
                break
            if agent in moment.ended:
                raise broken(agent, "it has ended, so `step(None)` must remove it from `env.agents`")
            moment.ended[agent] = end, deepcopy(env.observe(agent)) if end is End.TRUNCATED else None
            env.step(None)
        return moment

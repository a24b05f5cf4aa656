"""Rollouts of a policy beside random and constant actions, all from the same seeds."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from rollcast.agent import Agent
from rollcast.results.evaluation import Match, Played, play_guarded
from rollcast.results.players import Observer, Step
from rollcast_env_server.factory.build import Env
from rollcast_policy.acting import Choice
from rollcast_proto.messages import SUCCESS
from rollcast_proto.packing import pack_part, uniform_actions
from rollcast_proto.spaces import Array, EnvSpec

POLICY, SAMPLED, RANDOM = "the policy", "the policy with its noise", "random play"
MOST_CONSTANTS = 4
MOST_ELEMENTS = 24
MOST_FAULTS = 10
"""The rollouts stop at this many env faults, since each costs a new process, and a hang its timeout."""
ELEMENT_STARTS = 5
"""For this many seeds, random play is repeated with each element of the action perturbed in turn."""

Script = Callable[[Array, Array | None], Array]
"""Maps random actions [1, width] and their masks to the actions that are taken."""


@dataclass(frozen=True)
class Outcome:
    score: float
    length: int
    terminated: bool
    success: bool | None
    least_reward: float
    most_reward: float
    rewards: int  # a checksum of them all
    observations: int  # likewise
    observation_changed: bool


@dataclass(frozen=True)
class Plays:
    """Outcomes by player and by start, which is a seed. An episode in which the env failed is missing."""

    outcomes: dict[str, dict[int, Outcome]]
    constants: list[str]
    elements: dict[str, dict[int, Outcome]]  # by the element that was changed
    faults: list[str]

    @property
    def cut_short(self) -> bool:
        return len(self.faults) >= MOST_FAULTS

    def scores(self, player: str) -> Array:
        return np.array([outcome.score for outcome in self.outcomes[player].values()])

    def gains(self, player: str, other: str) -> Array:
        """The paired differences of two players' returns, one for each start."""
        own, others = self.outcomes[player], self.outcomes[other]
        return np.array([own[start].score - others[start].score for start in own if start in others])

    def surest(self, constants: list[str]) -> str:
        """The constant with the highest lower confidence bound on its gain, so that luck does not choose."""

        def bound(name: str) -> float:
            gains = self.gains(name, POLICY)
            return float(gains.mean() - 2 * gains.std() / len(gains) ** 0.5)

        return max(constants, key=bound)

    def by_start(self) -> list[dict[str, Outcome]]:
        starts = sorted({start for own in self.outcomes.values() for start in own})
        return [{name: own[s] for name, own in self.outcomes.items() if s in own} for s in starts]


def play_all(agent: Agent, starts: int) -> Plays:
    match = _RoundRobin(agent, agent.config.seed)
    scores = play_guarded(match, match.episodes_for(starts), MOST_FAULTS)
    outcomes: dict[str, dict[int, Outcome]] = {name: {} for name in match.players}
    for info in scores.infos:
        outcomes[info["player"]][info["start"]] = info["outcome"]
    changed = {name: outcomes.pop(name) for name in _changed_elements(agent.spec)}
    return Plays(outcomes, match.constants, changed, scores.faults)


class _RoundRobin(Match):
    """Cycles through the players for each start. The perturbed players run only for the first few starts."""

    @cached_property
    def players(self) -> dict[str, Match]:
        greedy, spec = Match(self.agent, self.seed), self.agent.spec
        scripts = {RANDOM: _unchanged} | _constants(spec) | _changed_elements(spec)
        return {POLICY: greedy, SAMPLED: replace(greedy, sample=True)} | self._scripted(scripts)

    @property
    def constants(self) -> list[str]:
        return list(_constants(self.agent.spec))

    def _scripted(self, scripts: dict[str, Script]) -> dict[str, Match]:
        return {name: Match(_Scripted(self.agent, script), self.seed) for name, script in scripts.items()}

    @cached_property
    def _regular_players(self) -> int:
        return len(self.players.keys() - _changed_elements(self.agent.spec))

    def episodes_for(self, starts: int) -> int:
        return ELEMENT_STARTS * len(self.players) + (starts - ELEMENT_STARTS) * self._regular_players

    def play(self, env: Env, episode: int, *observers: Observer) -> Played:
        start, turn = divmod(episode, len(self.players))
        if start >= ELEMENT_STARTS:
            perturbed_episodes = ELEMENT_STARTS * (len(self.players) - self._regular_players)
            start, turn = divmod(episode - perturbed_episodes, self._regular_players)
        name = list(self.players)[turn]
        steps: list[tuple[int, float, bool]] = []

        def observe(step: Step) -> None:
            frames = self.agent.config.env.frame_stack
            parts = (pack_part(part, step.observation, frames) for part in self.agent.spec.observation)
            checksum = zlib.crc32(b"".join(part.tobytes() for part in parts))
            steps.append((checksum, step.reward, step.terminated))

        played = self.players[name].play(env, start, *observers, observe)
        seen, (_, *rewards), terminated = zip(*steps, strict=True)
        success = played.info.get(SUCCESS)
        outcome = Outcome(
            score=played.score,
            length=played.length,
            terminated=terminated[-1],
            success=None if success is None else bool(success),
            least_reward=min(rewards),
            most_reward=max(rewards),
            rewards=zlib.crc32(np.array(rewards).tobytes()),
            observations=zlib.crc32(np.array(seen).tobytes()),
            observation_changed=len(set(seen)) > 1,
        )
        return played._replace(info={"player": name, "start": start, "outcome": outcome})


class AgainstConstants(_RoundRobin):
    """Only the policy and the constant actions play."""

    @cached_property
    def players(self) -> dict[str, Match]:
        policy = Match(self.agent, self.seed, self.sample)
        return {POLICY: policy} | self._scripted(_constants(self.agent.spec))


def random_agent(agent: Agent) -> Agent:
    return _Scripted(agent, _unchanged)


class _Scripted(Agent):
    def __init__(self, agent: Agent, script: Script) -> None:
        super().__init__(agent.saved)
        self._script = script

    def _decide(self, rows: Sequence[Any], state: Array | None, masks: Array | None, sample: bool) -> Choice:
        self._observations(rows, acting=True)  # so that an invalid observation is still refused
        return Choice(self._script(uniform_actions(self.spec, self._random, 1, masks), masks), None, {})


def _unchanged(actions: Array, masks: Array | None) -> Array:
    return actions


def _constants(spec: EnvSpec) -> dict[str, Script]:
    """Constant actions across the action range. Where a mask forbids the constant, the action is random."""
    centre, reach = spec.action_span()
    options = np.array(spec.choices, np.int64)

    def box_at(share: float) -> Array:
        box: Array = centre + (2 * share - 1) * reach
        return box

    def constant(box: Array, share: float) -> Script:
        chosen = np.rint(share * (options - 1)).astype(np.int64)
        wanted = np.concatenate([box, chosen])[None]

        def script(actions: Array, masks: Array | None) -> Array:
            allowed = np.ones(wanted.shape, bool)
            if masks is not None:
                allowed[:, spec.continuous :] = masks[:, options.cumsum() - options + chosen]
            return np.where(allowed, wanted, actions)

        return script

    if spec.continuous:
        shares = {"lowest": 0.0, "middle": 0.5, "highest": 1.0}
        scripts = {f"always the {name} action": constant(box_at(own), own) for name, own in shares.items()}
        idle = np.clip(0, box_at(0), box_at(1))  # doing nothing is usually zero, wherever the middle is
        if not any(np.allclose(idle, box_at(share)) for share in shares.values()):
            scripts["always the action nearest to zero"] = constant(idle, 0)
        return scripts
    last = int(options.max()) - 1
    tried = sorted({round(n * last / (MOST_CONSTANTS - 1)) for n in range(MOST_CONSTANTS)})
    return {f"always option {option}": constant(centre, option / max(1, last)) for option in tried}


def _changed_elements(spec: EnvSpec) -> dict[str, Script]:
    """Random play with one action element mirrored or, if discrete, moved to its next value."""
    centre, reach = spec.action_span()

    def changed(element: int) -> Script:
        def script(actions: Array, masks: Array | None) -> Array:
            if element < spec.continuous:
                actions[:, element] = 2 * centre[element] - actions[:, element]
            else:
                actions[:, element] = (actions[:, element] + 1) % spec.choices[element - spec.continuous]
            return actions

        return script

    free = [*(reach > 0), *(options > 1 and not spec.masked for options in spec.choices)]
    parts = sorted(spec.action, key=lambda part: part.discrete)
    names = [
        f"{part.name if part.path else 'action'}[{place}]" for part in parts for place in range(part.size)
    ]
    if not 1 < len(names) <= MOST_ELEMENTS:
        return {}
    return {name: changed(element) for element, name in enumerate(names) if free[element]}

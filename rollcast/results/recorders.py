"""Observers that keep each agent's episodes as named columns, in the form that Minari stores."""

import contextlib
from collections import defaultdict
from dataclasses import replace
from typing import Any
from urllib.parse import quote

import numpy as np
import torch
from gymnasium import Space, spaces

from rollcast.results.players import Step
from rollcast_env_server.envs.infos import StepInfos
from rollcast_env_server.factory.build import Env
from rollcast_env_server.factory.masks import mask_reader
from rollcast_env_server.games.game import Game
from rollcast_learner.datasets.spaces import RECORDED_EXTRAS, storable_space
from rollcast_proto.config import EnvConfig
from rollcast_proto.errors import UsageError
from rollcast_proto.games import MASK
from rollcast_proto.gate import ActionGate, nest
from rollcast_proto.gym_spaces import parts_of
from rollcast_proto.messages import End
from rollcast_proto.nesting import value_at
from rollcast_proto.packing import EXECUTED, BadValue, flat_mask, pack_action, pack_part, pack_reward
from rollcast_proto.padding import array_parts, from_tables
from rollcast_proto.spaces import EnvSpec, Part


class EpisodeRecorder:
    """Records one episode as named columns. Of each frame stack, only the newest frame is kept."""

    def __init__(
        self, seen: Space[Any], action: Space[Any], spec: EnvSpec, config: EnvConfig, agent: Any = None
    ) -> None:
        self.agent = agent
        self._spec = spec
        self._frames = config.frame_stack
        trained_parts = [part for part in spec.observation if not part.central]
        self._parts = [  # the env's own, with the agent's bounds and precision
            part.changed(wide=part.wide or trained.wide, shape=trained.shape if part.padded else part.shape)
            for part, trained in zip(parts_of(seen, "observation"), trained_parts, strict=True)
        ]
        self.spaces = storable_space(seen, self._parts), action
        self.rewards: list[float] = []
        self._step_infos = StepInfos(config.step_keys, 1)
        self._observed: list[list[Any]] = [[] for _ in self._parts]
        self._actions: list[Any] = []
        self._terminated = False
        self._infos: dict[str, list[Any]] = defaultdict(list)
        self._extras: dict[str, list[Any]] = defaultdict(list)

    def add(self, step: Step, mask: Any) -> None:
        unseen = step.terminated and step.observation is None  # as in games; repeat the last one
        for rows, part in zip(self._observed, self._parts, strict=True):
            rows.append(rows[-1] if unseen else self._copy_of(part, step.observation))
        # Training does not read the infos of a reset.
        with contextlib.suppress(*() if step.choice else (UsageError, BadValue)):
            self._step_infos.read(0, step.info)
        for key, number in zip(self._step_infos.keys, self._step_infos.values[0], strict=True):
            self._infos[key].append(number)
        if self._spec.masked:  # an env may give no mask after its last step
            allowed = np.ones(sum(self._spec.choices), bool) if mask is None else flat_mask(mask).copy()
            self._infos[MASK].append(allowed)
        if step.choice:
            executed = step.info.get(EXECUTED)
            self._actions.append(
                step.choice.actions[0].copy() if executed is None else pack_action(self._spec, executed)
            )
            self.rewards.append(step.reward)
            self._terminated = step.terminated
            for name, extra in step.choice.extras.items():
                own = extra.float() if extra.dtype == torch.bfloat16 else extra
                self._extras[name].append(own.numpy()[0].copy())

    def episode(self) -> dict[str, Any]:
        """The fields of a Minari episode. Each info has a row for the reset, which for an extra is zeros."""
        last = np.arange(len(self.rewards)) == len(self.rewards) - 1
        ends = {"terminations": last & self._terminated, "truncations": last & (not self._terminated)}
        infos: dict[str, Any] = {name: np.array(rows) for name, rows in self._infos.items()}
        for name, rows in self._extras.items():
            infos[f"{RECORDED_EXTRAS}/{quote(name, safe='')}"] = np.array([np.zeros_like(rows[0]), *rows])
        leaves: list[tuple[Part, Any]] = []
        for part, rows in zip(self._parts, self._observed, strict=True):
            column: Any = rows if part.kind == "text" else np.array(rows)
            arrays = from_tables(part, column) if part.kind == "items" else [column]
            leaves += zip(array_parts(part), arrays, strict=True)
        observations = nest(sorted(leaves, key=lambda leaf: leaf[0].path))  # an item's choices come last
        actions = ActionGate(self._spec).batch(np.array(self._actions), None)
        rewards = np.array(self.rewards)
        return {"observations": observations, "actions": actions, "rewards": rewards, "infos": infos} | ends

    def _copy_of(self, part: Part, observation: Any) -> Any:
        """A copy of one part. A Box that is declared float32 but holds float64 keeps its precision."""
        if part.kind == "items":
            return pack_part(part, observation)
        if part.kind == "text":
            return str(value_at(observation, part.path))
        dtype = np.float64 if part.wide and part.dtype == "float32" else part.dtype
        return np.reshape(value_at(observation, part.path), (self._frames, *part.shape))[-1].astype(dtype)


class SoloRecorder:
    def __init__(self, env: Env, spec: EnvSpec, config: EnvConfig) -> None:
        seen = (env.env if config.frame_stack > 1 else env).observation_space  # type: ignore[attr-defined]
        self.episodes = [EpisodeRecorder(seen, env.action_space, spec, config)]
        self._read_mask = mask_reader(env) if spec.masked else lambda info: None

    def add(self, step: Step) -> None:
        self.episodes[0].add(step, self._read_mask(step.info))


class GameRecorder:
    """Records each life of each agent as an episode, with the steps that training would give it.

    A step runs from an action to the agent's next turn or its end, and earns every reward in between.
    """

    def __init__(self, game: Game, config: EnvConfig) -> None:
        self._game = game
        self._config = config
        self.episodes: list[EpisodeRecorder] = []
        self._lives: dict[Any, EpisodeRecorder] = {}
        self._open: dict[Any, Step] = {}
        self._dead: dict[Any, EpisodeRecorder] = {}  # whose last action still earns any late rewards

    def add(self, step: Step) -> None:
        game, moment = self._game, self._game.moment
        for agent, choice in (step.choices or {}).items():
            if not self._lives[agent].rewards:
                self.episodes.append(self._lives[agent])
            self._open[agent] = Step(None, {}, choice=choice)
        for agent, reward in moment.rewards.items():
            if agent in self._open:
                self._open[agent].reward += pack_reward(reward)
            elif agent in self._dead:
                self._dead[agent].rewards[-1] += pack_reward(reward)
        for agent, (end, observation) in moment.ended.items():
            if last := self._open.pop(agent, None):
                self._close(agent, replace(last, terminated=end is End.TERMINATED), observation)
                self._dead |= {agent: self._lives[agent]} if end is End.TERMINATED else {}
        for agent, observation in moment.acting.items():
            if agent not in self._open:
                self._dead.pop(agent, None)
                seen, spec = _without_mask(game.game.observation_space(agent)), game.seats[agent].spec
                action = game.game.action_space(agent)
                self._lives[agent] = EpisodeRecorder(seen, action, spec, self._config, agent)
            self._close(agent, self._open.pop(agent, Step(None, {})), observation)

    def _close(self, agent: Any, step: Step, observation: Any) -> None:
        info = self._game.moment.infos.get(agent) or {}
        self._lives[agent].add(replace(step, observation=observation, info=info), self._game.mask(agent))


def _without_mask(space: Space[Any]) -> Space[Any]:
    if isinstance(space, spaces.Dict) and len(space) > 1:
        return spaces.Dict([(key, inner) for key, inner in space.items() if key != MASK])
    return space

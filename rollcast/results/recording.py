"""`rollcast record`: a policy's episodes as a Minari data set."""

import contextlib
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import gymnasium as gym
import numpy as np
import torch

from rollcast.agent import load
from rollcast.results.evaluation import Match, Played, Scores, play_episodes, settings_for
from rollcast.results.players import Observer, Step
from rollcast_env_server.envs.infos import StepInfos
from rollcast_env_server.factory.build import Env
from rollcast_env_server.factory.masks import mask_reader
from rollcast_learner.datasets.spaces import RECORDED_EXTRAS, storable_space
from rollcast_proto.errors import UsageError
from rollcast_proto.games import MASK
from rollcast_proto.gate import ActionGate, nest
from rollcast_proto.gym_spaces import parts_of
from rollcast_proto.nesting import value_at
from rollcast_proto.packing import BadValue, flat_mask, pack_part
from rollcast_proto.padding import array_parts, from_tables
from rollcast_proto.secrets import has_secrets
from rollcast_proto.spaces import Part
from rollcast_runtime.files import move
from rollcast_runtime.trust import trusting


class _Recorder:
    """Keeps one episode as named columns. Of a stack of frames it keeps the newest, as the env gave it."""

    def __init__(self, env: Env, match: Match) -> None:
        self._spec = match.agent.spec
        self._frames = match.config.env.frame_stack
        space = (env.env if self._frames > 1 else env).observation_space  # type: ignore[attr-defined]
        self._parts = [  # the env's own, with the agent's bounds and precision
            part.changed(wide=part.wide or trained.wide, shape=trained.shape if part.padded else part.shape)
            for part, trained in zip(parts_of(space, "observation"), self._spec.observation, strict=True)
        ]
        self.space = storable_space(space, self._parts)
        self._read_mask = mask_reader(env)
        self._step_infos = StepInfos(match.config.env.step_keys, 1)
        self._observed: list[list[Any]] = [[] for _ in self._parts]
        self._columns: dict[str, list[Any]] = defaultdict(list)
        self._infos: dict[str, list[Any]] = defaultdict(list)
        self._extras: dict[str, list[Any]] = defaultdict(list)

    def add(self, step: Step) -> None:
        for rows, part in zip(self._observed, self._parts, strict=True):
            rows.append(self._copy_of(part, step.observation))
        # Training does not read the infos of a reset.
        with contextlib.suppress(*() if step.choice else (UsageError, BadValue)):
            self._step_infos.read(0, step.info)
        for key, number in zip(self._step_infos.keys, self._step_infos.values[0], strict=True):
            self._infos[key].append(number)
        if self._spec.masked:  # an env may give no mask after its last step
            mask, options = self._read_mask(step.info), sum(self._spec.choices)
            self._infos[MASK].append(np.ones(options, bool) if mask is None else flat_mask(mask))
        if step.choice:
            truncated = step.over and not step.terminated
            row = step.choice.actions[0].copy(), step.reward, step.terminated, truncated
            for name, value in zip(("actions", "rewards", "terminations", "truncations"), row, strict=True):
                self._columns[name].append(value)
            for name, extra in step.choice.extras.items():
                own = extra.float() if extra.dtype == torch.bfloat16 else extra
                self._extras[name].append(own.numpy()[0].copy())

    def episode(self) -> dict[str, Any]:
        """The fields of a Minari episode. Each info has a row for the reset, which for an extra is zeros."""
        columns = {name: np.array(rows) for name, rows in self._columns.items()}
        infos: dict[str, Any] = {name: np.array(rows) for name, rows in self._infos.items()}
        for name, rows in self._extras.items():
            infos[f"{RECORDED_EXTRAS}/{quote(name, safe='')}"] = np.array([np.zeros_like(rows[0]), *rows])
        leaves: list[tuple[Part, Any]] = []
        for part, rows in zip(self._parts, self._observed, strict=True):
            column: Any = rows if part.kind == "text" else np.array(rows)
            arrays = from_tables(part, column) if part.kind == "items" else [column]
            leaves += zip(array_parts(part), arrays, strict=True)
        observations = nest(sorted(leaves, key=lambda leaf: leaf[0].path))  # an item's choices come last
        actions = ActionGate(self._spec).batch(columns["actions"], None)
        return columns | {"observations": observations, "actions": actions, "infos": infos}

    def _copy_of(self, part: Part, observation: Any) -> Any:
        """A Box that is float32 only in name keeps the digits that the policy sees."""
        if part.kind == "items":
            return pack_part(part, observation)
        if part.kind == "text":
            return str(value_at(observation, part.path))
        dtype = np.float64 if part.wide and part.dtype == "float32" else part.dtype
        return np.reshape(value_at(observation, part.path), (self._frames, *part.shape))[-1].astype(dtype)


@dataclass(frozen=True)
class _Recording(Match):
    folder: Path = Path()

    def play(self, env: Env, episode: int, *observers: Observer) -> Played:
        from rollcast_learner.datasets.minari_sets import append_episode

        recorder = _Recorder(env, self)
        played = super().play(env, episode, *observers, recorder.add)
        fields = recorder.episode() | {"seed": self.seeds(episode)[0]}
        append_episode(self.folder, (recorder.space, env.action_space), self._registered(), fields)
        return played

    def _registered(self) -> Any:
        """Minari can make the env again only if its id alone says what it is."""
        env = self.config.env
        changed = env.kwargs or env.wrappers or env.add_timestep or env.max_episode_steps or env.vector
        found = None if changed or self.agent.spec.family == "atari" else gym.registry.get(env.id)
        return (
            found if found and isinstance(found.entry_point, str) and not has_secrets(found.kwargs) else None
        )


@dataclass(frozen=True)
class Recorded:
    path: Path
    scores: Scores

    def __fspath__(self) -> str:
        return str(self.path)


def record(
    run: str | Path,
    out: str | Path,
    *,
    episodes: int = 100,
    at: str | int = "last",
    env: str | Callable[..., Any] | None = None,
    seed: int | None = None,
    sample: bool = False,
    config: Mapping[str, Any] | None = None,
    trust: bool = False,
) -> Recorded:
    """Play as `evaluate` does, and keep the episodes. `out` is a new folder, or an id for Minari."""
    from rollcast_learner.datasets.minari_sets import finish_set, place_for  # Minari is an extra

    if episodes < 1:
        raise UsageError(f"episodes is {episodes}, but it must be 1 or more.")
    folder, dataset_id = place_for(out)
    with trusting(trust):
        agent = load(run, at)
        if agent.spec.agents:
            raise UsageError("a Minari data set holds one agent's steps, and this run's env has several.")
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryDirectory(prefix=".draft-", dir=folder.parent)
        except OSError as error:
            raise UsageError(f"cannot write {folder}: {error.strerror}. Choose another --out.") from None
        with scratch:
            draft = Path(scratch.name, "set", "data").absolute()
            draft.parent.mkdir()
            seed = agent.config.seed if seed is None else seed
            match = _Recording(agent, seed, sample, settings_for(env, config), folder=draft)
            scores = play_episodes(match, episodes)
            finish_set(draft, dataset_id, agent.config.algo)
            move(draft.parent, folder)
    return Recorded(folder, scores)

"""One env of `make_vec_envs`, with its wrappers. It runs on an env server, so it must not import torch."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym

from rollcast_env_server.factory.atari import LIFE_LOST, AtariGame
from rollcast_env_server.factory.build import Env, build_env, can_add_timestep, find_wrapper
from rollcast_proto.config import AtariConfig, EnvConfig
from rollcast_proto.packing import pack_reward
from rollcast_runtime.csv_files import csv_lines


def make_scored_env(env: str | Callable[[], Env], add_timestep: bool, allow_early_resets: bool) -> Env:
    config = EnvConfig(id=env if isinstance(env, str) else "")
    built = build_env(config, AtariConfig(), None if isinstance(env, str) else env)
    if add_timestep and can_add_timestep(built):
        built = gym.wrappers.TimeAwareObservation(built)
    scored = Monitor(built, config.id, allow_early_resets)
    return LivesAsEpisodes(scored) if find_wrapper(built, AtariGame) else scored


class Monitor(gym.Wrapper[Any, Any, Any, Any]):
    """Puts each whole game's raw score in `info["episode"]`, and in `monitor_file` once that is set."""

    def __init__(self, env: Env, env_id: str, allow_early_resets: bool) -> None:
        super().__init__(env)
        self._env_id = env_id
        self._allow_early_resets = allow_early_resets
        self._started = time.time()
        self._file: Path | None = None
        self._score = 0.0
        self._length = 0
        self._playing = False

    @property
    def monitor_file(self) -> str | None:
        return str(self._file) if self._file else None

    @monitor_file.setter
    def monitor_file(self, path: str) -> None:
        self._file = Path(path)
        preamble = json.dumps({"t_start": self._started, "env_id": self._env_id})
        self._file.write_bytes(f"#{preamble}\nr,l,t\n".encode())

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if self._playing and not self._allow_early_resets:
            raise RuntimeError("an env was reset in mid-episode. Pass allow_early_resets=True to allow that.")
        self._score = 0.0
        self._length = 0
        self._playing = True
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        reward = pack_reward(reward)
        self._score += reward
        self._length += 1
        if terminated or truncated:
            self._playing = False
            seconds = time.time() - self._started
            episode = {"r": round(self._score, 6), "l": self._length, "t": round(seconds, 6)}
            info = {**info, "episode": episode}
            if self._file:
                with self._file.open("ab") as file:
                    file.write(csv_lines([episode.values()]))
        return observation, reward, terminated, truncated, info


class LivesAsEpisodes(gym.Wrapper[Any, Any, Any, Any]):
    """Clips rewards, and ends an episode at a lost life. The reset that follows lets the game go on."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._unfinished: tuple[Any, dict[str, Any]] | None = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        unfinished = self._unfinished
        self._unfinished = None
        return unfinished if unfinished and seed is None else self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if info[LIFE_LOST] and not (terminated or truncated):
            self._unfinished = (observation, {"lives": info["lives"]})
            terminated = True
        return observation, (float(reward) > 0) - (float(reward) < 0), terminated, truncated, info

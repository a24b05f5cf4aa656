"""Where an env's action masks come from: its info, its method, or the length of what its action points at."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym

from rollcast_proto.games import MASK
from rollcast_proto.gym_spaces import parts_of
from rollcast_proto.packing import flat_mask, pointed_mask

MaskReader = Callable[[dict[Any, Any]], Any]


def mask_reader(env: gym.Env[Any, Any]) -> MaskReader:
    """Give `read(info)`, which finds the mask for the observation that came with `info`."""
    method = env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None

    def read(info: dict[Any, Any]) -> Any:
        if MASK in info:
            return info[MASK]
        return method() if callable(method) else None

    return read


def with_pointed_masks(env: gym.Env[Any, Any], key: str | None) -> gym.Env[Any, Any]:
    """An env that `key` does not fit is left as it is, and the run's config is then refused."""
    if key is None or not isinstance(env.action_space, gym.spaces.Discrete):
        return env
    parts = [part for part in parts_of(env.observation_space, "observation") if part.is_pointed_at(key)]
    return _PointedMasks(env, parts[0], int(env.action_space.n)) if parts else env


class _PointedMasks(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any], part: Any, options: int) -> None:
        super().__init__(env)
        self._part = part
        self._options = options
        self._read_own = mask_reader(env)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, self._masked(observation, info)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, self._masked(observation, info)

    def _masked(self, observation: Any, info: dict[Any, Any]) -> dict[Any, Any]:
        mask, own = pointed_mask(self._part, observation, self._options), self._read_own(info)
        return info | {MASK: mask if own is None else mask & flat_mask(own)}

"""Reads action masks from an env's info, its `action_masks` method, or the length of a pointed-at set."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym

from rollcast_proto.games import MASK
from rollcast_proto.gym_spaces import parts_of
from rollcast_proto.packing import flat_mask, pointed_mask

MaskReader = Callable[[dict[Any, Any]], Any]
Pointer = Callable[[Any, Any], Any]
"""Maps an observation and the env's own mask, or None, to a mask that also forbids actions with no item."""


def mask_reader(env: gym.Env[Any, Any]) -> MaskReader:
    """Return `read(info)`, which finds the mask for the observation that came with `info`."""
    method = env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None

    def read(info: dict[Any, Any]) -> Any:
        if MASK in info:
            return info[MASK]
        return method() if callable(method) else None

    return read


def pointer_for(observations: gym.Space[Any], actions: gym.Space[Any], key: str | None) -> Pointer | None:
    """The `Pointer` for `policy.points_at`, or None if `key` does not fit, which the config then refuses."""
    if key is None or not isinstance(actions, gym.spaces.Discrete):
        return None
    parts = [part for part in parts_of(observations, "observation") if part.is_pointed_at(key)]

    def narrow(observation: Any, own: Any) -> Any:
        mask = pointed_mask(parts[0], observation, int(actions.n))
        return mask if own is None else mask & flat_mask(own)

    return narrow if parts else None


class PointedMasks(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any], pointer: Pointer) -> None:
        super().__init__(env)
        self._pointer = pointer
        self._read_own = mask_reader(env)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, self._masked(observation, info)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, self._masked(observation, info)

    def _masked(self, observation: Any, info: dict[Any, Any]) -> dict[Any, Any]:
        return info | {MASK: self._pointer(observation, self._read_own(info))}

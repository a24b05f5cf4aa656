"""Env servers for Stable-Baselines3."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rollcast.collectors.vector_env import SeparateInfoVectorEnv, step_infos
from rollcast_env_server.factory.build import Env
from rollcast_proto.errors import missing_extra

try:
    from stable_baselines3.common.vec_env import base_vec_env
except ImportError:
    raise missing_extra("rollcast.sb3", "sb3") from None


class VecEnv(base_vec_env.VecEnv):
    """A Stable-Baselines3 `VecEnv` whose envs run on env servers. It needs the `sb3` extra.

    It takes the arguments of `rollcast.VectorEnv`, except `autoreset_mode`, and its methods are those of its
    base class. Wrap it in `VecMonitor` for episode statistics.
    """

    def __init__(
        self, env: str | Callable[..., Env], num_envs: int = 1, servers: int | None = None, **kwargs: Any
    ):
        self._envs = envs = SeparateInfoVectorEnv(
            env, num_envs, servers, autoreset_mode=AutoresetMode.SAME_STEP, **kwargs
        )
        super().__init__(num_envs, envs.single_observation_space, envs.single_action_space)

    def reset(self) -> Any:
        observations, infos = self._envs.reset_each(self._seeds, self._options)
        self.reset_infos = list(infos.values())
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: np.ndarray[Any, Any]) -> None:
        self._envs.step_async(actions)

    def step_wait(self) -> base_vec_env.VecEnvStepReturn:
        observations, rewards, terminated, truncated, infos = self._envs.step_wait()
        pairs = step_infos(infos, terminated, truncated)
        for env in np.flatnonzero(terminated | truncated):
            self.reset_infos[env] = pairs[env][1]
        return observations, rewards.astype(np.float32), terminated | truncated, [info for info, _ in pairs]

    def close(self) -> None:
        self._envs.close()

    def get_images(self) -> list[Any]:
        return list(self._envs.render())

    def has_attr(self, attr_name: str) -> bool:
        return all(self._envs.ask("has_attr", range(self.num_envs), attr_name))

    def get_attr(self, attr_name: str, indices: base_vec_env.VecEnvIndices = None) -> list[Any]:
        return self._envs.ask("get_attr", self._chosen(indices), attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: base_vec_env.VecEnvIndices = None) -> None:
        self._envs.ask("set_attr", self._chosen(indices), attr_name, [value] * self.num_envs)

    def env_method(
        self,
        method_name: str,
        *method_args: Any,
        indices: base_vec_env.VecEnvIndices = None,
        **method_kwargs: Any,
    ) -> list[Any]:
        return self._envs.ask("call", self._chosen(indices), method_name, method_args, method_kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: base_vec_env.VecEnvIndices = None) -> list[bool]:
        name = f"{wrapper_class.__module__}.{wrapper_class.__qualname__}"
        return [name in names for names in self._envs.ask("wrappers", self._chosen(indices))]

    def _chosen(self, indices: base_vec_env.VecEnvIndices) -> list[int]:
        return [range(self.num_envs)[index] for index in self._get_indices(indices)]

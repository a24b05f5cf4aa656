"""One checked interface to a `VectorEnv`, whichever library it comes from and whichever arrays it uses."""

import sys
from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from operator import length_hint
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from rollcast_env_server.factory.masks import pointer_for
from rollcast_env_server.factory.traits import Adapter, Traits
from rollcast_proto.errors import UsageError
from rollcast_proto.games import MASK
from rollcast_proto.nesting import KeyPath, leaves, map_leaves, value_at
from rollcast_proto.packing import pack_mask, pack_masks, stacked_masks
from rollcast_proto.spaces import Array, EnvSpec

GymVectorEnv = gym.vector.VectorEnv[Any, Any, Any]

LOGGED = "logged_means"
"""The info key for a simulator's own metrics over all its envs, which go to progress.csv."""


def row_of(batch: Any, row: int) -> Any:
    return map_leaves(lambda leaf: leaf[row], batch)


def info_of(infos: Any, row: int) -> dict[Any, Any]:
    """One env's info. In Gymnasium's form each key has an array, and `_key` says which envs gave it."""
    if not isinstance(infos, Mapping):
        return dict(infos[row] or {})
    info = {}
    for key, values in infos.items():
        if f"_{key}" in infos and not infos[f"_{key}"][row]:
            continue
        if isinstance(values, Mapping):
            info[key] = info_of(values, row)
        elif not (isinstance(key, str) and key.startswith("_")):
            has_rows = isinstance(values, list) or getattr(values, "ndim", 0) > 0
            info[key] = values[row] if has_rows and row < len(values) else values
    return info


def to_arrays(value: Any) -> Any:
    """Convert the tensors in a nested value to NumPy arrays."""
    return map_leaves(_to_array, value, is_leaf=_is_tensor)


def _to_array(leaf: Any) -> Any:
    return leaf.numpy(force=True) if _is_tensor(leaf) else leaf


def _is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_per_env(observations: Any) -> bool:
    """Whether a batch holds one object per env, as Gymnasium's `final_obs` does, and not stacked arrays."""
    return isinstance(observations, list) or str(getattr(observations, "dtype", "")) == "object"


class SameStepEnvs(Adapter, GymVectorEnv):
    """The base of adapters for simulators that have no observation space, and reset in the same step."""

    def __init__(self, count: int, observations: Any, action_space: spaces.Space[Any]) -> None:
        self.num_envs = count
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = _space_of(observations)
        self.single_action_space = action_space
        self.observation_space = batch_space(self.single_observation_space, count)
        self.action_space = batch_space(action_space, count)


def _space_of(observations: Any) -> spaces.Space[Any]:
    """Infer one env's observation space from a batch. uint8 values are assumed to be pixels."""
    if isinstance(observations, Mapping):
        return spaces.Dict({key: _space_of(inner) for key, inner in observations.items()})
    shape = tuple(observations.shape[1:])
    dtype = str(observations.dtype).removeprefix("torch.")
    if dtype == "uint8":
        return spaces.Box(0, 255, shape, np.uint8)
    is_wide = dtype.endswith("64") or dtype.endswith("int32")
    return spaces.Box(-np.inf, np.inf, shape, np.float64 if is_wide else np.float32)


class FromTorch(gym.vector.VectorWrapper):
    """Converts a torch simulator's outputs to arrays, and its actions to tensors on its device."""

    def __init__(self, env: GymVectorEnv) -> None:
        super().__init__(env)
        self.device: Any = None
        self.keeps_observations = False
        """Whether observations, including `final_obs`, stay tensors."""

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        observations, info = self.env.reset(seed=seed, options=options)
        for _, leaf in leaves(observations, _is_tensor):
            self.device = leaf.device if _is_tensor(leaf) else self.device
        return self._converted(observations, info)

    def step(self, actions: Any) -> Any:
        if self.device is None:
            return self.env.step(actions)
        tensors = map_leaves(partial(sys.modules["torch"].as_tensor, device=self.device), actions)
        observations, *outcome, info = self.env.step(tensors)
        observations, info = self._converted(observations, info)
        return observations, *map(_to_array, outcome), info

    def _converted(self, observations: Any, info: dict[Any, Any]) -> tuple[Any, dict[Any, Any]]:
        if not self.keeps_observations:
            return to_arrays(observations), to_arrays(info)
        others = {key: value for key, value in info.items() if key != "final_obs"}
        return map_leaves(lambda leaf: leaf.detach(), observations), info | to_arrays(others)


class SeededPool(gym.vector.VectorWrapper):
    """Rebuilds an EnvPool on a seeded reset, because EnvPool accepts a seed only at construction."""

    def __init__(self, pool: Any) -> None:
        super().__init__(pool)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP, **pool.metadata}

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if seed is not None:
            old: Any = self.env
            # It adds each env's number to the seed, in 32 bits. One thread, since servers share the cores.
            changes = {"seed": seed // 2, "num_threads": old.spec.config.num_threads or 1}
            kind, spec = type(old), type(old.spec)(old.spec.config._replace(**changes))
            rendering = {name: value for name, value in vars(old).items() if name.startswith("_render")}
            old.close()
            del old, self.env  # a pool of robots takes gigabytes, so two must not live at once
            self.env = kind(spec)
            vars(self.env).update(rendering)
        return self.env.reset(options=options)


def is_pool(env: GymVectorEnv) -> bool:
    return any(kind.__module__.startswith("envpool.") for kind in type(env).__mro__)


def each_has(env: Any, name: str) -> bool:
    """Whether this is a vector env of ordinary ones, which all have this attribute."""
    holds_envs = isinstance(env, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv)
    return holds_envs and all(env.call("has_wrapper_attr", name))


class EnvBatch:
    """`count` envs that step together. It checks the shapes of their outputs, and their autoreset mode."""

    def __init__(
        self, env: GymVectorEnv, name: str, count: int, traits: Traits, points_at: str | None
    ) -> None:
        self.env = env
        self.count = count
        self.traits = traits
        self.mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self.declares_mode = "autoreset_mode" in env.metadata
        self.resets_at_once = self.mode is AutoresetMode.SAME_STEP
        self._ended = np.zeros(count, bool)  # in the last step, if the mode is not declared
        self._name = name
        self._shapes = [(path, leaf.shape) for path, leaf in leaves(env.single_observation_space)]
        self._pointer = pointer_for(env.single_observation_space, env.single_action_space, points_at)
        inner: Any = env.unwrapped
        self._mask_method = getattr(env, "action_masks", None) or getattr(inner, "action_masks", None)
        if self._mask_method is None and each_has(inner, "action_masks"):
            self._mask_method = lambda: stacked_masks(inner.call("action_masks"))

    def reset(self, chosen: Array, seeds: Mapping[int, int]) -> tuple[Any, dict[Any, Any]]:
        """Reset the `chosen` envs. Unless they are seeded alone, `seeds` has every env's or none."""
        alone = self.traits.can_be_seeded_alone
        seed: Any = [seeds.get(row) for row in range(self.count)] if alone else seeds.get(0)
        masked = not seeds or not chosen.all()
        self._ended[:] = False
        some = masked and (alone or self.mode is AutoresetMode.DISABLED)
        options = {"reset_mask": chosen.copy()} if some else None
        observations, info = self.env.reset(seed=seed, options=options)
        self._check_observations(observations)
        return observations, info

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, dict[Any, Any]]:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        self._check_observations(observations)
        rewards = np.asarray(rewards, np.float64)
        terminated = np.asarray(terminated, bool)
        truncated = np.asarray(truncated, bool)
        if not rewards.shape == terminated.shape == truncated.shape == (self.count,):
            for what, array in {"rewards": rewards, "terminated": terminated, "truncated": truncated}.items():
                self._check_shape((what,), array, ())
        if "final_obs" in info and not self.resets_at_once:
            raise UsageError(
                f"{self._name} gives info['final_obs'], so it resets in the same step, but does not say so. "
                "Set its metadata['autoreset_mode'] to AutoresetMode.SAME_STEP."
            )
        if not self.declares_mode:
            if (self._ended & (rewards != 0)).any():
                raise self.undeclared_mode("pays a reward")
            self._ended = (terminated | truncated) & ~self._ended
        return observations, rewards, terminated, truncated, info

    def undeclared_mode(self, sign: str) -> UsageError:
        return UsageError(
            f"{self._name} declares no autoreset mode, and {sign} in the step after an episode's end, so it "
            "seems to reset in the same step. Set its metadata['autoreset_mode'] to AutoresetMode.SAME_STEP, "
            "or to NEXT_STEP if that step is its reset."
        )

    def read_masks(self, masks: Array, spec: EnvSpec, observations: Any, info: Any, rows: Array) -> None:
        """Write the action masks for these observations into the `rows` of `masks`, which start all true."""
        if (own := self._own_masks(info)) is not None:
            given = rows & info.get(f"_{MASK}", True)
            masks[given] = pack_masks(spec, own, given)
        if self._pointer:
            for row in np.flatnonzero(rows).tolist():
                observation = self.observation_of(observations, row)
                masks[row] = pack_mask(spec, self._pointer(observation, masks[row]))

    def observation_of(self, observations: Any, row: int) -> Any:
        """One env's observation. Only the space tells a Tuple's entries from a tuple of per-env sets."""
        if is_per_env(observations):
            return observations[row]
        return map_leaves(lambda _, leaf: leaf[row], self.env.single_observation_space, observations)

    def current_of(self, observations: Any, info: Any, row: int) -> tuple[Any, dict[Any, Any]]:
        """One env's observation and its info, with its mask, as an ordinary env would give them."""
        masks = self._own_masks(info)
        own = info_of(info, row) | ({} if masks is None else {MASK: row_of(masks, row)})
        return self._pointed(self.observation_of(observations, row), own)

    def last_of(self, observations: Any, info: Any, row: int) -> tuple[Any, dict[Any, Any]]:
        """The final observation and info of an env whose episode has just ended, in any autoreset mode."""
        if not self.resets_at_once:
            return self.current_of(observations, info, row)
        own = info_of(info.get("final_info", info), row)
        if "final_info" not in info:
            own.pop(MASK, None)  # it is the next episode's
        if "final_obs" not in info:
            return self.observation_of(observations, row), own
        return self._pointed(self.observation_of(info["final_obs"], row), own)

    def close(self) -> None:
        self.env.close()

    def _pointed(self, observation: Any, info: dict[Any, Any]) -> tuple[Any, dict[Any, Any]]:
        if self._pointer:
            info[MASK] = self._pointer(observation, info.get(MASK))
        return observation, info

    def _own_masks(self, info: Mapping[Any, Any]) -> Any:
        """The env's action masks for the observations that came with `info`, or None."""
        if MASK in info:
            return info[MASK]
        if not callable(self._mask_method):
            return None
        return map_leaves(lambda mask: mask.cpu() if hasattr(mask, "cpu") else mask, self._mask_method())

    def _check_observations(self, observations: Any) -> None:
        for path, shape in self._shapes:
            self._check_shape(("observations", *path), value_at(observations, path), shape)

    def _check_shape(self, path: KeyPath, value: Any, shape: tuple[int, ...] | None) -> None:
        """A Sequence, a Graph and a Text have no `shape`."""
        if shape is None:
            if (type(value) in (list, tuple) or getattr(value, "shape", None)) and len(value) == self.count:
                return
            problem = (
                f"be a tuple or a list of {self.count} sets, graphs or texts, but they are a "
                f"{type(value).__name__} of {length_hint(value)}. Give one whole entry for each env"
            )
        elif np.shape(value) != (self.count, *shape):
            problem = (
                f"have the shape {(self.count, *shape)}, but they have {np.shape(value)}. "
                "Give every array one row for each env"
            )
        else:
            return
        raise UsageError(
            f"{self._name} was made with num_envs={self.count}, so its {'.'.join(map(str, path))} must "
            f"{problem}, and let single_observation_space describe one row."
        )


class OneEnv(Adapter, gym.Env[Any, Any]):
    """A batch's first env as an ordinary env, for code that rolls out one episode at a time."""

    def __init__(self, batch: EnvBatch) -> None:
        self.batch = batch
        self.observation_space = batch.env.single_observation_space
        self.action_space = batch.env.single_action_space
        self.metadata = batch.env.metadata
        self.render_mode = batch.env.render_mode

    @property
    def inner(self) -> Any:
        return self.batch.env

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[Any, Any]]:
        super().reset(seed=seed)
        seed = int(self.np_random.integers(2**31)) if seed is None else seed
        observations, infos = self.batch.reset(np.ones(self.batch.count, bool), {0: seed})
        observation, info = self.batch.current_of(observations, infos, 0)
        return self._copied(observation), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[Any, Any]]:
        actions = map_leaves(lambda leaf: np.repeat(np.asarray(leaf)[None], self.batch.count, 0), action)
        observations, rewards, terminated, truncated, infos = self.batch.step(actions)
        read = self.batch.last_of if terminated[0] or truncated[0] else self.batch.current_of
        observation, info = read(observations, infos, 0)
        return self._copied(observation), float(rewards[0]), bool(terminated[0]), bool(truncated[0]), info

    def render(self) -> Any:
        frames = self.batch.env.render()
        return None if frames is None else frames[0]

    def close(self) -> None:
        self.batch.close()

    def _copied(self, observation: Any) -> Any:
        def copy(space: spaces.Space[Any], leaf: Any) -> Any:  # simulators reuse their arrays
            is_array = space.shape is not None and not isinstance(space, spaces.Discrete)
            return np.array(leaf) if is_array else deepcopy(leaf)

        return map_leaves(copy, self.observation_space, observation)

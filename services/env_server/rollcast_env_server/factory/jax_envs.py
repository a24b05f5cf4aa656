"""gymnax, Brax and MuJoCo Playground envs, which are pure functions, as a Gymnasium vector env.

This module imports JAX, so it is loaded only once the user's env has done so.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium import spaces

from rollcast_env_server.factory.batches import SameStepEnvs
from rollcast_env_server.factory.lookup import JAX_LIBRARIES
from rollcast_env_server.factory.traits import Traits
from rollcast_proto.messages import SUCCESS
from rollcast_proto.spaces import Family

BRAX_EPISODE_STEPS = 1000
_TRAINING_WRAPPERS = ("EpisodeWrapper", "VmapWrapper", "AutoResetWrapper", "BraxAutoResetWrapper")
"""Brax's wrappers that `JaxEnvs` replaces, because they would hide an episode's final observation."""


@dataclass(frozen=True)
class Task:
    """A JAX env's vectorised `reset` and `step`, with its metadata."""

    reset: Callable[[Any], tuple[Any, Any]]  # keys → state, observations
    step: Callable[[Any, Any, Any], tuple[Any, ...]]  # keys, state, actions → state, obs, rewards, ends, info
    action_space: spaces.Space[Any]
    time_limit: int
    family: Family
    simulator: Any


def task_of(made: Any, time_limit: int | None) -> Task | None:
    """The `Task` for a factory's result, or None if that is not a JAX env."""
    env, params = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if hasattr(env, "step_env") and hasattr(env, "default_params"):
        return _gymnax_task(env, env.default_params if params is None else params, time_limit)
    if any(kind.__module__.partition(".")[0] in JAX_LIBRARIES for kind in type(made).__mro__):
        return _brax_task(made, time_limit)
    return None


def _gymnax_task(env: Any, params: Any, time_limit: int | None) -> Task:
    limit = time_limit or int(params.max_steps_in_episode)
    # gymnax has one `done` flag, so an episode has terminated if it would also end under a later time limit.
    later = params.replace(max_steps_in_episode=limit + 1)
    params = params.replace(max_steps_in_episode=limit)

    def reset(key: Any) -> tuple[Any, Any]:
        observation, state = env.reset(key, params)
        return state, observation

    def step(key: Any, state: Any, action: Any) -> tuple[Any, ...]:
        if not hasattr(type(env), "step_env"):  # a wrapper, which has only the step that resets
            observation, state, reward, done, info = env.step(key, state, action, later)
            return state, observation, reward, done, info
        observation, state, reward, done, info = env.step_env(key, state, action, params)
        if type(env).is_terminal.__qualname__ != "Environment.is_terminal":
            done &= (state.time < limit) | env.is_terminal(state, later)
        return state, observation, reward, done, info

    actions = _gymnasium_space(env.action_space(params))
    return Task(jax.vmap(reset), jax.vmap(step), actions, limit, "other", env)


def _gymnasium_space(space: Any) -> spaces.Space[Any]:
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if isinstance(inner := getattr(space, "spaces", None), dict):
        return spaces.Dict({key: _gymnasium_space(part) for key, part in inner.items()})
    if inner is not None:
        return spaces.Tuple(map(_gymnasium_space, inner))
    low, high = (np.broadcast_to(np.float32(bound), space.shape) for bound in (space.low, space.high))
    return spaces.Box(low, high)


def _brax_task(env: Any, time_limit: int | None) -> Task:
    layers = [env]
    while "env" in vars(layers[-1]):
        layers.append(layers[-1].env)
    episodes = [layer for layer in layers if type(layer).__name__ == "EpisodeWrapper"]
    settings = episodes[0] if episodes else getattr(layers[-1], "_config", None)
    repeat = getattr(settings, "action_repeat", 1)
    limit = time_limit or -(-getattr(settings, "episode_length", BRAX_EPISODE_STEPS) // repeat)
    env, *inner = kept = [layer for layer in layers if type(layer).__name__ not in _TRAINING_WRAPPERS]
    for outer, layer in zip(kept, inner, strict=False):
        outer.env = layer
    has_rows = any("Vmap" in type(layer).__name__ for layer in kept)  # as domain randomisation has
    reset_rows, step_rows = (env.reset, env.step) if has_rows else (jax.vmap(env.reset), jax.vmap(env.step))

    def reset(keys: Any) -> tuple[Any, Any]:
        state = reset_rows(keys)
        return state, state.obs

    def step(keys: Any, state: Any, actions: Any) -> tuple[Any, ...]:
        rewards, ended = 0.0, False
        for _ in range(repeat):
            state = step_rows(state, actions)
            rewards += state.reward
            ended |= state.done > 0
        return state, state.obs, rewards, ended, dict(state.metrics)

    return Task(reset, step, spaces.Box(-1, 1, (env.action_size,)), limit, "robot", layers[-1])


class _Carry(NamedTuple):
    key: Any
    state: Any
    ages: Any
    spare: Any  # the state and the observations that each env's next episode starts with
    spent: Any  # whether an env has used its spare


class JaxEnvs(SameStepEnvs):
    """A compiled `Task`. Resetting costs a step of all envs, so each keeps a spare initial state."""

    def __init__(self, task: Task, count: int, gives_infos: bool) -> None:
        self.task = task
        self.num_envs = count
        self._gives_infos = gives_infos
        self._start = _compiled(self._started, np.uint32(0))
        carry, observations = self._start(np.uint32(0))
        super().__init__(count, observations, task.action_space)
        self._advance = _compiled(self._advanced, carry, self.action_space.sample())
        self._carry = carry

    def declare(self, traits: Traits) -> Traits:
        task, backend = self.task, getattr(getattr(self.task.simulator, "mjx_model", None), "impl", "")
        if "warp" in str(backend).lower() and jax.default_backend() != "cpu":
            traits = replace(traits, unrepeatable="MuJoCo Warp is not deterministic on a GPU")
        traits = replace(traits, family=task.family, time_limit=task.time_limit, simulator=task.simulator)
        return replace(traits, is_pure=True, libraries=("jax",))

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._carry, observations = self._start(np.uint32(self.np_random.integers(2**32)))
        return jax.device_get(observations), {}

    def step(self, actions: Any) -> Any:
        self._carry, outputs = self._advance(self._carry, actions)
        return jax.device_get(outputs)

    def _fresh(self, key: Any) -> Any:
        first = self.task.reset(jax.random.split(key, self.num_envs))
        return jax.tree.map(lambda leaf: _typed(leaf, jax.numpy.asarray(leaf)), first)

    def _started(self, seed: Any) -> tuple[_Carry, Any]:
        key, for_reset = jax.random.split(jax.random.PRNGKey(seed))
        state, observations = first = self._fresh(for_reset)
        ages = jax.numpy.zeros(self.num_envs, np.int32)
        return _Carry(key, state, ages, first, ages == 0), observations

    def _advanced(self, carry: _Carry, actions: Any) -> tuple[_Carry, tuple[Any, ...]]:
        key, for_step, for_reset = jax.random.split(carry.key, 3)
        keys = jax.random.split(for_step, self.num_envs)
        state, last, rewards, terminated, info = self.task.step(keys, carry.state, actions)
        terminated = terminated.reshape(self.num_envs).astype(bool)
        truncated = (carry.ages + 1 >= self.task.time_limit) & ~terminated
        over = terminated | truncated
        renew = (over & carry.spent).any()
        spare = jax.lax.cond(renew, lambda: self._fresh(for_reset), lambda: carry.spare)

        def restarted(first: Any, going: Any) -> Any:
            if first.shape[:1] != over.shape:  # all envs share it, as they do Warp's contacts
                return _typed(going, first)
            return _typed(jax.numpy.where(over.reshape(-1, *[1] * (first.ndim - 1)), first, going), first)

        state, observations = jax.tree.map(restarted, spare, (state, last))
        carry = _Carry(key, state, (carry.ages + 1) * ~over, spare, (carry.spent & ~renew) | over)
        info = {name: value for name, value in info.items() if self._gives_infos or name == SUCCESS}
        rewards = rewards.reshape(self.num_envs)
        return carry, (observations, rewards, terminated, truncated, info | {"final_obs": last})


def _compiled(function: Callable[..., Any], *examples: Any) -> Any:
    """JIT-compile with full float32 products and deterministic kernels, which are not XLA's GPU defaults."""
    with jax.default_matmul_precision(jax.config.values["jax_default_matmul_precision"] or "highest"):
        return jax.jit(function).lower(*examples).compile({"xla_gpu_exclude_nondeterministic_ops": True})


def _typed(value: Any, like: Any) -> Any:
    """Cast `value` to the dtype of `like`, because a compiled function needs the same types at each step."""
    is_key = jax.numpy.issubdtype(like.dtype, jax.dtypes.prng_key)
    return value if is_key else jax.numpy.asarray(value).astype(like.dtype)

"""Building one env from its settings. Everything in Rollcast that needs an env gets it here."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from rollcast_env_server.factory.atari import AtariGame, is_raw_atari
from rollcast_env_server.factory.batches import (
    EnvBatch,
    FromTorch,
    GymVectorEnv,
    OneEnv,
    SeededPool,
    each_has,
    is_pool,
)
from rollcast_env_server.factory.coroutines import awaited, make_blocking
from rollcast_env_server.factory.event_loops import with_own_loop
from rollcast_env_server.factory.exclusive import made_once
from rollcast_env_server.factory.generators import OwnStreams, VectorWithOwnStreams, WithOwnStreams
from rollcast_env_server.factory.lookup import checked_call, find_env, make_one, make_vector, takes
from rollcast_env_server.factory.masks import PointedMasks, pointer_for
from rollcast_env_server.factory.rsl_rl_envs import RslRlEnvs, is_rsl_rl
from rollcast_env_server.factory.traits import Adapter, Traits, configured_traits
from rollcast_env_server.games.game import Game, is_game
from rollcast_proto.arguments import untagged
from rollcast_proto.config import AtariConfig, EnvConfig
from rollcast_proto.errors import UsageError
from rollcast_proto.nesting import leaves
from rollcast_runtime.usercode import load_object

Env = gym.Env[Any, Any]

OLD_API = (
    "Rollcast needs Gymnasium's API, where `reset(seed=, options=)` gives (observation, info) and `step` "
    "gives five values. Update the env, or write a factory that returns it inside shimmy's "
    "GymV21CompatibilityV0(env=...), and name that factory as path/to/file.py:factory."
)


def build_env(
    config: EnvConfig,
    atari: AtariConfig | None,
    factory: Callable[..., Env] | None = None,
    streams: OwnStreams | None = None,
) -> Env:
    """The env with all its preprocessing but the frame stack, which is kept per group."""
    if config.vector:
        count = 1 if configured_traits(config).can_be_copied else config.group_size
        return OneEnv(build_batch(config, atari or AtariConfig(), count, streams))
    env: Env = _isolated(config, streams, partial(_build_env, config, atari, factory))
    return env


def _isolated(config: EnvConfig, streams: OwnStreams | None, build: Callable[[], Any]) -> Any:
    """Build an env, and give it its own event loop and random streams if it needs them."""
    make = partial(made_once, config, partial(with_own_loop, build))
    if streams is None or not streams.names:
        return make()
    find_env(config.id)  # import first, so that import-time draws do not advance this env's stream
    with streams:
        env = VectorWithOwnStreams(make()) if config.vector else WithOwnStreams(make())
    env.own_streams = streams
    return env


def _build_env(config: EnvConfig, atari: AtariConfig | None, factory: Callable[..., Env] | None) -> Env:
    env = checked_call(factory, untagged(config.kwargs), "the env factory") if factory else make_one(config)
    env = _blocking(env)
    if is_game(env):
        return Game(_wrap(env, config), config)
    name = config.id or "the factory"
    if isinstance(env, gym.vector.VectorEnv) or is_rsl_rl(env) or _jax_task(env, None):
        raise UsageError(f"{name} gave a vector env. To train on it, set env.vector=true.")
    if hasattr(env, "observation_spec") and not isinstance(env, gym.Env):
        raise UsageError(
            f"{name} gave an env with dm_env's API, and Rollcast needs Gymnasium's. "
            "Name a factory that returns it inside shimmy's DmControlCompatibilityV0(env)."
        )
    if not isinstance(env, gym.Env):
        raise UsageError(f"{name} gave a {type(env).__name__}, not a gymnasium.Env. {OLD_API}")
    _allow_options(env.unwrapped)
    if config.max_episode_steps is not None:
        _lift_time_limits(env)
    if atari is not None and is_raw_atari(env):
        env = AtariGame(env, atari)
    env = _wrap(env, config)
    if config.max_episode_steps is not None:
        env = gym.wrappers.TimeLimit(env, config.max_episode_steps)
    env = _with_timestep(env) if config.add_timestep else env
    pointer = config.points_at and pointer_for(env.observation_space, env.action_space, config.points_at)
    return PointedMasks(env, pointer) if pointer else env


def _blocking(made: Any) -> Any:
    """Await a factory's or wrapper's result if needed, and make its `async def` methods synchronous."""
    for layer in layers(env := awaited(made)):
        make_blocking(layer)
    return env


def _allow_options(env: Any) -> None:
    """Let `reset` accept `options`, which Gymnasium's wrappers always pass."""
    reset = env.reset
    if inspect.ismethod(inspect.unwrap(reset)) and not takes(reset, "options"):
        env.reset = lambda options=None, **seed: reset(**seed)


def _lift_time_limits(env: Env) -> None:
    while limit := find_wrapper(env, gym.wrappers.TimeLimit):
        limit._max_episode_steps = sys.maxsize
        env = limit.env


def build_batch(
    config: EnvConfig, atari: AtariConfig, count: int, streams: OwnStreams | None = None
) -> EnvBatch:
    """`count` envs as one vector env, from an id's vector entry point or from a factory."""
    env = _isolated(config, streams, partial(_build_vector, config, atari, count))
    return EnvBatch(env, config.id, count, traits_of(env, config), config.points_at)


def _build_vector(config: EnvConfig, atari: AtariConfig, count: int) -> Any:
    if config.add_timestep:
        raise UsageError("env.add_timestep does not work with env.vector. Put the time in the observations.")
    if "num_envs" in config.kwargs:
        raise UsageError("Rollcast sets each group's num_envs. Remove it from env.kwargs, and set env.count.")
    made = _as_vector_env(lambda: _blocking(make_vector(config, atari, count)), config, count)
    if (actual := getattr(made, "num_envs", None)) != count:
        made.close()
        raise UsageError(
            f"{config.id} was asked for num_envs={count}, but its num_envs is {actual}. Rollcast makes one "
            "for each group, so let the factory take num_envs and make as many. If its size is fixed, set "
            f"env.exclusive=true and env.count={actual}."
        )
    env = FromTorch(made)
    _make_pools_seedable(env)
    env = _wrap(env, config)
    _require_fresh_texts(env, config.id)
    return env


def _as_vector_env(make: Callable[[], Any], config: EnvConfig, count: int) -> GymVectorEnv:
    made = make()
    if task := _jax_task(made, config.max_episode_steps):
        from rollcast_env_server.factory.jax_envs import JaxEnvs

        return JaxEnvs(task, count, gives_infos=bool(config.info_keys or config.step_keys))
    if config.max_episode_steps is not None and not takes(find_env(config.id)[0], "max_episode_steps"):
        raise UsageError(
            f"env.max_episode_steps is set, but {config.id} takes no max_episode_steps. A vector env ends "
            "its own episodes, so give the factory that argument, or unset the key."
        )
    if isinstance(made, gym.vector.VectorEnv):
        return made
    if is_rsl_rl(made):
        return RslRlEnvs(made, make if configured_traits(config).can_be_copied else None)
    raise UsageError(
        f"env.vector is set, but {config.id} gave a {type(made).__name__}, not a gymnasium.vector.VectorEnv, "
        "nor an env of rsl_rl, gymnax, Brax or MuJoCo Playground. Unset env.vector, or return one."
    )


def _jax_task(made: Any, time_limit: int | None) -> Any:
    if "jax" not in sys.modules:
        return None
    from rollcast_env_server.factory.jax_envs import task_of

    return task_of(made, time_limit)


def _require_fresh_texts(env: GymVectorEnv, name: str) -> None:
    """Gymnasium reads a Text out of shared memory only once, so every step would show the same."""
    processes = find_wrapper(env, gym.vector.AsyncVectorEnv)
    has_text = any(isinstance(leaf, gym.spaces.Text) for _, leaf in leaves(env.single_observation_space))
    if has_text and processes is not None and processes.shared_memory:
        env.close()
        raise UsageError(
            f"{name} gave an AsyncVectorEnv with shared memory, whose Text observations never change. "
            "Make it with shared_memory=False."
        )


def _make_pools_seedable(env: GymVectorEnv) -> None:
    while isinstance(env, gym.vector.VectorWrapper):
        if is_pool(env.env):
            env.env = SeededPool(env.env)
            return
        env = env.env


def _wrap(env: Any, config: EnvConfig) -> Any:
    for entry in config.wrappers:
        wrapper = load_object(entry["name"], "env.wrappers")
        if config.vector and isinstance(wrapper, type) and issubclass(wrapper, gym.Wrapper):
            raise UsageError(
                f"{entry['name']} wraps one env, but env.vector is set. "
                "Use one from gymnasium.wrappers.vector."
            )
        arguments = {
            key: _wrapper_argument(wrapper, key, value)
            for key, value in untagged(entry).items()
            if key != "name"
        }
        env = _blocking(checked_call(wrapper, arguments, f"the wrapper {entry['name']}", env))
    return env


def traits_of(env: Any, config: EnvConfig | None = None) -> Traits:
    """The env's traits, as its config and its adapters declare them."""
    innermost, limit = layers(env)[-1], find_wrapper(env, gym.wrappers.TimeLimit)
    traits = replace(
        configured_traits(config) if config else Traits(),
        simulator=getattr(innermost, "unwrapped", innermost),
        time_limit=limit._max_episode_steps if limit else None,
    )
    for layer in _own_layers(env):
        traits = layer.declare(traits) if isinstance(layer, Adapter) else traits
    return traits


def find_wrapper(env: Any, kind: type | tuple[type, ...]) -> Any:
    return next((layer for layer in _own_layers(env) if isinstance(layer, kind)), None)


def _own_layers(env: Any) -> Iterator[Any]:
    """As `layers`, but without a `SyncVectorEnv` and its envs, where the first does not represent all."""
    while env is not None and not isinstance(env, gym.vector.SyncVectorEnv):
        yield env
        env = _inside(env)


def layers(env: Any) -> list[Any]:
    """An env's wrappers, outermost first, and then the env. A `SyncVectorEnv` leads on to its first env."""
    found = [env]
    while (inner := _inside(found[-1])) is not None:
        found.append(inner)
    return found


def _inside(layer: Any) -> Any:
    if isinstance(layer, gym.Wrapper | gym.vector.VectorWrapper):
        return layer.env
    if isinstance(layer, Game):
        return layer.game
    if isinstance(layer, Adapter):
        return layer.inner
    if isinstance(layer, gym.vector.SyncVectorEnv):
        return layer.envs[0]
    if is_rsl_rl(layer) and (inner := getattr(layer, "unwrapped", layer)) is not layer:
        return inner
    if is_game(layer):  # PettingZoo's wrappers have no common base
        return next(filter(is_game, map(vars(layer).get, ("env", "aec_env"))), None)
    return None


def set_attribute(env: Any, name: str, value: Any) -> bool:
    """Set an attribute on the innermost layer that has it. Return False if no layer does."""
    found = layers(env)
    for layer in found:
        if not _owns(layer, name) and _set_on_each(layer, name, value):
            return True
    # PettingZoo's wrappers forward reads but not writes, so prefer a layer that really owns the attribute.
    owners = [layer for layer in found if _owns(layer, name)]
    owners = owners or [layer for layer in found if hasattr(layer, name)]
    if owners:
        setattr(owners[-1], name, value)
    return bool(owners)


def _set_on_each(vector: Any, name: str, value: Any) -> bool:
    if isinstance(vector, gym.vector.SyncVectorEnv):
        return all(set_attribute(inner, name, value) for inner in vector.envs)
    if isinstance(vector, gym.vector.AsyncVectorEnv) and each_has(vector, name):
        vector.set_attr(name, [value] * vector.num_envs)
        return True
    return False


def _owns(layer: Any, name: str) -> bool:
    return inspect.getattr_static(layer, name, layer) is not layer


def time_limit(env: Env) -> int | None:
    return traits_of(env).time_limit


def can_add_timestep(env: Env) -> bool:
    space = env.observation_space
    return isinstance(space, gym.spaces.Box) and len(space.shape) == 1 and time_limit(env) is not None


def _with_timestep(env: Env) -> Env:
    if not can_add_timestep(env):
        raise UsageError(
            "env.add_timestep needs a 1-D Box observation and a time limit, but this env has "
            f"{env.observation_space} and a limit of {time_limit(env)}. "
            "Unset it, or set env.max_episode_steps."
        )
    return gym.wrappers.TimeAwareObservation(env)


def _wrapper_argument(wrapper: Callable[..., Any], name: str, value: Any) -> Any:
    if not isinstance(value, list):
        return value
    with contextlib.suppress(KeyError, ValueError):
        annotation = str(inspect.signature(wrapper).parameters[name].annotation).lower()
        if "ndarray" in annotation and "tuple" not in annotation.partition("ndarray")[0]:
            return np.array(value)
    return _tupled(value)


def _tupled(value: Any) -> Any:
    return tuple(map(_tupled, value)) if isinstance(value, list) else value

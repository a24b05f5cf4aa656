"""Building one env from its settings. Everything in Rollcast that needs an env gets it here."""

import contextlib
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from rollcast_env_server.atari import AtariGame, AtariGames, is_raw_atari
from rollcast_env_server.batches import Batch, FromTorch, OneEnv, SeededPool, VectorEnv, is_pool
from rollcast_env_server.generators import OwnStreams, VectorWithOwnStreams, WithOwnStreams
from rollcast_proto.arguments import untagged
from rollcast_proto.config import AtariConfig, EnvConfig
from rollcast_proto.errors import UsageError, missing_extra
from rollcast_runtime.usercode import close_name, load_module, load_object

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
        return OneEnv(build_batch(config, atari or AtariConfig(), 1, streams))
    if streams is None or not streams.names:
        return _build_env(config, atari, factory)
    _find(config.id)  # importing is no part of any one env's stream
    with streams:
        return WithOwnStreams(_build_env(config, atari, factory), streams)


def _build_env(config: EnvConfig, atari: AtariConfig | None, factory: Callable[..., Env] | None) -> Env:
    env = _call(factory, untagged(config.kwargs), "the env factory") if factory else _make(config)
    if isinstance(env, gym.vector.VectorEnv):
        raise UsageError(
            f"{config.id or 'the factory'} gave a vector env. To train on it, set env.vector=true."
        )
    if not isinstance(env, gym.Env):
        raise UsageError(
            f"{config.id or 'the factory'} gave a {type(env).__name__}, not a gymnasium.Env. {OLD_API}"
        )
    _allow_options(env.unwrapped)
    if config.max_episode_steps is not None:
        _lift_time_limits(env)
    if atari is not None and is_raw_atari(env):
        env = AtariGame(env, atari)
    env = _wrap(env, config)
    if config.max_episode_steps is not None:
        env = gym.wrappers.TimeLimit(env, config.max_episode_steps)
    return _with_timestep(env) if config.add_timestep else env


def takes_options(reset: Callable[..., Any]) -> bool:
    parameters = inspect.signature(reset).parameters.values()
    return any(p.name == "options" or p.kind is p.VAR_KEYWORD for p in parameters)


def _allow_options(env: Any) -> None:
    """Gymnasium's wrappers pass `options` to `reset` even when there are none."""
    reset = env.reset
    if inspect.ismethod(reset) and not takes_options(reset):
        env.reset = lambda options=None, **seed: reset(**seed)


def _lift_time_limits(env: Env) -> None:
    while limit := find_wrapper(env, gym.wrappers.TimeLimit):
        limit._max_episode_steps = sys.maxsize
        env = limit.env


def build_batch(
    config: EnvConfig, atari: AtariConfig, count: int, streams: OwnStreams | None = None
) -> Batch:
    """`count` envs as one vector env, from an id's vector entry point or from a factory."""
    if streams is None or not streams.names:
        env = _build_vector(config, atari, count)
    else:
        _find(config.id)
        with streams:
            env = VectorWithOwnStreams(_build_vector(config, atari, count), streams)
    return Batch(env, config.id, count, seeds_alone=find_wrapper(env, AtariGames) is not None)


def _build_vector(config: EnvConfig, atari: AtariConfig, count: int) -> Any:
    if config.add_timestep:
        raise UsageError(
            "env.add_timestep does not work with env.vector. Put the time into the observations."
        )
    if "num_envs" in config.kwargs:
        raise UsageError(
            "Rollcast sets num_envs for each group. Remove it from env.kwargs, and set env.count."
        )
    made = _make_vector(config, atari, count)
    if not isinstance(made, gym.vector.VectorEnv):
        raise UsageError(
            f"env.vector is set, but {config.id} gave a {type(made).__name__}, "
            "not a gymnasium.vector.VectorEnv. "
            "Unset env.vector, or return one."
        )
    if (actual := getattr(made, "num_envs", None)) != count:
        made.close()
        raise UsageError(
            f"{config.id} was called with num_envs={count}, but its num_envs is {actual}. "
            "Make as many envs as it is asked for: Rollcast makes one vector env for each group."
        )
    env = FromTorch(made)
    _make_pools_seedable(env)
    return _wrap(env, config)


def _make_pools_seedable(env: VectorEnv) -> None:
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
            key: _argument(wrapper, key, value) for key, value in untagged(entry).items() if key != "name"
        }
        env = _call(wrapper, arguments, f"the wrapper {entry['name']}", env)
    return env


def simulator(env: Env) -> Any:
    """The object that does the simulating, under every wrapper and adapter."""
    inner: Any = env.unwrapped
    if isinstance(inner, OneEnv):
        inner = inner.batch.env.unwrapped
        return inner.envs[0].unwrapped if isinstance(inner, gym.vector.SyncVectorEnv) else inner
    return inner


def find_wrapper(env: Any, kind: type | tuple[type, ...]) -> Any:
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper | OneEnv):
        if isinstance(env, kind):
            return env
        env = env.batch.env if isinstance(env, OneEnv) else env.env
    return None


def time_limit(env: Env) -> int | None:
    wrapper = find_wrapper(env, gym.wrappers.TimeLimit)
    return wrapper._max_episode_steps if wrapper else None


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


def _make(config: EnvConfig) -> Any:
    factory, name = _find(config.id)
    if factory is not None:
        return _call(factory, untagged(config.kwargs), config.id)
    limit = -1 if config.max_episode_steps is not None else None
    with _registry_errors(name, config):
        return gym.make(name, max_episode_steps=limit, disable_env_checker=True, **untagged(config.kwargs))


def _make_vector(config: EnvConfig, atari: AtariConfig, count: int) -> Any:
    factory, name = _find(config.id)
    limit: dict[str, Any] = (
        {} if config.max_episode_steps is None else {"max_episode_steps": config.max_episode_steps}
    )
    if factory is not None:
        return _call(factory, {"num_envs": count, **untagged(config.kwargs), **limit}, config.id)
    with _registry_errors(name, config):
        spec = gym.spec(name)
        if str(spec.entry_point).startswith("ale_py."):
            frames = (
                {"max_num_frames_per_episode": limit["max_episode_steps"] * atari.frame_skip} if limit else {}
            )
            return AtariGames(spec.kwargs | untagged(config.kwargs) | frames, atari, count)
        if spec.vector_entry_point is None:
            raise UsageError(
                f"{name} has no vector entry point. Unset env.vector: "
                "env servers step ordinary envs in parallel."
            )
        return gym.make_vec(spec, count, "vector_entry_point", **untagged(config.kwargs), **limit)


def _find(reference: str) -> tuple[Callable[..., Any] | None, str]:
    """The factory that `reference` names, or else its id in Gymnasium's registry."""
    source, _, name = reference.rpartition(":")
    if source:
        module = load_module(source)
        if callable(factory := getattr(module, name, None)):
            return factory, name
        if name.isidentifier() and name not in gym.registry:
            load_object(reference, "the env")
    if name not in gym.registry:
        _register_atari(name)
    return None, name


@contextlib.contextmanager
def _registry_errors(name: str, config: EnvConfig) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            yield
    except (gym.error.UnregisteredEnv, gym.error.DeprecatedEnv) as error:
        hint = "" if "Did you mean" in str(error) else close_name(name, list(gym.registry))
        source = config.id.rpartition(":")[0]
        fix = (
            f"Importing {source} did not register it. If the package registers its envs only on request, "
            "write a factory that asks it to and calls gymnasium.make, "
            "and name that as path/to/file.py:factory."
            if source
            else "For an env from another package, write module:Id."
        )
        raise UsageError(f"there is no env {name!r}: {error}{hint} {fix}") from None
    except gym.error.DependencyNotInstalled as error:
        if "mujoco" in str(error).lower():
            raise missing_extra(name, "mujoco") from None
        raise UsageError(f"{name} needs a package that is not installed: {error}") from None
    except gym.error.Error as error:
        raise UsageError(f"cannot make the env {name!r}: {error}") from None
    except TypeError as error:
        if "unexpected keyword argument" in str(error) and any(repr(k) in str(error) for k in config.kwargs):
            raise UsageError(
                f"env.kwargs does not fit {name}: {str(error).split(' was raised')[0]}."
            ) from None
        raise


def _register_atari(name: str) -> None:
    try:
        import ale_py
    except ImportError:
        if name.startswith("ALE/") or "NoFrameskip" in name or name.startswith(("Pong-", "Breakout-")):
            raise missing_extra(name, "atari") from None
    else:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


def _call(function: Callable[..., Any], keywords: dict[str, Any], label: str, *arguments: Any) -> Any:
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError as error:
        raise UsageError(f"the arguments {sorted(keywords)} do not fit {label}: {error}.") from None
    except ValueError:
        pass  # compiled callables may have no signature to check
    return function(*arguments, **keywords)


def _argument(wrapper: Callable[..., Any], name: str, value: Any) -> Any:
    if not isinstance(value, list):
        return value
    with contextlib.suppress(KeyError, ValueError):
        annotation = str(inspect.signature(wrapper).parameters[name].annotation).lower()
        if "ndarray" in annotation and "tuple" not in annotation.partition("ndarray")[0]:
            return np.array(value)
    return _tupled(value)


def _tupled(value: Any) -> Any:
    return tuple(map(_tupled, value)) if isinstance(value, list) else value

"""Building one env from its settings. Everything in Rollcast that needs an env gets it here."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from rollcast_env_server.atari import AtariGame, is_raw_atari
from rollcast_proto.config import AtariConfig, EnvConfig
from rollcast_proto.errors import UsageError, missing_extra
from rollcast_runtime.usercode import close_name, load_module, load_object

Env = gym.Env[Any, Any]

OLD_API = (
    "Rollcast needs Gymnasium's API, where `reset(seed=, options=)` gives (observation, info) and `step` "
    "gives five values. Update the env, or wrap it in shimmy's GymV21CompatibilityV0."
)


def build_env(config: EnvConfig, atari: AtariConfig | None, factory: Callable[..., Env] | None = None) -> Env:
    """The env with all its preprocessing but the frame stack, which is kept per group."""
    env = _call(factory, config.kwargs, "the env factory") if factory else _make(config)
    if not isinstance(env, gym.Env):
        raise UsageError(
            f"{config.id or 'the factory'} gave a {type(env).__name__}, not a gymnasium.Env. {OLD_API}"
        )
    if atari is not None and is_raw_atari(env):
        env = AtariGame(env, atari)
    for entry in config.wrappers:
        arguments = {key: _tupled(value) for key, value in entry.items() if key != "name"}
        env = _call(
            load_object(entry["name"], "env.wrappers"), arguments, f"the wrapper {entry['name']}", env
        )
    if config.max_episode_steps is not None:
        env = gym.wrappers.TimeLimit(env, config.max_episode_steps)
    return _with_timestep(env) if config.add_timestep else env


def find_wrapper(env: Env, kind: type) -> Any:
    while isinstance(env, gym.Wrapper):
        if isinstance(env, kind):
            return env
        env = env.env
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
    source, _, name = config.id.rpartition(":")
    if source:
        module = load_module(source)
        if callable(factory := getattr(module, name, None)):
            return _call(factory, config.kwargs, config.id)
        if name.isidentifier() and name not in gym.registry:
            load_object(config.id, "the env")
    if name not in gym.registry:
        _register_atari(name)
    limit = -1 if config.max_episode_steps is not None else None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            return gym.make(name, max_episode_steps=limit, disable_env_checker=True, **config.kwargs)
    except (gym.error.UnregisteredEnv, gym.error.DeprecatedEnv) as error:
        hint = "" if "Did you mean" in str(error) else close_name(name, list(gym.registry))
        raise UsageError(
            f"there is no env {name!r}: {error}{hint} For an env from another package, write module:Id."
        ) from None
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


def _tupled(value: Any) -> Any:
    return tuple(map(_tupled, value)) if isinstance(value, list) else value

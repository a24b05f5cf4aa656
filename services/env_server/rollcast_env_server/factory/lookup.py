"""Finds an env by its name and makes it, through a factory or Gymnasium's registry."""

import contextlib
import importlib.util
import inspect
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym

from rollcast_env_server.factory.atari import AtariGames
from rollcast_proto.arguments import untagged
from rollcast_proto.config import AtariConfig, EnvConfig
from rollcast_proto.errors import UsageError, advice_in_image, missing_extra
from rollcast_runtime.usercode import (
    SCRIPT,
    close_name,
    find_given,
    load_module,
    load_object,
    note_scripted,
    registered,
)

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX would leave torch no room on a GPU

JAX_LIBRARIES = ("gymnax", "brax", "mujoco_playground")


def make_one(config: EnvConfig) -> Any:
    factory, name = find_env(config.id)
    if factory is not None:
        return checked_call(factory, untagged(config.kwargs), config.id)
    limit = -1 if config.max_episode_steps is not None else None
    with _registry_errors(name, config):
        return gym.make(name, max_episode_steps=limit, disable_env_checker=True, **untagged(config.kwargs))


def make_vector(config: EnvConfig, atari: AtariConfig, count: int) -> Any:
    factory, name = find_env(config.id)
    steps = config.max_episode_steps
    limit: dict[str, Any] = {} if steps is None else {"max_episode_steps": steps}
    if factory is not None:
        offered = {key: value for key, value in {"num_envs": count, **limit}.items() if takes(factory, key)}
        return checked_call(factory, offered | untagged(config.kwargs), config.id)
    with _registry_errors(name, config):
        spec = gym.spec(name)
        if str(spec.entry_point).startswith("ale_py."):
            frames = {} if steps is None else {"max_num_frames_per_episode": steps * atari.frame_skip}
            return AtariGames(spec.kwargs | untagged(config.kwargs) | frames, atari, count)
        if spec.vector_entry_point is None:
            raise UsageError(
                f"{name} has no vector entry point. Unset env.vector: "
                "env servers step ordinary envs in parallel."
            )
        return gym.make_vec(spec, count, "vector_entry_point", **untagged(config.kwargs), **limit)


def takes(factory: Callable[..., Any] | None, name: str) -> bool:
    """Whether `factory` accepts this keyword. A JAX library's factory only seems to, and then fails."""
    if factory is None or str(getattr(factory, "__module__", "")).partition(".")[0] in JAX_LIBRARIES:
        return factory is None
    try:
        inspect.signature(factory).bind_partial(**{name: None})
    except TypeError:
        return False
    except ValueError:
        pass  # compiled callables may have no signature to check
    return True


def find_env(reference: str) -> tuple[Callable[..., Any] | None, str]:
    """The factory that `reference` names, or else its id in Gymnasium's registry."""
    source, _, name = reference.rpartition(":")
    if source == SCRIPT or name.endswith(".py"):  # which `load_object` refuses
        return load_object(reference, "the env"), name
    if source:
        library = source.partition(".")[0]
        is_known = library in JAX_LIBRARIES or source.startswith(("pettingzoo.", "mpe2."))
        if is_known and not importlib.util.find_spec(library):
            raise missing_extra(reference, "jax" if library in JAX_LIBRARIES else "pettingzoo")
        module = load_module(source)
        if callable(factory := getattr(module, name, None)):
            return factory, name
        if name.isidentifier() and name not in gym.registry:
            load_object(reference, "the env")
    if name not in gym.registry:
        _register_atari(name)
    if (spec := find_given(registered(name))) is not None:
        gym.registry[name] = spec
        if getattr(spec.entry_point, "__module__", None) == SCRIPT:
            note_scripted(name, spec.entry_point)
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
        fix = advice_in_image()
        raise UsageError(f"{name} needs a package that is not installed: {error}{fix and '.'}{fix}") from None
    except gym.error.Error as error:
        raise UsageError(f"cannot make the env {name!r}: {error}") from None
    except TypeError as error:
        if "unexpected keyword argument" in str(error) and any(repr(k) in str(error) for k in config.kwargs):
            cause = str(error).partition(" was raised")[0]
            raise UsageError(f"env.kwargs does not fit {name}: {cause}.") from None
        raise


def _register_atari(name: str) -> None:
    try:
        import ale_py
    except ImportError:
        if name.startswith("ALE/") or "NoFrameskip" in name or name.startswith(("Pong-", "Breakout-")):
            raise missing_extra(name, "atari") from None
    else:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


def checked_call(function: Callable[..., Any], keywords: dict[str, Any], label: str, *arguments: Any) -> Any:
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError as error:
        raise UsageError(f"the arguments {sorted(keywords)} do not fit {label}: {error}.") from None
    except ValueError:
        pass  # compiled callables may have no signature to check
    return function(*arguments, **keywords)

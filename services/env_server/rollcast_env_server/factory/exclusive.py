"""Caches `env.exclusive` envs, which a process may build only once."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from rollcast_env_server.factory.traits import configured_traits
from rollcast_proto.config import EnvConfig

T = TypeVar("T")

_kept: list[dict[str, tuple[Any, Callable[[], None]]]] = []


@contextlib.contextmanager
def keeping_exclusive_envs() -> Iterator[None]:
    """Within this context, building an exclusive env again returns the same instance. Exit closes it."""
    _kept.append({})
    try:
        yield
    finally:
        for _, close in _kept.pop().values():
            close()


def made_once(config: EnvConfig, make: Callable[[], T]) -> T:
    if configured_traits(config).can_be_copied or not _kept:
        return make()
    key = config.model_dump_json(include={"id", "kwargs", "wrappers", "max_episode_steps", "group_size"})
    if key not in _kept[-1]:
        env: Any = make()
        _kept[-1][key] = env, env.close
        env.close = lambda **_: None
    return _kept[-1][key][0]  # type: ignore[no-any-return]

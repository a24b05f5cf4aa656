"""Envs that use asyncio: those that keep a loop of their own, and those whose methods are coroutines."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from rollcast_proto.errors import UsageError
from rollcast_runtime.event_loops import OwnLoop
from rollcast_runtime.source_files import source_files

_PLAYWRIGHT = "playwright.sync_api"


class _InOwnLoop:
    env: Any
    own_loop: OwnLoop

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        return self.own_loop.call(self.env.reset, seed=seed, options=options)

    def step(self, action: Any) -> Any:
        return self.own_loop.call(self.env.step, action)

    def render(self) -> Any:
        return self.own_loop.call(self.env.render)

    def close(self, **keywords: Any) -> None:
        self.own_loop.call(self.env.close, **keywords)


class WithOwnLoop(_InOwnLoop, gym.Wrapper[Any, Any, Any, Any]):
    pass


class VectorWithOwnLoop(_InOwnLoop, gym.vector.VectorWrapper):
    pass


def with_own_loop(build: Callable[[], Any]) -> Any:
    """The env that `build` gives. One that has started Playwright, or may do so later, is wrapped."""
    own = OwnLoop()
    env = own.call(build)
    if own.loop or _may_start_playwright():
        env = WithOwnLoop(env) if isinstance(env, gym.Env) else VectorWithOwnLoop(env)
        env.own_loop = own
    return env


def _may_start_playwright() -> bool:
    return _PLAYWRIGHT in sys.modules or any(
        _PLAYWRIGHT.encode() in text for text in source_files.python_texts()
    )


def require_synchronous(layers: list[Any]) -> None:
    for layer in layers:
        for name in ("reset", "step"):
            if inspect.iscoroutinefunction(getattr(layer, name, None)):
                raise UsageError(
                    f"{type(layer).__name__}.{name} is an `async def`, but Rollcast calls envs "
                    "synchronously. Write an ordinary method that runs the coroutine with `asyncio.run`, "
                    "or with `run_until_complete` on a loop that the env keeps."
                )

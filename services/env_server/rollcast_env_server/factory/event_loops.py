"""Supports synchronous envs that keep their own asyncio loop running, as Playwright's sync API does."""

import sys
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from rollcast_runtime.event_loops import OwnLoop
from rollcast_runtime.source_files import source_files

_PLAYWRIGHT = "playwright.sync_api"


class _InOwnLoop:
    env: Any
    own_loop: OwnLoop

    def __getattr__(self, name: str) -> Any:
        """Forward public attributes, because the user did not ask for this wrapper."""
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)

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
    """Build an env, and wrap it if it has started Playwright or may do so later."""
    own = OwnLoop()
    env = own.call(build)
    if own.loop or _may_start_playwright():
        env = WithOwnLoop(env) if isinstance(env, gym.Env) else VectorWithOwnLoop(env)
        env.own_loop = own
    return env


def _may_start_playwright() -> bool:
    name = _PLAYWRIGHT.encode()
    return _PLAYWRIGHT in sys.modules or any(name in text for text in source_files.python_texts())

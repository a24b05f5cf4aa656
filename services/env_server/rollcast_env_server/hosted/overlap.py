"""Runs the async envs of a `SyncVectorEnv` concurrently, although it calls them one after another.

The calls that it is about to make are made in advance, all at once, and it then gets the stored results.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate

from rollcast_runtime.fibers import Fibers


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copied(own) for key, own in value.items()}
    return value.copy() if isinstance(value, np.ndarray) else value


class _Prefetched(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self._outcomes: deque[Any] = deque()

    def fetch(self, call: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        try:
            self._outcomes.append(call(*arguments, **keywords))
        except Exception as error:
            self._outcomes.append(error)
        return self._outcomes[-1]

    def keep_last_info(self) -> None:
        """A `SyncVectorEnv` copies an info's arrays before the reset that may write to them again."""
        *rest, info = self._outcomes.pop()
        self._outcomes.append((*rest, _copied(info)))

    def step(self, *_: Any, **__: Any) -> Any:
        if isinstance(outcome := self._outcomes.popleft(), Exception):
            raise outcome
        return outcome

    reset = step


@contextlib.contextmanager
def _fetched(vector: Any, fibers: Fibers, fetch: Callable[[int, _Prefetched], None]) -> Iterator[None]:
    envs = vector.envs
    prefetched = list(map(_Prefetched, envs))
    for row, env in enumerate(prefetched):
        fibers.start(row, partial(fetch, row), env)
    fibers.finish(range(len(envs)))
    vector.envs = prefetched
    try:
        yield
    finally:
        vector.envs = envs


def reset_concurrently(vector: Any, fibers: Fibers, seeds: list[int | None], options: Any) -> Any:
    chosen = options.get("reset_mask") if isinstance(options, dict) else None
    passed = options if chosen is None else {key: own for key, own in options.items() if key != "reset_mask"}

    def fetch(row: int, env: _Prefetched) -> None:
        if chosen is None or chosen[row]:
            own = (passed[row] or None) if isinstance(passed, list) else passed
            env.fetch(env.env.reset, seed=seeds[row], options=own)

    with _fetched(vector, fibers, fetch):
        return vector.reset(seed=seeds, options=options)


def step_concurrently(vector: Any, fibers: Fibers, actions: Any) -> Any:
    each, mode = list(iterate(vector.action_space, actions)), vector.autoreset_mode

    def fetch(row: int, env: _Prefetched) -> None:
        if mode is AutoresetMode.SAME_STEP or not vector._autoreset_envs[row]:
            outcome = env.fetch(env.env.step, each[row])
            if mode is AutoresetMode.SAME_STEP and isinstance(outcome, tuple) and any(outcome[2:4]):
                env.keep_last_info()
                env.fetch(env.env.reset)
        elif mode is AutoresetMode.NEXT_STEP:
            env.fetch(env.env.reset)

    with _fetched(vector, fibers, fetch):
        return vector.step(actions)

"""CartPole behind a wait, as a remote simulator would be. The waits do not follow the env's seed."""

import asyncio
import os
import time

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv


class Waits(gym.Env):
    """Its waits are lognormal, with the `mean` in seconds. With `log`, it appends when each began and ended."""

    def __init__(self, mean: float = 0.02, sigma: float = 1.2, log: str | None = None, **_) -> None:
        self._cartpole = CartPoleEnv()
        self.observation_space, self.action_space = (
            self._cartpole.observation_space,
            self._cartpole.action_space,
        )
        waits = np.random.default_rng().lognormal
        self._draw = lambda: mean * waits(-(sigma**2) / 2, sigma)
        self._log = log and os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._unwritten: list[float] = []

    def reset(self, *, seed=None, options=None):
        return self._cartpole.reset(seed=seed)

    def step(self, action):
        began, wait = time.time(), self._draw()
        time.sleep(wait)
        return self._finish(action, began, wait)

    def close(self):
        if self._log:
            self._write()
            os.close(self._log)

    def _finish(self, action, began: float, wait: float):
        if self._log:
            self._unwritten += began, began + wait  # a late wake-up does not count as busy
            if len(self._unwritten) >= 128:
                self._write()
        return self._cartpole.step(action)

    def _write(self) -> None:
        os.write(self._log, np.array(self._unwritten).tobytes())
        self._unwritten = []


class Awaits(Waits):
    async def step(self, action):
        began, wait = time.time(), self._draw()
        await asyncio.sleep(wait)
        return self._finish(action, began, wait)


gym.register("Waits-v0", Waits)


def busy_envs(log: str, first: float, last: float) -> float:
    """How many were waiting, on average between these times."""
    spans = np.fromfile(log).reshape(-1, 2).clip(first, last)
    return float((spans[:, 1] - spans[:, 0]).sum() / (last - first))

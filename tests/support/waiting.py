"""CartPole behind waits of random length. No wait changes what it does."""

import asyncio
import ctypes
import os
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

SLEEPER = sys.executable, "-c", "import time; time.sleep(600)"
PROBE_SEEDS = range(2**31 - 3, 2**31)


def env(name):
    return f"{__name__}:{name}"


class Waits(gym.Wrapper):
    """It logs its waits in the `folder`, and has its `trouble` at an env's 20th step, so many `times`."""

    def __init__(self, wait=0.002, folder=None, trouble=None, times=1):
        super().__init__(gym.make("CartPole-v1"))
        self.draw = lambda waits=np.random.default_rng(): wait * waits.lognormal(0, 1)  # noqa: B008
        self.folder, self.trouble, self.times = folder and Path(folder), trouble, times
        self.bonus, self.seed, self.steps = 0.0, None, 0

    def reset(self, *, seed=None, options=None):
        self.seed, self.steps = (self.seed, self.steps) if seed is None else (seed, 0)
        return self.env.reset(seed=seed)

    def step(self, action):
        began = time.time()
        if self.is_in_trouble():
            self.go_wrong()
        time.sleep(self.draw())
        return self.finish(action, began)

    def finish(self, action, began):
        if self.folder and self.seed not in PROBE_SEEDS:
            with (self.folder / "waits").open("a") as log:
                log.write(f"{began} {time.time()} {os.getpid()}\n")
        observation, reward, *rest, _ = self.env.step(action)
        return observation, reward + self.bonus, *rest, {"steps": self.steps, "lock": (_ for _ in ())}

    def is_in_trouble(self):
        """Always in the same env, which is the first to get that far."""
        self.steps += 1
        if not self.trouble or self.steps != 20 or self.seed in PROBE_SEEDS:
            return False
        with (self.folder / "seeds").open("a") as seeds:
            seeds.write(f"{self.seed}\n")
        first, *others = (self.folder / "seeds").read_text().split()
        return first == str(self.seed) and others.count(first) < self.times

    def go_wrong(self):
        if self.trouble == "raise":
            raise ZeroDivisionError("the simulator gave up")
        if self.trouble == "spin":
            while True:
                time.sleep(0.01)
        self.note_child(child := subprocess.Popen(SLEEPER))
        if self.trouble == "run":
            child.wait()
        ctypes.string_at(0) if self.trouble == "crash" else time.sleep(600)

    def note_child(self, child):
        (self.folder / f"child-{child.pid}").touch()


def compute(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


class Computes(Waits):
    def step(self, action):
        compute(0.002)
        return self.env.step(action)


class Unseeded(Waits):
    """Its first steps do not wait."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.env.reset(seed=int.from_bytes(os.urandom(2)))

    def step(self, action):
        self.steps += 1
        time.sleep(0.005 if self.steps > 4 else 0)
        return self.env.step(action)


class Awaits(Waits):
    async def reset(self, *, seed=None, options=None):
        await asyncio.sleep(self.draw())
        return super().reset(seed=seed)

    async def step(self, action):
        began = time.time()
        if self.is_in_trouble():
            if self.trouble == "raise":
                sys.exit(3)
            self.note_child(child := await asyncio.create_subprocess_exec(*SLEEPER))
            self.ticker = asyncio.create_task(self.tick())
            await child.wait()
        await asyncio.sleep(self.draw())
        return self.finish(action, began)

    async def tick(self):
        try:
            await asyncio.sleep(600)
        finally:
            (self.folder / "cancelled").touch()

    async def close(self):
        await asyncio.sleep(0)
        if self.folder:
            (self.folder / "closed").touch()


SCRATCH = [0]


class Shares(Waits):
    """Right while its instances take turns, and wrong on threads."""

    def step(self, action):
        SCRATCH[0], began = action, time.time()
        time.sleep(self.draw())
        action, SCRATCH[0] = SCRATCH[0], 0
        return self.finish(action, began)


class SharesLate(Shares):
    def step(self, action):
        return Shares.step(self, action) if self.steps > 1000 else Waits.step(self, action)


class AwaitsAndShares(Awaits):
    async def step(self, action):
        SCRATCH[0] = action
        await asyncio.sleep(self.draw())
        return self.finish(SCRATCH[0], time.time())


class Bound(Waits):
    """It only works on the main thread."""

    database = sqlite3.connect(":memory:")

    def step(self, action):
        self.database.execute("select 1")
        return super().step(action)


def spans(folder):
    return np.loadtxt(Path(folder, "waits"), ndmin=2)


def most_at_once(folder):
    began, ended, _ = spans(folder).T
    return max(np.count_nonzero((began <= moment) & (moment < ended)) for moment in began)

"""Waiting envs that draw from global generators. They stand apart, since Rollcast reads an env's source."""

import asyncio
import random

import numpy as np

from tests.support.waiting import PROBE_SEEDS, Awaits, Waits


def env(name):
    return f"{__name__}:{name}"


class Draws(Waits):
    def step(self, action):
        self.bonus = np.random.rand() + random.random()
        return super().step(action)


class DrawsLate(Waits):
    def step(self, action):
        self.bonus = np.random.rand() if self.steps == 2 and self.seed not in PROBE_SEEDS else 0.0
        return super().step(action)


class DrawsInTasks(Awaits):
    async def step(self, action):
        async def later():
            await asyncio.sleep(self.draw())
            return random.random()

        self.bonus = np.random.rand() + await asyncio.create_task(later())
        return await super().step(action)

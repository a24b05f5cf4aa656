"""An env that sleeps instead of computing, so that two cores can stand for many."""

import time

import gymnasium as gym
import numpy as np


class Sleepy(gym.Wrapper):
    """CartPole with a step that takes from `least` to `most` seconds.

    With `rare`, a step takes `most` with that chance and `least` otherwise; without, any time between.
    """

    def __init__(self, least: float = 0.01, most: float = 0.01, rare: float | None = None) -> None:
        super().__init__(gym.make("CartPole-v1"))
        self._least, self._most, self._rare = least, most, rare
        self._clock = np.random.default_rng()  # timing changes no observation, so it needs no seed

    def step(self, action):
        draw = self._clock.random()
        time.sleep(
            self._least + (self._most - self._least) * (draw if self._rare is None else draw < self._rare)
        )
        return super().step(action)

"""Envs that no preset knows."""

import time

import gymnasium as gym
import numpy as np


class Sleepy(gym.Wrapper):
    """CartPole with a step that sleeps from `least` to `most` seconds, so that two cores can stand for many.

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


class Cart(gym.Env):
    """A quick env as a user would write it: a cart with friction is to park at 0."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.speed, self.t = self.np_random.uniform(-3, 3), 0.0, 0
        return np.float32([self.place, self.speed]), {}

    def step(self, action):
        self.speed = 0.9 * self.speed + 0.1 * float(action[0])
        self.place += 0.1 * self.speed
        self.t += 1
        return np.float32([self.place, self.speed]), -abs(self.place), False, self.t >= 100, {}


class Free(gym.Env):
    """An env that costs next to nothing, with an observation of `kind`: numbers, items, graph or picture."""

    action_space = gym.spaces.Discrete(4)

    def __init__(self, kind: str = "numbers", size: int = 8) -> None:
        """`size` is the count of numbers, the most items or nodes, or a picture's side."""
        item, random = gym.spaces.Box(-1, 1, (4,), seed=0), np.random.default_rng(0)
        counts = random.integers(size // 2, size + 1, 64).tolist()
        if kind == "items":
            self.observation_space = gym.spaces.Sequence(item, stack=True)
            self._shown = [random.uniform(-1, 1, (count, 4)).astype(np.float32) for count in counts]
        elif kind == "graph":
            self.observation_space = gym.spaces.Graph(item, gym.spaces.Box(-1, 1, (1,), seed=0), seed=0)
            self._shown = [self.observation_space.sample(num_nodes=n, num_edges=2 * n) for n in counts]
        else:
            form = (0, 255, (size, size, 3), np.uint8) if kind == "picture" else (-1, 1, (size,))
            self.observation_space = gym.spaces.Box(*form, seed=0)
            self._shown = [self.observation_space.sample() for _ in counts]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.left = self.np_random.integers(20, 64, 2).tolist()
        return self._shown[self.place], {}

    def step(self, action):
        reward, self.left = float(action == self.place % 4), self.left - 1
        self.place = (self.place + 1) % len(self._shown)
        return self._shown[self.place], reward, not self.left, False, {}

"""Envs that report costs beside their rewards, in raw units. `penalties` are fixed prices, for comparison."""

import math

import gymnasium as gym
import numpy as np

from examples.algorithms.delivery import Delivery


class Circuit(gym.Env):
    """Drive round a circle whose sides lie off the track, on a budget of energy."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,))
    action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps = [*self.np_random.uniform(-0.3, 0.3, 2), 0.0, 0.0], 0
        return np.float32(self.state), {}

    def step(self, action):
        (x, y, dx, dy), (push_x, push_y) = self.state, action.tolist()
        dx, dy = 0.8 * dx + 0.05 * push_x, 0.8 * dy + 0.05 * push_y
        x, y = x + dx + self.np_random.normal(0, 0.01), y + dy
        self.state, self.steps = [x, y, dx, dy], self.steps + 1
        reward = 100 * (x * dy - y * dx) / (1 + 4 * (math.hypot(x, y) - 1) ** 2)
        costs = {"off_track": float(abs(x) > 0.7), "joules": 500 * (push_x**2 + push_y**2)}
        return np.float32(self.state), reward, False, self.steps == 80, costs


class Trawler(gym.Env):
    """Stay in port, fish inshore or fish offshore. The further out and the rougher the sea, the riskier."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.waves, self.stock, self.steps = self.np_random.uniform(0, 4), 1.0, 0
        return np.float32([self.waves, self.stock]), {}

    def step(self, action):
        catch = (0, 400 * self.stock, 700)[action]
        risk = 1e-4 * (0, 1, 4)[action] * (0.3 + self.waves) ** 2
        self.stock += 0.1 * (1 - self.stock) - 0.1 * self.stock * (action == 1)
        self.waves = abs(2 + 0.7 * (self.waves - 2) + self.np_random.normal(0, 0.8))
        self.steps += 1
        return np.float32([self.waves, self.stock]), catch, False, self.steps == 40, {"risk": risk}


class Penalised(gym.Wrapper):
    def __init__(self, env, penalties):
        super().__init__(env)
        self._penalties = penalties

    def step(self, action):
        observation, reward, *ends, info = self.env.step(action)
        return (
            observation,
            reward - sum(price * info[key] for key, price in self._penalties.items()),
            *ends,
            info,
        )


def make(name, penalties=None):
    return Penalised({"Delivery": Delivery, "Circuit": Circuit, "Trawler": Trawler}[name](), penalties or {})

"""An env with a cost beside its reward: a van earns for distance, and is fined for speed, more so in town."""

import gymnasium as gym
import numpy as np


class Delivery(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.speed, self.in_town, self.steps = 0.0, False, 0
        return np.float32([self.speed, self.in_town]), {}

    def step(self, action):
        self.speed = float(np.clip(self.speed + 0.3 * action[0], 0, 1))
        cost = self.speed**2 * (1.0 if self.in_town else 0.2)
        self.in_town ^= self.np_random.random() < 0.1
        self.steps += 1
        return np.float32([self.speed, self.in_town]), self.speed, False, self.steps == 50, {"cost": cost}

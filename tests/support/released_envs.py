"""The envs of the runs in tests/formats. Those runs hold this file to its hash, so never edit it."""

import gymnasium as gym
import numpy as np


class Largest(gym.Env):
    """Point at the largest of some numbers."""

    observation_space = gym.spaces.Sequence(gym.spaces.Box(0, 1, (1,), np.float64), stack=True)
    action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.items = self.np_random.random((self.np_random.integers(1, 5), 1))
        return self.items, {}

    def step(self, action):
        return self.items, float(action == self.items.argmax()), True, False, {}

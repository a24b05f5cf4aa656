"""At each step one unit attacks one target, and each unit can reach only some of the targets.

A mask for each action element cannot express that, so use the autoregressive head in unit_then_target.py.
"""

import gymnasium as gym
import numpy as np

UNITS, TARGETS = 3, 4


class Skirmish(gym.Env):
    """An attack on a target within reach pays that target's worth, and any other costs 1."""

    observation_space = gym.spaces.Dict(
        legal=gym.spaces.MultiBinary([UNITS, TARGETS]), worth=gym.spaces.Box(0, 1, (TARGETS,))
    )
    action_space = gym.spaces.MultiDiscrete([UNITS, TARGETS])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.deal(), {}

    def step(self, action):
        unit, target = action
        legal = bool(self.legal[unit, target])
        reward = float(self.worth[target]) if legal else -1.0
        self.steps += 1
        return self.deal(), reward, self.steps == 8, False, {"illegal": not legal}

    def deal(self):
        self.legal = (self.np_random.random((UNITS, TARGETS)) < 0.3).astype(np.int8)
        self.legal[self.np_random.integers(UNITS), self.np_random.integers(TARGETS)] = 1
        self.worth = self.np_random.random(TARGETS, np.float32)
        return {"legal": self.legal.copy(), "worth": self.worth}

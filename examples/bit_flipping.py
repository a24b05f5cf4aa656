"""A goal-conditioned env: flip one bit at a time until all match the goal, which random play never does.

rollcast train examples/bit_flipping.py:BitFlipping --algo dqn
"""

import gymnasium as gym
import numpy as np


class BitFlipping(gym.Env):
    def __init__(self, bits=20):
        row = gym.spaces.MultiBinary(bits)
        self.observation_space = gym.spaces.Dict(achieved_goal=row, desired_goal=row)
        self.action_space = gym.spaces.Discrete(bits)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return np.where((achieved_goal == desired_goal).all(-1), 0.0, -1.0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, self.action_space.n), dtype=np.int8)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.bits[action] ^= 1
        self.steps += 1
        reward = float(self.compute_reward(self.bits, self.goal, {}))
        solved = reward == 0
        return self.observe(), reward, solved, self.steps == len(self.bits), {"is_success": solved}

    def observe(self):
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal.copy()}

"""A combination lock that is too long to open by chance, and a curriculum that gets there digit by digit.

rollcast train --config examples/curriculum.toml
"""

import gymnasium as gym
import numpy as np

CODE = [2, 0, 3, 3, 1, 0, 2, 1, 3, 0, 1, 2]


class Lock(gym.Env):
    """Enter the last `difficulty` digits of the code. One wrong digit ends the episode."""

    observation_space = gym.spaces.Discrete(len(CODE) + 1)
    action_space = gym.spaces.Discrete(4)

    def __init__(self, difficulty=12):
        self.difficulty = difficulty

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = len(CODE) - self.difficulty
        return self.place, {}

    def step(self, action):
        right = action == CODE[self.place]
        self.place += int(right)
        opened = self.place == len(CODE)
        return self.place, float(opened), opened or not right, False, {"is_success": opened}


def raise_difficulty(update):
    level = update.state.get("level", 1)
    successes = [episode["is_success"] for episode in update.episodes]
    if successes and np.mean(successes) > 0.8 and level < len(CODE):
        update.state["level"] = level = level + 1
        update.set_env(difficulty=level)
    update.log("level", level)

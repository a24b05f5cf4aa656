"""A custom env with action masks: walk to the food on a small map, never into a wall."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

MOVES = np.array([[-1, 0], [1, 0], [0, -1], [0, 1]])


class Forager(gym.Env):
    def __init__(self, size: int = 5) -> None:
        self.size = size
        self.action_space = spaces.Discrete(len(MOVES))
        self.observation_space = spaces.Dict(
            map=spaces.Box(0, 1, (2, size, size), np.float32), energy=spaces.Box(0, 1, (1,), np.float32)
        )

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)  # drawing only from np_random is what makes the env repeatable
        cells = self.np_random.choice(self.size**2, 2, replace=False)
        self.walker, self.food = np.column_stack(divmod(cells, self.size))
        self.steps_left = 4 * self.size
        return self.observe(), {}

    def step(self, action: int) -> tuple:
        self.walker = self.walker + MOVES[action]
        self.steps_left -= 1
        fed = bool((self.walker == self.food).all())
        return self.observe(), 1.0 if fed else -0.05, fed or not self.steps_left, False, {"fed": fed}

    def action_masks(self) -> np.ndarray:
        reached = self.walker + MOVES
        return ((reached >= 0) & (reached < self.size)).all(1)

    def observe(self) -> dict:
        layers = np.zeros((2, self.size, self.size), np.float32)
        layers[0, *self.walker] = layers[1, *self.food] = 1
        return {"map": layers, "energy": np.array([self.steps_left / (4 * self.size)], np.float32)}

"""One env with a switch for each kind of space, as itself, as a vector env and as a game."""

from functools import partial
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

NUMBER = spaces.Box(-9, 9, (1,), np.float32)
ACTIONS = {
    "discrete": spaces.Discrete(3),
    "box": spaces.Box(-1, 1, (1,)),
    "mixed": spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.Discrete(3), spaces.Discrete(2)]),
}
PARTS = {
    "image": spaces.Box(0, 255, (16, 16, 1), np.uint8),
    "set": spaces.Sequence(NUMBER),
    "graph": spaces.Graph(NUMBER, NUMBER),
    "text": spaces.Text(4),
}


class Mix(gym.Env):
    def __init__(self, action="discrete", masks=False, goals=False, **parts):
        self.action_space, self.masks, self.goals = ACTIONS[action], masks, goals
        self.options = {"discrete": [3], "box": [], "mixed": [3, 2]}[action]
        keys = ["place", "secret", *["achieved_goal", "desired_goal"] * goals]
        self.observation_space = spaces.Dict(dict.fromkeys(keys, NUMBER) | {key: PARTS[key] for key in parts})

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (np.abs(achieved - desired)[..., 0] > 0.5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.t, self.goal = np.zeros(1, np.float32), 0, np.float32([self.np_random.integers(1, 4)])
        return self.observe(), self.info()

    def step(self, action):
        assert self.action_space.contains(action)
        if self.masks and self.options:
            assert (action[1] if isinstance(action, tuple) else action) != 1
        self.x = self.x + np.float32(spaces.flatten(self.action_space, action)[0] > 0)
        self.t += 1
        return (
            self.observe(),
            float(self.compute_reward(self.x, self.goal, {})),
            False,
            self.t == 3,
            self.info(),
        )

    def info(self):
        mask = np.array([option != 1 for size in self.options for option in range(size)])
        return {"cost": self.t} | ({"action_mask": mask} if self.masks and self.options else {})

    def observe(self):
        items = self.x + np.arange(2 + self.t % 2, dtype=np.float32)[:, None]
        every = {
            **{"place": self.x, "secret": -self.x, "achieved_goal": self.x, "desired_goal": self.goal},
            "image": np.full((16, 16, 1), 40 * self.t, np.uint8),
            "set": tuple(items),
            "graph": spaces.GraphInstance(items, items[:1], np.array([[0, 1]])),
            "text": "a" * (1 + self.t),
        }
        return {key: every[key] for key in self.observation_space}


class Mixes(ParallelEnv):
    possible_agents = ("left", "right")
    metadata: ClassVar = {}

    def __init__(self, **switches):
        self.envs = {agent: Mix(**switches) for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.envs)
        return self.by_agent([env.reset(seed=seed) for env in self.envs.values()])

    def step(self, actions):
        results = self.by_agent([env.step(actions[agent]) for agent, env in self.envs.items()])
        self.agents = [agent for agent, over in results[3].items() if not over]
        return results

    def state(self):
        return np.concatenate([env.x for env in self.envs.values()])

    def by_agent(self, results):
        return tuple(dict(zip(self.envs, column, strict=True)) for column in zip(*results, strict=True))


def make(num_envs=None, game=False, **switches):
    one = partial(Mixes if game else Mix, **switches)
    return one() if num_envs is None or game else gym.vector.SyncVectorEnv([one] * num_envs)

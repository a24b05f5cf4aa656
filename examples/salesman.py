"""The travelling salesman problem, for a pointer policy. Run this file to compare with nearest neighbour.

rollcast train examples/salesman.py:Salesman --set policy.points_at=cities --steps 500k --out runs/salesman
python examples/salesman.py runs/salesman
"""

import sys

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Salesman(gym.Env):
    """Home and each unvisited city are observed as an offset and a distance from the current city."""

    def __init__(self, cities=20):
        self.count = cities
        place = spaces.Box(-1.5, 1.5, (3,))
        self.observation_space = spaces.Dict(cities=spaces.Sequence(place, stack=True), home=place)
        self.action_space = spaces.Discrete(cities - 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        places = self.np_random.random((self.count, 2), np.float32)
        self.home, self.here, self.left = places[:1], places[0], places[1:]
        return self.observe(), {}

    def step(self, action):
        there, self.left = self.left[action], np.delete(self.left, action, 0)
        length = np.linalg.norm(there - self.here)
        self.here, done = there, not len(self.left)
        return self.observe(), -float(length + done * np.linalg.norm(there - self.home)), done, False, {}

    def observe(self):
        offsets = np.concatenate([self.home, self.left]) - self.here
        seen = np.column_stack([offsets, np.linalg.norm(offsets, axis=1)])
        return {"cities": seen[1:], "home": seen[0]}


def mean_tour(env, choose, tours=500):
    total = 0.0
    for seed in range(tours):
        observation, done = env.reset(seed=seed)[0], False
        while not done:
            observation, reward, done, _, _ = env.step(choose(observation))
            total -= reward
    return total / tours


if __name__ == "__main__":
    import rollcast

    for cities in (20, 30):
        agent, env = rollcast.load(sys.argv[1]).resized(cities), Salesman(cities)
        ours = mean_tour(env, lambda seen, agent=agent: agent.act(seen)[0])
        nearest = mean_tour(env, lambda seen: seen["cities"][:, 2].argmin())
        print(f"{cities} cities: tours of {ours:.3f}, {1 - ours / nearest:.1%} shorter than {nearest:.3f}")

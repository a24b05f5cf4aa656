"""One machine and a queue of jobs. Run this file to compare a policy with the usual rules.

rollcast train examples/dispatching.py:Workshop --set policy.points_at=jobs --out runs/workshop
python examples/dispatching.py runs/workshop
"""

import sys

import gymnasium as gym
import numpy as np
from gymnasium import spaces

ROOM = 16
FAMILIES = 3
SETUP = 1.5


class Workshop(gym.Env):
    """A late job costs its weight for each unit of time. Changing the family of jobs takes time too."""

    job = spaces.Dict(
        duration=spaces.Box(0, np.inf, ()),
        due_in=spaces.Box(-np.inf, np.inf, ()),
        weight=spaces.Box(0, np.inf, ()),
        needs_setup=spaces.Discrete(2),
        family=spaces.Discrete(FAMILIES),
    )
    observation_space = spaces.Dict(jobs=spaces.Sequence(job, stack=True))
    action_space = spaces.Discrete(ROOM)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.jobs, self.family, self.served = self.arrivals(5), 0, 0
        return self.observe(), {}

    def arrivals(self, count):
        """A row has the duration, the time until it is due, the weight and the family."""
        random = self.np_random
        numbers = random.uniform([0.5, 2, 0.5], [3, 12, 3], (count, 3))
        return np.column_stack([numbers, random.integers(FAMILIES, size=count)])

    def step(self, action):
        duration, _, _, family = self.jobs[action]
        time = duration + SETUP * (family != self.family)
        self.jobs[:, 1] -= time
        cost = self.jobs[:, 2] @ (-self.jobs[:, 1]).clip(0, time)
        waiting = np.delete(self.jobs, action, 0)
        coming = max(self.np_random.poisson(0.42 * time), not len(waiting))
        self.jobs = np.concatenate([waiting, self.arrivals(int(coming))])[:ROOM]
        self.family, self.served = family, self.served + 1
        return self.observe(), -float(cost), False, self.served >= 50, {}

    def observe(self):
        duration, due_in, weight, family = self.jobs.T.astype(np.float32)
        choices = {"needs_setup": (family != self.family).astype(int), "family": family.astype(int)}
        return {"jobs": {"duration": duration, "due_in": due_in, "weight": weight, **choices}}


RULES = {
    "first come": lambda jobs: 0,
    "shortest": lambda jobs: (jobs["duration"] + SETUP * jobs["needs_setup"]).argmin(),
    "earliest due": lambda jobs: jobs["due_in"].argmin(),
    "weighted shortest": lambda jobs: (
        (jobs["duration"] + SETUP * jobs["needs_setup"]) / jobs["weight"]
    ).argmin(),
}


def mean_cost(choose, episodes=300):
    env, total = Workshop(), 0.0
    for seed in range(episodes):
        observation, over = env.reset(seed=seed)[0], False
        while not over:
            observation, reward, _, over, _ = env.step(choose(observation["jobs"]))
            total -= reward
    return total / episodes


if __name__ == "__main__":
    import rollcast

    agent = rollcast.load(sys.argv[1])
    for name, rule in (RULES | {"the policy": lambda jobs: agent.act({"jobs": jobs})[0]}).items():
        print(f"{name}: {mean_cost(rule):.1f}")

"""An env that drives a C++ simulator through a pipe.

cmake -S examples/cpp -B examples/cpp/build && cmake --build examples/cpp/build
rollcast train examples/cpp/boat_env.py:make --steps 30k --out runs/boat
"""

import subprocess
from pathlib import Path

import gymnasium as gym
import numpy as np

PROGRAM = Path(__file__).parent / "build" / "simulator"


class Boat(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (5,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, program):
        self.program = subprocess.Popen(
            [program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="ascii", bufsize=1
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.ask("reset", self.np_random.integers(2**32))[0], {}

    def step(self, action):
        return *self.ask("step", *action.tolist()), False, {}

    def ask(self, *words):
        print(*words, file=self.program.stdin)
        if not (answer := self.program.stdout.readline()):
            raise RuntimeError(f"the simulator has ended, with status {self.program.wait()}")
        reward, arrived, *observation = map(float, answer.split())
        return np.array(observation, np.float32), reward, bool(arrived)

    def close(self):
        if self.program.poll() is None:
            self.program.communicate()


def make(program=PROGRAM):
    return gym.wrappers.TimeLimit(Boat(program), 100)

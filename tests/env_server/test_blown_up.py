"""An episode may terminate in an observation that is not finite."""

import gymnasium as gym
import numpy as np
import pytest

from rollcast.check import check_env
from rollcast_runtime.trust import remember
from tests.support.inprocess import settings_for


class Blows(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, terminates=True):
        self.terminates = terminates

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        over = self.t == 3
        seen = np.float32([np.nan if over else self.t])
        return seen, 1.0, over and self.terminates, over and not self.terminates, {}


def vector(num_envs, mode):
    return gym.vector.SyncVectorEnv([Blows] * num_envs, autoreset_mode=mode)


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep", "Disabled"])
def test_the_observation_before_stands_in_and_the_run_is_exact(local, mode):
    env = (
        (f"{__file__}:vector", "env.vector=true", f"env.kwargs.mode={mode}")
        if mode
        else [f"{__file__}:Blows"]
    )
    run = local(*env, "env.count=2", "rollout.horizon=8", "steps=48")
    horizon = run.next()
    assert horizon.terminated.any() and set(horizon.next_observations[0][horizon.terminated].flat) == {2}
    run.points = [None] * len(run.points)
    run.rebuild_groups()
    assert run.finish()["exact"]


@pytest.mark.parametrize("terminates", [True, False])
def test_check_minds_it_only_at_a_time_limit(terminates):
    remember(settings := settings_for(f"{__file__}:Blows", f"env.kwargs.terminates={terminates}"))
    assert ("NaN" in str(check_env(settings))) != terminates

"""PPO where episodes terminate at a fixed length."""

import gymnasium as gym
import numpy as np
import pytest

import rollcast
from tests.support.envs import Base
from tests.support.inprocess import LocalRun

QUICK = ("env.count=16", "env.group_size=16", "rollout.horizon=32", "ppo.minibatch=128")


class Hoard(Base):
    """Every step costs 10, and buying costs 1 more for nothing. A large stock shows that it is late."""

    observation_space = gym.spaces.Box(0, 99, (1,), np.float32)
    length = 20

    def begin(self):
        self.stock = 0

    def observe(self):
        return np.float32([self.stock])

    def advance(self, action):
        self.stock += action
        return -10.0 - action


class Clocked(Hoard):
    def observe(self):
        return np.float32([self.length - self.t])


class Truncated(Hoard):
    truncates = True


class Growing(Hoard):
    """Each episode is longer than the last."""

    def begin(self):
        self.stock, self.length = 0, self.length + 1

    def step(self, action):
        observation, reward, terminated, *_ = super().step(action)
        return observation, reward, terminated and self.length < 23, terminated and self.length >= 23, {}


class Overtime(Hoard):
    """One episode in twenty goes on for longer, and one in fifty for much longer."""

    def begin(self):
        self.stock, self.length = 0, self.np_random.choice([20, 21, 60], p=[0.93, 0.05, 0.02])


class Settling(Hoard):
    """Episodes come to have the same length, as they do when a policy has found the shortest way."""

    episodes = 0

    def begin(self):
        self.episodes += 1
        self.stock, self.length = 0, 6 + self.np_random.integers(20) * (self.episodes < 3)


def here(name):
    return f"{__file__}:{name}"


@pytest.mark.parametrize("name", ["Hoard", "Overtime"])
def test_an_action_that_only_shows_the_time_is_not_learnt(tmp_path, name):
    scores = []
    for on in ("true", "false"):
        run = LocalRun(tmp_path / on, here(name), *QUICK, "steps=10k", f"ppo.deadline_baseline={on}")
        run.finish()
        scores.append(rollcast.evaluate(run.out, env=here("Hoard")).mean)
    assert scores[0] == -200 and scores[1] < -210


def test_the_critic_and_the_baseline_add_up_to_the_return(local):
    run = local(here("Hoard"), *QUICK, "steps=16k")
    run.finish()
    (baseline,) = run.algorithm.reward_scaler.baselines
    values = rollcast.load(run.out).value(np.float32([0])) + baseline.table[:-1]
    assert values == pytest.approx(-10 * (1 - 0.99 ** np.arange(20, 0, -1)) / 0.01, abs=5)


@pytest.mark.parametrize("name", ["Clocked", "Truncated", "Settling"])
def test_other_envs_train_as_they_would_without_it(tmp_path, name):
    on, off = (
        LocalRun(tmp_path / on, here(name), *QUICK, "steps=3k", f"ppo.deadline_baseline={on}").finish()
        for on in ("true", "false")
    )
    assert on["weights_sha256"] == off["weights_sha256"]


def test_it_stops_once_episodes_outlive_the_deadline(local):
    run = local(here("Growing"), *QUICK, "steps=4k")
    sizes = []
    while not run.state.done:
        run.update()
        sizes.append(len(run.algorithm.reward_scaler.baselines[0].table))
    assert sizes[0] > 0 and sizes[-1] == 0


def test_it_goes_on_across_a_resume(tmp_path):
    arguments = here("Hoard"), *QUICK, "steps=3k"
    LocalRun(tmp_path / "stopped", *arguments).finish(updates=3)
    resumed, straight = (LocalRun(tmp_path / name, *arguments).finish() for name in ("stopped", "straight"))
    assert resumed["weights_sha256"] == straight["weights_sha256"]

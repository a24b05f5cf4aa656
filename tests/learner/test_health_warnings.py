"""Each health warning, on an env that is made to cause it."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

from benchmarks import runs
from rollcast_learner.health_warnings import judged_by_scores
from rollcast_runtime.files import read_json
from tests.support.cluster import metric, rollcast
from tests.support.envs import Base
from tests.support.inprocess import LocalRun

QUICK = ("env.count=16", "env.group_size=16", "rollout.horizon=32", "ppo.minibatch=128")


class Barren(Base):
    def advance(self, action):
        return 0.0


class Toll(Base):
    """Every step costs the same, and no episode ends before its time limit."""

    truncates = True

    def advance(self, action):
        return -1.0


class Late(Base):
    """It pays nothing for its first 400 steps."""

    lifetime = 0

    def advance(self, action):
        self.lifetime += 1
        return float(self.lifetime > 400)


class Timed(Base):
    def observe(self):
        return np.array([self.t / self.length], np.float32)


class Push(Timed):
    action_space = gym.spaces.Box(10, 30, (2,), np.float32)

    def advance(self, action):
        return float(action[0])


class Swing(Push):
    """The best actions are at the bounds, but at each in turn."""

    def advance(self, action):
        return 20 + float(action.sum() - 40) * (1 if self.t < 4 else -1)


class OneGoodAction(Timed):
    def advance(self, action):
        return float(action)


class Lottery(Base):
    length = 1

    def advance(self, action):
        return self.np_random.normal()

    def observe(self):
        return self.np_random.uniform(-1, 1, 1).astype(np.float32)


class Lucky(Base):
    """Each episode has a luck of its own, which swamps what answering the cue earns."""

    observation_space = gym.spaces.Box(-9, 9, (2,), np.float32)
    length, shown, stake = 20, 1, 1

    def begin(self):
        self.luck = self.np_random.normal()

    def observe(self):
        self.cue = self.np_random.integers(2)
        return np.float32([self.cue, self.shown * self.luck])

    def advance(self, action):
        return self.stake * (1 - abs(float(np.sum(action)) - self.cue)) + 3 * self.luck


class HiddenLuck(Lucky):
    action_space = gym.spaces.Box(0, 1, (1,), np.float32)
    shown = 0


class LuckAlone(Lucky):
    """The states pay differently, and the actions do not."""

    stake = 0

    def advance(self, action):
        return super().advance(action) + 3 * self.cue * np.sin(2 * self.luck + 1)


class Battery(Base):
    """Power is sold for under a third of its price. Holding and selling do the same while it is empty."""

    observation_space = gym.spaces.Box(0, 9, (2,), np.float32)
    action_space = gym.spaces.Discrete(3)
    length, load = 24, 0

    def begin(self):
        self.charge = 0.0

    def observe(self):
        self.price = 2 + np.sin(self.t / 4)
        return np.float32([self.charge, self.price])

    def advance(self, action):
        moved = np.clip(self.charge + np.sum(action) - 1, 0, 8) - self.charge
        self.charge += moved
        return -self.price * (self.load + moved * (1 if moved > 0 else 0.3))


class SmoothBattery(Battery):
    action_space = gym.spaces.Box(0, 2, (1,), np.float32)


class HomeBattery(Battery):
    """The house's load keeps every reward below 0, and each trade has a fee."""

    load = 1

    def advance(self, action):
        return super().advance(action) - 5 * abs(action - 1)


class RareRepair(Timed):
    """One action is right in all but the last step of 50."""

    length = 50

    def observe(self):
        return np.float32([self.t == 49])

    def advance(self, action):
        return -20.0 * (action == 0) if self.t == 49 else -float(action)


def here(name):
    return f"{__file__}:{name}"


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("Barren", {"no_reward"}),
        pytest.param("Toll", {"no_reward"}, marks=pytest.mark.long),
        ("Push", {"actions_at_bound"}),
        ("OneGoodAction", {"idle_policy"}),
        pytest.param("Lottery", {"critic_explains_nothing", "no_better_than_random"}, marks=pytest.mark.long),
        pytest.param("Swing", set(), marks=pytest.mark.long),
        ("Timed", {"no_better_than_random"}),
        ("Lucky", set()),
        pytest.param("HiddenLuck", set(), marks=pytest.mark.long),
        ("LuckAlone", {"no_better_than_random"}),
        ("Battery", {"idle_policy"}),
        pytest.param("SmoothBattery", {"idle_policy"}, marks=pytest.mark.long),
        pytest.param("HomeBattery", {"idle_policy"}, marks=pytest.mark.long),
        pytest.param("RareRepair", set(), marks=pytest.mark.long),
    ],
)
def test_an_env_gets_its_own_warning_and_no_other(local, name, kinds):
    assert local(here(name), *QUICK, "steps=16k").finish()["health"].keys() == kinds


@pytest.mark.long
@pytest.mark.parametrize(("name", "kinds"), [("Lucky", set()), ("HomeBattery", {"idle_policy"})])
def test_an_off_policy_run_is_judged_alike(local, name, kinds):
    settings = "algo=dqn", "env.count=16", "steps=12k", "policy.hidden=[32]", "dqn.batch=32"
    assert local(here(name), *settings).finish()["health"].keys() == kinds


def test_a_gain_in_single_steps_counts_only_if_the_scores_allow_it():
    tally = SimpleNamespace(count=1000, means=lambda: (0.0, 20.0), first_rates=[])
    for spread, kinds in ((100, set()), (1, {"no_better_than_random"})):
        tally.first_scores = tally.latest_scores = np.linspace(-spread, spread, 30)
        assert judged_by_scores({}, tally, step_gain=0.5, late=True).keys() == kinds


def test_a_higher_reward_per_step_counts_where_lengths_make_the_returns_noisy():
    lengths = np.linspace(10, 100, 30)
    tally = SimpleNamespace(count=1000, means=lambda: (0.0, 55.0))
    tally.first_rates, tally.latest_rates = 4.6 + lengths / 1000, 4.9 + lengths / 1000
    tally.first_scores = tally.first_rates * lengths
    for shortened, kinds in ((1.0, set()), (0.8, {"no_better_than_random"})):
        tally.latest_scores = tally.latest_rates * lengths * shortened
        assert judged_by_scores({}, tally, step_gain=0.0, late=True).keys() == kinds


def test_a_collapsed_entropy_is_a_warning_only_until_the_scores_rise(local):
    run = local(here("OneGoodAction"), *QUICK, "steps=16k", "ppo.saturation_coef=0")
    assert "entropy_collapsed" not in run.finish()["health"] and "entropy_collapsed" in run.state.warnings()


def test_a_warning_passes_with_its_cause(local):
    run = local(here("Late"), *QUICK, "steps=8k")
    held = []
    while not run.state.done:
        run.update()
        held.append("no_reward" in run.state.warnings())
    assert held == [False] * 9 + [True] * 3 + [False] * 4


@pytest.mark.long
def test_the_watch_goes_on_across_a_resume(tmp_path):
    arguments = tmp_path, here("Barren"), *QUICK, "steps=6k"
    assert not LocalRun(*arguments).finish(updates=6)["health"]
    assert "in 6,144 steps" in LocalRun(*arguments).finish()["health"]["no_reward"]


@pytest.mark.long
def test_a_live_run_logs_a_warning_once_and_shows_it(cluster):
    http = cluster.port()
    process = cluster.train(here("Barren"), *runs.sets(*QUICK), "--steps", "1e9", "--http", http)
    runs.wait_for(lambda: (read_json(cluster.out / "status.json") or {}).get("health"), "the warning")
    assert metric(http, "rollcast_health_warning", kind="no_reward") == 1
    assert "warning: no reward has been seen" in rollcast("status", cluster.out).stdout
    process.terminate()
    process.wait()
    assert process.log().count("kind=no_reward") == 1

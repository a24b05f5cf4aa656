"""A finished run compares its policy with constant actions."""

import json
import time
from unittest.mock import Mock

import gymnasium as gym
import pytest
from structlog.testing import capture_logs

import rollcast
from rollcast.results.baselines import POLICY, Plays
from rollcast.results.final_check import KIND, check_against_constants
from rollcast_runtime.files import read_json, write_json
from tests.support.cluster import rollcast as command
from tests.support.inprocess import LocalRun


class Cue(gym.Env):
    """It pays for the option that it shows, and a `bonus` for the last option."""

    observation_space = gym.spaces.Discrete(3)
    action_space = gym.spaces.Discrete(3)
    steps = 0

    def __init__(self, bonus=0.0, noise=0.0):
        self.bonus, self.noise = bonus, noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.cue = 0, self.np_random.integers(3)
        return self.cue, {}

    def step(self, action):
        Cue.steps += 1
        reward = (action == self.cue) + self.bonus * (action == 2) + self.noise * self.np_random.normal()
        self.t, self.cue = self.t + 1, self.np_random.integers(3)
        return self.cue, float(reward), False, self.t >= 10, {}


class Fussy(Cue):
    """With `fuss`, it fails or hangs as soon as it steps."""

    def __init__(self, fuss=None):
        super().__init__()
        self.fuss = fuss

    def step(self, action):
        if self.fuss == "hangs":
            time.sleep(600)
        if self.fuss == "fails":
            raise RuntimeError("jammed")
        return super().step(action)


class Fee(gym.Env):
    """Any action but zero costs a fee."""

    observation_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, high=1.0, length=10):
        self.action_space = gym.spaces.Box(-1, high, (1,))
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.np_random.uniform(-1, 1, 1).astype("f"), {}

    def step(self, action):
        self.t += 1
        reward = -abs(action[0])
        return self.np_random.uniform(-1, 1, 1).astype("f"), float(reward), False, self.t >= self.length, {}


def checked(folder, *assignments, name="Cue", steps=20_000):
    """The warnings after a policy that follows the cue is checked with these settings."""
    run = LocalRun(folder, f"{__name__}:{name}", "steps=3k", *assignments)
    write_json(folder / "summary.json", run.finish() | {"steps": steps})
    Cue.steps = 0
    check_against_constants(run.folder, seconds=60)
    return read_json(folder / "summary.json")["health"]


@pytest.mark.parametrize("noise", [0, 30])
def test_a_good_policy_is_cleared_after_a_few_episodes(tmp_path, noise):
    assert checked(tmp_path, f"eval.kwargs.noise={noise}") == {}
    assert 0 < Cue.steps <= 6 * 4 * 10


def test_a_policy_that_uses_its_observations_but_loses_to_a_constant_is_reported(tmp_path):
    assert "always option 2" in checked(tmp_path, "eval.kwargs.bonus=3", steps=4000)[KIND]
    assert Cue.steps <= 1000


@pytest.mark.parametrize(
    ("setting", "named"),
    [("eval.kwargs.length=500", "the middle action"), ("env.kwargs.high=3", "the action nearest to zero")],
)
def test_doing_nothing_is_tried_in_long_episodes_and_off_the_middle(tmp_path, setting, named):
    assert named in checked(tmp_path, setting, name="Fee", steps=4000)[KIND]


def test_a_lucky_constant_is_not_named():
    scores = {POLICY: [0] * 4, "lucky": [30, -20, 25, -15], "steady": [1, 2, 1, 2]}
    outcomes = {name: {n: Mock(score=x) for n, x in enumerate(own)} for name, own in scores.items()}
    assert Plays(outcomes, [], {}, []).surest(["lucky", "steady"]) == "steady"


@pytest.mark.parametrize("setting", ["eval.constants=false", "stop_at=0.5"])
def test_some_runs_take_no_further_step(tmp_path, setting):
    assert checked(tmp_path, "eval.kwargs.bonus=3", setting, steps=2000) == {} and Cue.steps == 0


@pytest.mark.parametrize("setting", ["eval.kwargs.fuss=fails", "eval.kwargs.unknown=1"])
def test_an_env_that_fails_leaves_the_run_as_it_was(tmp_path, setting):
    with capture_logs() as logs:
        assert checked(tmp_path, setting, name="Fussy") == {}
    assert any("was not compared" in line["event"] for line in logs)


@pytest.mark.parametrize("debug", [[], pytest.param(["--debug"], marks=pytest.mark.long)])
def test_the_command_warns_by_itself(tmp_path, debug):
    bonus = ["--set", "eval.kwargs.bonus=3"]
    done = command("train", f"{__name__}:Cue", "--steps", "10k", *bonus, *debug, "--out", tmp_path)
    assert KIND in json.loads(done.stdout)["health"] and "no better than a constant action" in done.stderr
    assert debug or "no better than a constant action" in command("status", tmp_path).stdout


@pytest.mark.long
def test_a_check_that_hangs_does_not_hold_the_run(tmp_path):
    config = {"eval": {"kwargs": {"fuss": "hangs"}}}
    run = rollcast.train(f"{__name__}:Fussy", steps="10k", config=config, out=tmp_path, progress=False)
    assert run.summary["status"] == "finished" and run.summary["health"] == {}

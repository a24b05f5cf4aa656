"""Envs and vector envs in the forms that people write them."""

import contextlib

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import rollcast
from benchmarks import runs
from rollcast_config.settings import validate
from rollcast_env_server.factory.build import build_batch
from rollcast_env_server.inspection.report import inspect_env
from tests.support.inprocess import settings_for

SMALL = ("env.vector=true", "env.count=2", "rollout.horizon=16", "ppo.minibatch=32", "steps=96")


def here(name):
    return f"{__file__}:{name}"


class Walks(gym.vector.VectorEnv):
    """Three steps, each of which shows its action. It declares a `mode` only if it is given one."""

    single_observation_space = Box(0, 9, (1,))
    single_action_space = Discrete(2)

    def __init__(self, num_envs, at_once, pays, mode=None):
        self.num_envs, self.at_once, self.pays = num_envs, at_once, pays
        self.metadata = {"autoreset_mode": mode} if mode else {}

    def reset(self, *, seed=None, options=None):
        self.t = np.zeros(self.num_envs)
        return np.zeros((self.num_envs, 1), np.float32), {}

    def step(self, actions):
        self.t = np.where(self.t == 3, 0, self.t + 1)
        over, rewards = self.t == 3, (self.t > 0) * float(self.pays)
        self.t[over & self.at_once] = 0
        return np.float32((self.t > 0) * (1 + actions))[:, None], rewards, over, over & False, {}


class Tempts(gym.Env):
    """Only the action that it forbids pays, besides its `tip`."""

    observation_space = action_space = Discrete(2)
    tip = 0.0

    def action_masks(self):
        return [True, False]

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, action + self.tip, True, False, {}


def of_ordinary(num_envs, kind):
    return getattr(gym.vector, kind)([lambda: gym.wrappers.TimeLimit(Tempts(), 9)] * num_envs)


@pytest.mark.parametrize(("pays", "sign"), [(True, "pays a reward"), (False, "heeds the action")])
def test_a_reset_in_the_same_step_that_is_not_declared_is_refused(pays, sign):
    config = validate(
        settings_for(here("Walks"), *SMALL, "env.kwargs.at_once=true", f"env.kwargs.pays={pays}")
    )
    with pytest.raises(rollcast.UsageError, match=f"declares no autoreset mode, and {sign}"):
        inspect_env(config.env, config.atari, probe=True)


@pytest.mark.parametrize("form", ["{at_once=false,pays=true}", "{at_once=true,pays=true,mode='SameStep'}"])
def test_the_usual_mode_needs_no_word_and_a_termination_needs_no_final_obs(local, form):
    run = local(here("Walks"), *SMALL, f"env.kwargs={form}")
    assert not inspect_env(run.config.env, run.config.atari, probe=True).unrepeatable
    run.finish()
    assert set(runs.outcome(run.out)[1]) == {("3.0", "3")}


@pytest.mark.parametrize("kind", ["SyncVectorEnv", "AsyncVectorEnv"])
def test_masks_and_changes_reach_the_envs_inside(local, kind):
    run = local(here("of_ordinary"), *SMALL, f"env.kwargs.kind={kind}", change={"env.attributes.tip": 0.5})
    run.finish()
    scores = [score for score, _ in runs.outcome(run.out)[1]]
    assert set(scores) == {"0.0", "0.5"} and scores[-1] == "0.5"


def test_an_idle_game_of_breakout_ends():
    config = validate(settings_for("BreakoutNoFrameskip-v4", "env.vector=true"))
    batch = build_batch(config.env, config.atari, 1)
    batch.reset(np.ones(1, bool), {0: 0})
    assert any(batch.step(np.zeros(1, np.int64))[2][0] for _ in range(400))


class MasksLate(gym.Env):
    observation_space = action_space = Discrete(2)
    reset = Tempts.reset

    def step(self, action):
        return 0, 0.0, False, False, {"action_mask": [True, False]}


@pytest.mark.parametrize(
    ("task", "words"),
    [
        ([here("MasksLate")], "gave none at its first `reset`"),
        (["CartPole-v1", "env.wrappers=gymnasium.wrappers:NormalizeObservation"], "policy.normalize_obs"),
        (
            ["CartPole-v1", *SMALL, "env.wrappers=gymnasium.wrappers.vector:NormalizeObservation"],
            "policy.normalize_obs",
        ),
    ],
)
def test_an_env_that_would_train_to_no_use_is_refused_for_a_new_run_alone(task, words):
    config = validate(settings_for(*task))
    assert inspect_env(config.env, config.atari, probe=False).spec
    with pytest.raises(rollcast.UsageError, match=words):
        inspect_env(config.env, config.atari, probe=True)


def test_the_config_and_the_adapters_declare_what_an_env_can_do():
    def traits(*task):
        config = validate(settings_for(*task, "env.vector=true"))
        with contextlib.closing(build_batch(config.env, config.atari, 1)) as batch:
            return batch.traits

    games, machine = traits("ALE/Pong-v5"), traits("CartPole-v1", "env.exclusive=true")
    assert games.can_be_seeded_alone and games.can_be_copied and games.can_be_probed
    assert (games.family, games.sticky_actions) == ("atari", 0.25)
    assert not (machine.can_be_seeded_alone or machine.can_be_copied or machine.can_be_probed)
    assert isinstance(traits(here("of_ordinary"), "env.kwargs.kind=SyncVectorEnv").simulator, gym.Env)

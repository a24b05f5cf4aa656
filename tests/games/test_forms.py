"""Games in the forms that people write them."""

import os

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, Tuple
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.classic import tictactoe_v3
from pettingzoo.utils import BaseWrapper
from pettingzoo.utils.wrappers import BaseParallelWrapper

import rollcast
from benchmarks import runs
from rollcast_config.settings import validate
from rollcast_env_server.inspection.report import inspect_env
from rollcast_learner.memory_needs import _needs
from tests.support.inprocess import LocalRun, resolved, settings_for

SMALL = ("env.count=4", "rollout.horizon=8", "ppo.minibatch=32", "ppo.epochs=1", "policy.hidden=[8]")


def here(name):
    return f"{__file__}:{name}"


class Party(ParallelEnv):
    """Everyone is paid 1 for each of four steps, with a `twist` for the agent `b`."""

    metadata = {}  # noqa: RUF012
    render_mode = None

    def __init__(self, twist=None, names="a b c", width=2):
        self.twist, self.width = twist, width
        self.possible_agents = names.split() if isinstance(names, str) else [f"ant_{n}" for n in range(names)]

    def observation_space(self, agent):
        return Box(0, 9, (self.width,))

    def action_space(self, agent):
        return Discrete(2)

    def state(self):
        return {"time": self.t, "board": {"cells": np.eye(2)}}

    def seen(self, agents):
        return {agent: np.full(self.width, self.t, np.float32) for agent in agents}

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, list(self.possible_agents)
        return self.seen(self.agents), {}

    def step(self, actions):
        self.t += 1
        listed = list(self.agents)
        seen, rewards = self.seen(listed), dict.fromkeys(actions, 1.0)
        ended = dict.fromkeys(listed, self.t == 4)
        if self.t == 1 and self.twist in ("martyr", "early"):
            ended["b"] = True
        self.agents = [agent for agent in listed if not ended[agent]]
        if self.t == 2 and self.twist == "respawns":
            ended["b"] = True
        if self.t == 2 and self.twist == "rests":
            del seen["b"]
        if self.t == 4 and self.twist == "martyr":
            rewards["b"] = 10.0
        infos = {agent: {"is_success": agent == "b", "size": len(agent)} for agent in listed}
        return seen, rewards, ended, dict.fromkeys(listed, False), infos


class Tips(BaseParallelWrapper):
    tip = 0.0

    def step(self, actions):
        seen, rewards, *rest = super().step(actions)
        return seen, {agent: reward + self.tip for agent, reward in rewards.items()}, *rest


def wrapped():
    return BaseParallelWrapper(Tips(Party()))


class Ledger(AECEnv):
    """Two take turns, and each round pays both 1. Its `fault` is in how it tells them."""

    metadata = {}  # noqa: RUF012
    possible_agents = ("a", "b")

    def __init__(self, fault):
        self.fault = fault

    observation_space = action_space = staticmethod(lambda agent: Discrete(2))

    def observe(self, agent):
        return 0

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.moves = ["a", "b"], "a", 0
        self.rewards, self._cumulative_rewards = {"a": 0, "b": 0}, {"a": 0, "b": 0}
        self.terminations, self.truncations = {"a": False, "b": False}, {"a": False, "b": False}
        self.infos = {"a": {}, "b": {}}

    def step(self, action):
        if self.terminations[mover := self.agent_selection]:
            return self._was_dead_step(action)
        self.moves += 1
        if self.fault != "total is never cleared":
            self._cumulative_rewards[mover] = 0
        if self.fault != "rewards are never cleared":
            self._clear_rewards()
        if mover == "b":
            self.rewards = {"a": 1, "b": 1}
            if self.fault != "total is never kept":
                self._accumulate_rewards()
        if self.fault == "rewards are cleared too soon":
            self._clear_rewards()
        self.terminations = dict.fromkeys(self.agents, self.moves == 6)
        self.agent_selection = "ab"[self.moves % 2]


class Listed(gym.Env):
    observation_space = action_space = Tuple([Discrete(2)] * 2)

    def reset(self, *, seed=None, options=None):
        return (0, 0), {}

    def step(self, action):
        return (0, 0), [1.0, 0.0], True, False, {}


@pytest.mark.parametrize(
    ("more", "score"),
    [("env.kwargs.twist=respawns", 4), ("env.kwargs.twist=rests", 11 / 3), ("policy.central_critic=true", 4)],
)
def test_respawns_rests_and_a_dict_of_state_train(local, more, score):
    summary = local(here("Party"), *SMALL, "steps=288", more).finish()
    assert summary["exact"] and summary["mean_return"] == pytest.approx(score)


def test_a_reward_after_an_agents_end_belongs_to_its_last_action(tmp_path, monkeypatch):
    """The horizon cuts games in two, and the run resumes while such a step is open."""
    trained = []
    monkeypatch.setattr(
        rollcast.PPO,
        "update",
        lambda _, horizon: trained.extend(horizon.rewards[:, 1::3][horizon.valid[:, 1::3]]),
    )
    task = (here("Party"), *SMALL, "steps=288", "rollout.horizon=6", "env.kwargs.twist=martyr")
    for updates in (1, None):
        LocalRun(tmp_path, *task).finish(updates)
    assert trained == [11] * 24


@pytest.mark.parametrize("names", ["a b c", "c a b"])
def test_an_info_is_the_mean_over_agents_with_the_success_of_those_who_left(local, names):
    row = local(here("Party"), *SMALL, "env.kwargs.twist=early", f"env.kwargs.names={names}").update()
    assert row["is_success"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("fault", ["none", "total is never cleared", "total is never kept"])
def test_turns_are_paid_right_where_that_is_beyond_doubt(local, fault):
    assert local(here("Ledger"), *SMALL, f"env.kwargs.fault={fault}").update()["mean_return"] == 3


@pytest.mark.parametrize("fault", ["rewards are never cleared", "rewards are cleared too soon"])
def test_two_accounts_of_the_rewards_that_differ_are_refused(fault):
    config = validate(settings_for(here("Ledger"), f"env.kwargs.fault={fault}"))
    with pytest.raises(rollcast.UsageError, match=r"`last\(\)` gives it 1.*`rewards` added up to"):
        inspect_env(config.env, config.atari, probe=True)


def test_a_list_of_rewards_is_told_how_to_become_a_game():
    config = validate(settings_for(here("Listed")))
    with pytest.raises(rollcast.UsageError, match="PettingZoo ParallelEnv"):
        inspect_env(config.env, config.atari, probe=True)


def test_a_change_reaches_the_inner_of_two_wrappers(local):
    run = local(here("wrapped"), *SMALL, "steps=288", change={"env.attributes.tip": 1.0})
    run.finish()
    assert runs.outcome(run.out)[1][-1] == ("8.0", "4")


def test_init_from_matches_policies_by_name(local):
    task = (here("Party"), *SMALL, "steps=96", "agents.policies={a='a',b='b',c='c'}")
    source = local(*task)
    source.finish()
    started = local(*task, "env.kwargs.names=c a b", f"init_from={source.out}")
    started.finish(0)
    theirs, ours = (rollcast.load(run.out) for run in (source, started))
    assert all(
        torch.equal(ours.of(name).module.actor.weight, theirs.of(name).module.actor.weight) for name in "abc"
    )
    with pytest.raises(rollcast.UsageError, match="same names"):
        local(*task, "agents.policies={a='a',b='b',c='d'}", f"init_from={source.out}")


class OwnBoard(BaseWrapper):
    """Tic-tac-toe inside a class of a user's own, who may pay both players the first one's reward."""

    def __init__(self, together):
        super().__init__(tictactoe_v3.env())
        self.together = together

    @property
    def unwrapped(self):
        return self

    def step(self, action):
        super().step(action)
        if self.together and len(self.rewards) == 2:
            self.rewards["player_2"] = self._cumulative_rewards["player_2"] = self.rewards["player_1"]


def test_self_play_follows_the_rewards_and_not_the_games_name():
    named, own, together = (
        resolved(settings_for(*task))[0].model_dump(exclude={"env"})
        for task in (
            ["pettingzoo.classic.tictactoe_v3:env"],
            *([f"{__name__}:OwnBoard", f"env.kwargs.together={flag}"] for flag in ("false", "true")),
        )
    )
    assert named == own and (own["selfplay"]["pool"], together["selfplay"]["pool"]) == (16, 0)


@pytest.mark.long
def test_the_estimate_for_a_crowd_is_near_its_measured_memory(tmp_path):
    def peak(*task):
        process = runs.start(
            "train", task[0], *runs.sets(*task[1:]), "--debug", "--out", tmp_path / str(len(task))
        )
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        return usage.ru_maxrss * 1024

    task = (here("Party"), "steps=1", "ppo.epochs=1", "rollout.horizon=32")
    crowd = (*task, "env.kwargs.names=200", "env.kwargs.width=500")
    estimate = sum(_needs(*resolved(settings_for(*crowd)), None).values())
    assert 0.4 < estimate / (peak(*crowd) - peak(*task)) < 1.3


def test_a_game_with_huge_observations_gets_fewer_envs_unless_they_are_set():
    crowd = (here("Party"), "env.kwargs.names=20", "env.kwargs.width=50000")
    assert [resolved(settings_for(*crowd, *more))[0].env.count for more in ([], ["env.count=16"])] == [4, 16]

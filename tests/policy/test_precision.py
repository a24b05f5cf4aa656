"""A number keeps its digits until it has been centred or looked up."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

import rollcast
from benchmarks import runs
from rollcast.results.export import export_onnx
from rollcast_policy.compiler.graph import open_session
from tests.support.inprocess import LocalRun

NORTHING, MILLISECONDS, ID = 5.4e6, 1_700_000_000_000, 123_456_789
FORMS = {
    "doubles": (spaces.Box(0, 1e7, (1,), np.float64), lambda side: np.array([NORTHING + 0.1 * side])),
    "undeclared": (spaces.Box(0, 1e7, (1,)), lambda side: np.array([NORTHING + 0.1 + 0.1 * side])),
    "integers": (spaces.Box(0, 2**60, (1,), np.int64), lambda side: np.array([MILLISECONDS + side])),
    "items": (
        spaces.Sequence(spaces.Box(0, 1e7, (1,), np.float64), stack=True),
        lambda side: np.full((2, 1), NORTHING + 0.1 * side),
    ),
    "undeclared items": (
        spaces.Sequence(spaces.Box(0, 1e7, (1,))),
        lambda side: (np.array([NORTHING + 0.1 + 0.1 * side]),),
    ),
}


class Side(gym.Env):
    """The right action shows only in the last digits of a large number."""

    action_space = spaces.Discrete(2)

    def __init__(self, form="doubles"):
        self.observation_space, self.show = FORMS[form]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        return self.show(self.side), {}

    def step(self, action):
        return self.show(self.side), float(action == self.side), True, False, {"id": ID + self.side, "x": 0.1}


def sides(num_envs):
    return gym.vector.SyncVectorEnv([Side] * num_envs)


class Alone(ParallelEnv):
    possible_agents = agents = ("a",)
    metadata: ClassVar = {}

    def __init__(self):
        self.side = Side("undeclared")

    def observation_space(self, agent):
        return self.side.observation_space

    def action_space(self, agent):
        return self.side.action_space

    def reset(self, seed=None, options=None):
        self.agents = ["a"]
        return tuple({"a": value} for value in self.side.reset(seed=seed))

    def step(self, actions):
        self.agents = []
        return tuple({"a": value} for value in self.side.step(actions["a"]))


SMALL = (
    "env.count=8",
    "rollout.horizon=16",
    "steps=1024",
    "policy.hidden=[8]",
    "ppo.lr=0.02",
    "ppo.epochs=4",
)
DQN = ("algo=dqn", "dqn.warmup_steps=128", "dqn.lr=0.02", "dqn.updates_per_step=0.1", "dqn.buffer=1000")
CASES = {
    **{form: ("Side", f"env.kwargs.form={form}") for form in FORMS},
    "plain scaling": ("Side", "policy.robust_scaling=false", "env.frame_stack=2"),
    "replayed": ("Side", *DQN),
    "vector": ("sides", "env.vector=true"),
    "game": ("Alone",),
}


@pytest.mark.parametrize("case", CASES)
def test_a_large_offset_hides_nothing(local, case):
    env, *settings = CASES[case]
    run = local(f"{__file__}:{env}", *SMALL, *settings)
    run.finish()
    assert run.score(20) == 1


def test_an_export_takes_doubles_only_where_they_matter(local, tmp_path):
    run = local(f"{__file__}:Side", *SMALL)
    run.finish()
    export_onnx(run.out, file := tmp_path / "policy.onnx")
    seen = np.array([[NORTHING], [NORTHING + 0.1]])
    assert open_session(file.read_bytes()).run(["action"], {"observation": seen})[0].tolist() == [0, 1]
    rollcast.Agent.new(f"{__file__}:Side").save(untrained := tmp_path / "new.safetensors")
    assert "observation: tensor(float)" in export_onnx(untrained, file)


class Lookup(torch.nn.Module):
    seen: ClassVar = set()

    def __init__(self, space):
        super().__init__()
        self.table = torch.nn.Embedding(11, 4)

    def forward(self, ids):
        self.seen.update(ids.flatten().tolist())
        return self.table(ids % 11).flatten(1)


def test_raw_ids_reach_a_network_as_the_env_gave_them(local):
    raw = f"policy.factory={__name__}:Lookup", "policy.raw_inputs=true", "policy.compile=false"
    local(f"{__file__}:Side", *SMALL, "env.kwargs.form=integers", *raw).update()
    assert Lookup.seen - {0, 1} == {MILLISECONDS, MILLISECONDS + 1}


class ReadsInfos:
    def loss(self, batch):
        self.log("side", batch.infos["id"] - ID)
        assert set(batch.infos["id"].tolist()) <= {ID, ID + 1} and batch.infos["x"].dtype == torch.float32
        return super().loss(batch)


class InfoPpo(ReadsInfos, rollcast.PPO):
    pass


class InfoDqn(ReadsInfos, rollcast.DQN):
    pass


@pytest.mark.parametrize("settings", [("InfoPpo",), ("InfoDqn", "dqn.warmup_steps=0", "dqn.buffer=1000")])
def test_ids_in_step_keys_reach_a_loss_whole_and_through_a_resume(tmp_path, settings):
    task = f"{__file__}:Side", "env.count=4", "rollout.horizon=8", "env.step_keys=['id','x']"
    for _ in range(2):
        LocalRun(tmp_path, *task, f"algo={__file__}:{settings[0]}", *settings[1:]).finish(1)
    assert all(0 < float(row["side"]) < 1 for row in runs.rows(tmp_path / "progress.csv"))


def test_an_action_that_float32_cannot_resolve_is_refused():
    class Far(Side):
        action_space = spaces.Box(NORTHING, NORTHING + 1, (1,), np.float64)

    with pytest.raises(rollcast.UsageError, match="take an offset"):
        rollcast.Agent.new(Far)

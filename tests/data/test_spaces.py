"""The spaces of an `.npz` with no env, and the env that its policy is later given."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import rollcast
from rollcast.results.evaluation import Match, play_here, settings_for
from rollcast_proto.errors import UsageError
from tests.data.test_files import minari_home, saved  # noqa: F401
from tests.support import inprocess

RANDOM = np.random.default_rng(0)
SEEN = RANDOM.uniform(-1, 1, (60, 4))
COUNT = np.arange(60)
QUICK = "steps=1", "rollout.horizon=1", "policy.hidden=[8]", "policy.compile=false"


def spec_for(actions, *assignments, observations=SEEN, **arrays):
    data = saved(arrays, observations=observations, actions=actions)
    return inprocess.resolved(inprocess.settings_for("", *assignments, algo="bc", data=data))[1]


@pytest.fixture
def clone(local):
    def train(observations, actions, *assignments, algo="bc", **arrays):
        data = saved(arrays, observations=observations, actions=actions)
        run = local("", *QUICK, f"algo={algo}", f"data={data}", *assignments)
        run.finish()
        return run

    return train


def played(run, env):
    match = Match(rollcast.load(run.out), 0, settings=settings_for(env, {"env": {"max_episode_steps": 3}}))
    return play_here(match, 1)


@pytest.mark.parametrize(
    "actions",
    [
        COUNT % 2 * 1.0,
        COUNT % 2 * 2,
        COUNT % 2 * 4 - 2,
        25 + COUNT % 36,
        COUNT,
        0 * COUNT,
        (COUNT == 7) * (2**31 - 1),
    ],
    ids=["floats", "one_never_occurs", "torques", "set_points", "many", "constant", "huge"],
)
def test_ambiguous_actions_are_asked_for(actions):
    with pytest.raises(UsageError, match=r"Name the env.*columns.choices.actions=.*columns.bounds.actions="):
        spec_for(actions)


def test_spaces_that_are_plain_or_declared():
    assert spec_for(COUNT % 3).choices == (3,)
    assert spec_for(COUNT % 2 * 1.0, action_masks=np.ones((60, 5))).choices == (5,)
    assert spec_for(25.0 + COUNT % 36).action[0].high == (60,)
    assert spec_for(COUNT % 2 * 2, "columns.choices.actions=[0,1,2,3]").choices == (4,)
    assert spec_for(25 + COUNT % 30, "columns.bounds.actions=[20,60]").action[0].low == (20,)
    nested = {"actions.arm": SEEN[:, :2], "actions.grip": np.c_[COUNT % 2, COUNT % 2 - 1]}
    declared = "columns.bounds.actions.arm=[-1,[1,2]]", "columns.choices.actions.grip=[[0,1],[-1,0,1]]"
    arm, grip = spec_for(None, *declared, **nested).action
    assert (arm.high, grip.sizes, grip.starts) == ((1, 2), (2, 3), (0, -1))
    with pytest.raises(UsageError, match=r"columns.choices.observations=.*save the array as floats"):
        spec_for(COUNT % 2, observations=COUNT % 16)


@pytest.mark.parametrize(
    ("env", "setting", "words"),
    [
        ("CartPole-v1", "columns.choices.actions=[0,1,2]", "another space than the env"),
        ("", "columns.choices.action=[0,1]", "names action, but the run has observations, actions"),
        ("", "columns.choices.actions=[0,2]", "count up by 1"),
        ("", "columns.choices.actions=[1,2]", "actions has 0 in row 0"),
        ("", "columns.bounds.actions=[1,0]", "`columns` does not fit actions"),
    ],
)
def test_a_declared_space_must_agree(local, env, setting, words):
    with pytest.raises(UsageError, match=words):
        local(env, "algo=bc", f"data={saved({}, observations=SEEN, actions=COUNT % 2)}", setting)


class Picky(gym.Env):
    observation_space = gym.spaces.Tuple([gym.spaces.Discrete(3), gym.spaces.Box(-1, 1, (1,))])
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return (2, np.zeros(1, np.float32)), {"action_mask": np.array([1, 0])}

    def step(self, action):
        assert action == 0
        return self.reset()[0], 0.0, False, False, self.reset()[1]


def test_a_policy_takes_its_envs_shapes_nesting_and_masks(clone, local):
    flat = clone(SEEN[:, :3], SEEN[:, 3])
    assert played(flat, "Pendulum-v1").lengths == [3]
    for heir in (["algo=ppo"], ["algo=bc", "data=data.npz"]):
        local("Pendulum-v1", f"init_from={flat.out}", *heir)
    student = local("Pendulum-v1", "algo=distil", f"distil.teacher={flat.out}", "env.count=1", *QUICK)
    assert student.finish()["status"] == "finished"

    parts = {"observations.0": COUNT % 3, "observations.1": SEEN[:, 0]}
    declared = "columns.choices.observations.0=[0,1,2]", "columns.choices.actions=[0,1]"
    assert played(clone(None, COUNT**0, *declared, **parts), f"{__name__}:Picky").lengths == [3]


@pytest.mark.parametrize(
    ("env", "width", "actions", "words"),
    [
        ("MountainCar-v0", 2, COUNT % 2, r"action is \(choice of 2 .* \(choice of 3 .* with the env named"),
        ("Pendulum-v1", 3, 50 * SEEN[:, :1], "the env takes only -2 to 2"),
    ],
)
def test_a_policy_that_does_not_fit_its_env_says_why(clone, local, env, width, actions, words):
    run = clone(SEEN[:, :width], actions)
    for use in (
        lambda: played(run, env),
        lambda: local(env, f"init_from={run.out}"),
        lambda: local(env, "algo=distil", f"distil.teacher={run.out}"),
    ):
        with pytest.raises(UsageError, match=f"trained with no env.*{words}"):
            use()


def test_later_data_keeps_the_first_runs_spaces(clone, local):
    def week(top, *assignments):
        arrays = {"rewards": SEEN[:, 0], "terminations": COUNT**0}
        return clone(SEEN, np.linspace(25, top, 60), *assignments, algo="iql", **arrays)

    first = week(60)
    start = f"init_from={first.out}", "iql.lr=0"
    assert week(55, *start).spec.action == first.spec.action
    with pytest.raises(UsageError, match=r"bounds, 25 to 60.*columns.bounds.actions"):
        week(65, *start)
    wider = week(65, *start, "columns.bounds.actions=[25,70]")
    seen = [torch.from_numpy(SEEN).float()]
    torch.testing.assert_close(*(run.policy.greedy(seen, None, None).actions for run in (wider, first)))

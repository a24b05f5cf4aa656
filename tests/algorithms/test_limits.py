"""Limits on costs, and actions that an env replaces."""

import gymnasium as gym
import minari
import numpy as np
import pytest

import rollcast
from rollcast.results.evaluation import Match, play_here
from rollcast_proto.errors import UsageError
from rollcast_runtime.csv_files import Evaluation, write_evaluations
from tests.support.tasks import OFF_POLICY, SMALL


class Tap(gym.Env):
    """Each of two taps earns the root of its flow, so the best flows are those that just keep the limits."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Box(0, 1, (2,))

    def __init__(self, unit=1.0, most=None, reported=None):
        self.unit, self.most, self.reported = unit, most, reported

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        info = {}
        if self.most is not None and action[0] > self.most:
            action = np.float32([self.most, action[1]])
            info["executed_action"] = self.reported or action
        self.t += 1
        info |= {"water": action[0] * self.unit, "oil": {"litres": action[1] / self.unit}}
        return (
            np.zeros(1, np.float32),
            float(np.sqrt(action + 0.05).sum() * self.unit),
            False,
            self.t == 4,
            info,
        )


TAP = f"{__name__}:Tap"


def vector_taps(num_envs):
    return gym.vector.SyncVectorEnv([lambda: Tap(most=0.4)] * num_envs)


@pytest.mark.parametrize(
    "settings",
    [
        ["steps=30k", "rollout.horizon=16", "ppo.epochs=4", "env.group_size=16"],
        pytest.param(["algo=sac", "steps=8k", "policy.hidden=[32,32]"], marks=pytest.mark.long),
    ],
    ids=["ppo", "sac"],
)
def test_the_greedy_policy_spends_each_limit_in_any_units(local, settings):
    limits = "limits.water=1200", "limits.oil.litres=0.0028"
    run = local(TAP, "env.kwargs.unit=1000", "ppo.gamma=0.5", *limits, *settings, "eval.every_steps=0")
    assert not [kind for kind in run.finish()["health"] if kind.startswith("limit")]
    costs = play_here(Match(rollcast.load(run.out), 0), 1).info
    assert [costs["water:sum"] / 1200, costs["oil.litres:sum"] / 0.0028] == pytest.approx([0.98] * 2, abs=0.1)


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_prices_resume_and_a_limit_that_is_not_met_is_named(local, algo):
    settings = TAP, *SMALL, *OFF_POLICY, f"algo={algo}", "steps=1280", "limits.water=-1", "limits.watr=1"
    whole, parts = local(*settings), local(*settings)
    parts.finish(4)
    summary, resumed = whole.finish(), type(parts)(parts.out, *settings).finish()
    assert resumed["exact"] and resumed["weights_sha256"] == summary["weights_sha256"]
    assert "is not met" in summary["health"]["limit.water"] and "spelling" in summary["health"]["limit.watr"]


@pytest.mark.parametrize(("limit", "steps"), [(9, 384), (2.5, 256), (0.5, 128)])
def test_best_is_the_best_within_the_limits_or_else_the_nearest(local, limit, steps):
    (run := local(TAP, *SMALL, "steps=384", "eval.every_steps=128", f"limits.water={limit}")).finish()
    rows = {128 * n: Evaluation(n, 0.0, 1, 0, {"water:sum": n}) for n in (1, 2, 3)}
    write_evaluations(run.folder, rows, run.config)
    assert rollcast.load(run.out, "best").steps == steps


@pytest.mark.parametrize(
    "env", [[TAP, "env.kwargs.most=0.4"], [f"{__name__}:vector_taps", "env.vector=true"]]
)
def test_a_replay_buffer_holds_what_was_executed(local, env):
    (run := local(*env, *SMALL, *OFF_POLICY, "algo=sac", "steps=256")).finish()
    rows = np.arange(len(buffer := run.algorithm.buffer))
    actions = buffer.column("actions", rows)
    assert actions[:, 0].max() == np.float32(0.4) < actions[:, 1].max()
    assert buffer.column("rewards", rows) == pytest.approx(np.sqrt(actions + 0.05).sum(1), abs=1e-5)


def test_a_recording_holds_what_was_executed_and_ppo_what_was_chosen(local, tmp_path):
    run = local(TAP, "env.kwargs.most=0.4", *SMALL, "steps=128")
    horizon = run.next()
    assert horizon.actions[..., 0].max() > 1 and horizon.executed_actions[..., 0].max() == np.float32(0.4)
    recorded = rollcast.record(run.out, tmp_path / "data", episodes=5, sample=True)
    episodes = minari.MinariDataset(recorded.path / "data")
    assert max(episode.actions[:, 0].max() for episode in episodes) == np.float32(0.4)


def test_an_executed_action_outside_the_space_is_refused(local):
    with pytest.raises(UsageError, match=r"executed_action is \[40, 1\], which is not in the action space"):
        local(TAP, "env.kwargs.most=0.4", "env.kwargs.reported=[40,1]", *SMALL).finish()

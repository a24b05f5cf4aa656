"""PPO's defaults where acting pays late, where one constant is best, and where a cue lies far back."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest

import rollcast
from benchmarks import everyday, runs
from rollcast.results.export import export_onnx
from tests.support.tasks import SMALL

WHOLE_GROUP = "env.group_size=16"


def score(local, name, *settings):
    run = local("benchmarks.everyday:make", f"env.kwargs.name={name}", WHOLE_GROUP, *settings)
    summary = run.finish()
    return everyday.score(name, everyday.greedy_return(name, rollcast.load(run.out))), summary["health"]


def test_novelty_finds_a_late_reward_and_a_run_that_settles_says_so(local):
    assert score(local, "Well", "steps=60k")[0] > 0.9
    settled, health = score(local, "Well", "steps=60k", "ppo.novelty=0")
    assert settled < 0.3 and "idle_policy" in health


def test_a_short_run_narrows_its_noise_enough_to_find_a_constant(local):
    assert score(local, "Dose", "steps=30k")[0] > 0.8


def test_the_bonus_and_the_brake_resume_to_the_same_weights(local):
    settings = "Pendulum-v1", *SMALL, "steps=3840", "ppo.steady_kl=1e-5", "ppo.anneal_lr=false"
    settings += ("ppo.novelty_steps=1536",)
    whole, parts = local(*settings), local(*settings)
    parts.finish(5)
    resumed = type(parts)(parts.out, *settings).finish()
    assert whole.finish()["weights_sha256"] == resumed["weights_sha256"]
    rates = [float(row["lr"]) for row in runs.rows(whole.out / "progress.csv")]
    assert resumed["exact"] and rates[-1] < rates[0] / 5


class Echo(gym.Env):
    """Say what was shown 24 steps ago."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown, self.t = self.np_random.integers(2, size=65).tolist(), 0
        return self.shown[0], {}

    def step(self, action):
        right = self.t >= 24 and action == self.shown[self.t - 24]
        self.t += 1
        return self.shown[self.t], right / 40, self.t == 64, False, {}


def test_the_long_core_recalls_a_delay_and_exports(local, tmp_path):
    run = local(
        f"{__name__}:Echo", "policy.recurrent=long", "policy.recurrent_size=32", WHOLE_GROUP, "steps=40k"
    )
    assert not run.finish()["health"].get("compiled_step") and run.score(3) > 0.9
    export_onnx(run.out, tmp_path / "policy.onnx")
    session, agent = onnxruntime.InferenceSession(tmp_path / "policy.onnx"), rollcast.load(run.out)
    state, theirs = None, np.zeros((1, session.get_inputs()[1].shape[1]), np.float32)
    names = [own.name for own in session.get_inputs()]
    for shown in np.random.default_rng(0).integers(2, size=40):
        action, state = agent.act(shown, state)
        exported, theirs, *_ = session.run(None, dict(zip(names, [np.array([shown]), theirs], strict=True)))
        assert exported[0] == action


@pytest.mark.long
def test_the_long_core_recalls_a_delay_off_policy(local):
    settings = "policy.recurrent=long", "policy.recurrent_size=32", "dqn.gamma=0.5", "steps=30k"
    run = local(f"{__name__}:Echo", "algo=dqn", *settings)
    run.finish()
    assert run.score(3) > 0.9


def test_a_long_lag_narrows_the_default_clip_and_not_a_given_one(local):
    clips = [local("CartPole-v1", f"rollout.lag={lag}").config.ppo.clip for lag in (0, 1, 4)]
    assert clips == pytest.approx([0.2, 0.2, 0.08])
    assert local("CartPole-v1", "rollout.lag=4", "ppo.clip=0.3").config.ppo.clip == 0.3

"""GAE and PPO, against known answers."""

import numpy as np
import pytest
import torch

import rollcast
from rollcast.algorithms.ppo.algorithm import RewardScaler, clipped_objective
from rollcast_config.settings import validate
from rollcast_learner.algorithms.compiling import Compiling
from rollcast_learner.algorithms.gradient_step import GradientStep
from rollcast_learner.algorithms.metrics import Metrics
from rollcast_learner.data.horizon import Horizon
from rollcast_proto.messages import End
from tests.support.envs import env
from tests.support.tasks import mostly_long

TINY = ("env.count=4", "rollout.horizon=32")


@pytest.mark.parametrize(("lam", "expected"), [(1.0, [3, 2, 1, 0, -4.9]), (0.7, [2.2899, 1.73, 1, 0, -4.9])])
def test_gae_on_the_rlax_vector(lam, expected):
    columns = [0, 0, 0, 0, 1], [-3, -2, -1, 0, 5], [-2, -1, 0, 5, -1], [0, 0, 0, 1, 0], [0] * 5
    advantages = rollcast.gae(*(np.array(column)[:, None] for column in columns), gamma=0.9, lam=lam)
    assert advantages[:, 0] == pytest.approx(expected)


def test_gae_bootstraps_a_truncation_and_stops_there():
    ones, no, cut = np.ones((2, 1)), np.zeros((2, 1), bool), np.array([[True], [False]])
    assert rollcast.gae(ones, 0 * ones, [[10], [100]], no, cut, gamma=0.5, lam=1).tolist() == [[6], [51]]
    with pytest.raises(ValueError, match="one shape"):
        rollcast.gae(ones, ones, ones[0], no, no)


@pytest.mark.parametrize("target", mostly_long(["gae", "return"], "gae"))
def test_a_time_limit_is_not_the_end_of_the_world(local, target):
    run = local(
        env("Endless"),
        "steps=80k",
        "ppo.gamma=0.98",
        "ppo.normalize_reward=false",
        "ppo.lr=0.01",
        "ppo.epochs=4",
        f"ppo.value_target={target}",
    )
    run.finish()
    assert rollcast.load(run.out).value(np.zeros(1)) == pytest.approx(50, abs=1)


def test_the_return_target_ignores_lambda_and_the_advantages_do_not(local):
    run = local(
        "CartPole-v1", *TINY, "ppo.value_target=return", "ppo.gae_lambda=0.5", "ppo.normalize_reward=false"
    )
    horizon, gamma = Horizon(run.config, run.spec, run.collect()), run.config.ppo.gamma
    following = np.concatenate([horizon.values[1:], np.full((1, 4), 7.0)])
    advantages, targets = run.algorithm.advantages_and_targets(
        horizon, horizon.rewards, horizon.values, following
    )
    ahead = np.full(4, 7.0)
    for t in reversed(range(32)):
        ahead = 1 + gamma * ahead * ~horizon.terminated[t]
        assert targets[t] == pytest.approx(ahead, abs=1e-4)
    flags = horizon.terminated, np.zeros((32, 4), bool)
    assert advantages == pytest.approx(
        rollcast.gae(horizon.rewards, horizon.values, following, *flags, gamma, 0.5)
    )


@pytest.mark.parametrize(
    "task",
    [
        ("Hopper-v5",),
        ("Taxi-v4",),
        (env("Recall"), "policy.recurrent=lstm"),
        ("CartPole-v1", "policy.recurrent=gru", "env.frame_stack=2"),
        (env("Dot"), "env.frame_stack=3", "policy.hidden=[16]"),
        (env("Dot"), "env.frame_stack=3", "policy.hidden=[16]", "policy.normalize_pixels=true"),
        (env("Cue"), "env.kwargs.action=mixed", "env.kwargs.observation=nested"),
    ],
)
def test_the_first_ratio_is_one(local, task):
    """With one minibatch and one epoch, every ratio is a first ratio. Gaussian actions pass their bounds."""
    run = local(*task, *TINY, "ppo.epochs=1", "ppo.minibatch=128", "ppo.lr=0.01")
    for _ in range(4):
        row = run.update()
        assert row["approx_kl"] < 1e-9 and row["clip_fraction"] == 0


@pytest.mark.parametrize("memory", ["none", "lstm"])
def test_lag_1_clips_against_the_present_policy_not_the_one_that_acted(local, memory):
    run = local(
        "CartPole-v1",
        *TINY,
        "rollout.lag=1",
        "ppo.epochs=1",
        "ppo.minibatch=128",
        "ppo.lr=0.03",
        f"policy.recurrent={memory}",
    )
    assert all(run.update()["approx_kl"] < 1e-9 for _ in range(4))
    assert not np.array_equal(*run.state.versions.values())


def test_the_clipped_objective_by_hand():
    ratio = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1], requires_grad=True)
    objective = clipped_objective(ratio, torch.tensor([2.0, -2.0, 2.0, -2.0, 3.0]), clip=0.2)
    assert objective.tolist() == pytest.approx([2.4, -3.0, 1.0, -1.6, 3.3])
    assert torch.autograd.grad(objective.sum(), ratio)[0].tolist() == [0, -2, 2, 0, 3]


def test_lag_1_weighs_each_step_by_the_present_policy_over_the_one_that_acted(local):
    """Two steps of reward 1 and 0 with γ = 0 have standardised advantages of ±1/√2, and every ratio is 1."""
    settings = ("env.count=1", "rollout.horizon=2", "rollout.lag=1", "ppo.epochs=1", "ppo.gamma=0")
    for likelier, weights in [((2, 0.5), (2, 0.5)), ((1e6, 1), (np.exp(4.6), 1))]:
        run = local(env("Endless"), *settings, "policy.robust_scaling=false")
        [fragment] = run.collect()
        fragment.columns["rewards"] = np.array([[1.0], [0.0]])
        fragment.columns["log_probs"] = fragment.columns["log_probs"] - np.log(np.float32(likelier))[:, None]
        figures = run.state.update(Horizon(run.config, run.spec, [fragment]), run.writer.check)
        assert figures["policy_loss"] == pytest.approx(-(weights[0] - weights[1]) / 2 / 2**0.5, rel=1e-4)


def test_a_minibatch_of_one_step_is_finite(local):
    row = local("CartPole-v1", "env.count=1", "rollout.horizon=5", "ppo.minibatch=1").update()
    assert np.isfinite([row["policy_loss"], row["value_loss"]]).all()


def test_the_env_gets_the_clipped_action_and_the_loss_the_raw_one(local):
    run = local(env("Reach"), *TINY)
    horizon = Horizon(run.config, run.spec, run.collect())
    actions, [received] = (
        horizon.actions.reshape(-1, 2),
        [part.reshape(-1, 2) for part in horizon.next_observations],
    )
    assert (actions[:, 0] < 2).any()
    assert np.array_equal(received, np.clip(actions, [2, -10], [4, 0]))


def test_rewards_are_scaled_by_the_deviation_of_the_discounted_return(local):
    run = local("CartPole-v1", *TINY, "rollout.lag=1")  # so that two horizons need no update between them
    scaler, running, seen = RewardScaler(), np.zeros(4), []
    for _ in range(2):
        horizon = Horizon(run.config, run.spec, run.collect())
        for rewards, ends in zip(horizon.rewards, horizon.ends, strict=True):
            seen.append(running * 0.9 + rewards)
            running = seen[-1] * (ends == End.NONE)
        assert scaler.scale(horizon, 0.9) == pytest.approx(horizon.rewards / np.std(seen), rel=1e-3)


def test_adam_with_clipping_matches_torch():
    ours, theirs = (torch.linspace(-2, 2, 7).requires_grad_() for _ in range(2))
    optimiser = rollcast.Optimiser(ours, epsilon=1e-5)
    optimiser.start({"ours": ours})
    step = GradientStep(rollcast.Config(), optimiser, Metrics(ours.device), [], None, Compiling(validate({})))
    reference = torch.optim.Adam([theirs], 0.1, eps=1e-5)
    for _ in range(30):
        step.take("loss", lambda _: (ours**4).sum(), rollcast.Batch(), 0.1, max_norm=0.5)
        reference.zero_grad()
        (theirs**4).sum().backward()
        torch.nn.utils.clip_grad_norm_([theirs], 0.5)
        reference.step()
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_target_kl_ends_an_update_early(local):
    rows = [
        local("CartPole-v1", *TINY, "ppo.lr=0.03", "ppo.minibatch=32", f"ppo.target_kl={kl}").update()
        for kl in (1e-3, 1e30)
    ]
    assert rows[0]["epochs"] < rows[1]["epochs"] == 8
    assert rows[0]["approx_kl"] < rows[1]["approx_kl"]


def test_schedules_reach_the_compiled_loss_and_follow_the_run(local):
    settings = ("CartPole-v1", *TINY, "steps=512", "ppo.minibatch=32")
    run = local(
        *settings, "ppo.lr={start=0.01,end=0.002,fraction=0.5}", "ppo.clip={start=100,end=0,fraction=0.5}"
    )
    rows = [run.update() for _ in range(4)]
    assert [row["lr"] for row in rows] == pytest.approx([0.01, 0.006, 0.002, 0.002])
    assert [row["clip_fraction"] > 0.5 for row in rows] == [False, False, True, True]


@pytest.mark.parametrize("memory", ["none", "gru"])
def test_advantages_are_recomputed_with_the_latest_critic_and_the_same_rewards(local, monkeypatch, memory):
    settings = "ppo.epochs=5", "ppo.recompute_every=2", "policy.robust_scaling=false"
    run = local("Pendulum-v1", *TINY, *settings, f"policy.recurrent={memory}")
    estimate, calls = rollcast.PPO.advantages_and_targets, []

    def watched(self, horizon, rewards, values, next_values):
        state = None if memory == "none" else torch.tensor(horizon.first_state)
        first_values = self.policy.value([torch.tensor(horizon.observations[0][0])], state)
        assert values[0] == pytest.approx(first_values.tolist(), abs=1e-5)
        calls.append((rewards, values))
        return estimate(self, horizon, rewards, values, next_values)

    monkeypatch.setattr(rollcast.PPO, "advantages_and_targets", watched)
    run.update()
    rewards, values = zip(*calls, strict=True)
    assert len(calls) == 3  # before the epochs 0, 2 and 4
    assert np.array_equal(rewards[0], rewards[2])
    assert not np.allclose(values[0], values[1]) and not np.allclose(values[1], values[2])


@pytest.mark.parametrize(("inputs", "gain"), [(0, 2**0.5), (4, 2**0.5), (1, 2**0.5 / 2)])
def test_a_first_layer_with_many_inputs_starts_smaller(local, inputs, gain):
    for trunk in local("CartPole-v1", *TINY, f"policy.full_gain_inputs={inputs}").policy.trunks:
        first, second = (torch.linalg.svdvals(layer.weight).tolist() for layer in trunk.hidden)
        assert first == pytest.approx([gain] * 4, rel=1e-4)
        assert second == pytest.approx([2**0.5] * 64, rel=1e-4)

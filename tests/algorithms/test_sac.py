"""SAC, OAC and evaluation during training."""

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rollcast
from benchmarks import runs
from rollcast.algorithms.oac.policy import optimistic_mean, upper_bound_gradient
from rollcast_proto.errors import UsageError
from tests.support.cluster import rollcast as command
from tests.support.envs import env
from tests.support.parts import part
from tests.support.tasks import TASKS, arguments

QUICK = ("algo=sac", "policy.hidden=[32,32]", "sac.batch=64", "sac.warmup_steps=128", "sac.lr=3e-3")


@pytest.fixture
def critics():
    torch.manual_seed(0)
    twins = [
        torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)).double()
        for _ in range(2)
    ]
    return lambda actions: [twin(actions).squeeze(1) for twin in twins]


def test_the_shifts_gradient_matches_finite_differences(critics):
    def bound(mean):
        first, second = critics(mean)
        return (first + second) / 2 + 4.66 * (first - second).abs() / 2

    mean = torch.randn(6, 3).double()
    differences = [(bound(mean + step) - bound(mean - step)) / 2e-6 for step in 1e-6 * torch.eye(3).double()]
    torch.testing.assert_close(
        upper_bound_gradient(mean, critics, 4.66), torch.stack(differences, 1), atol=1e-6, rtol=0
    )


def test_the_shifts_kl_is_delta_in_every_row(critics):
    mean, deviation = torch.randn(6, 3).double(), torch.rand(6, 3).double() + 0.3
    shifted = optimistic_mean(mean, deviation, critics, 4.66, 23.53)
    kl = torch.distributions.kl_divergence(
        *(torch.distributions.Normal(m, deviation) for m in (shifted, mean))
    )
    assert kl.sum(1).tolist() == pytest.approx([23.53] * 6, rel=5e-3)


def test_delta_0_is_sac(local):
    digests = [
        local(*TASKS["sac"], "steps=768", *more).finish()["weights_sha256"]
        for more in ((), ("algo=oac", "oac.delta=0"), ("algo=oac",))
    ]
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(("truncates", "value"), [(True, 5.0), (False, 1.0)])
def test_a_time_limit_is_bootstrapped_and_a_terminal_state_is_not(local, truncates, value):
    settings = (
        "steps=1200",
        "sac.gamma=0.8",
        "sac.alpha=0",
        "sac.tau=0.1",
        f"env.kwargs.truncates={truncates}",
    )
    run = local(env("OneStep"), *QUICK, *settings)
    run.finish()
    assert rollcast.load(run.out).value(np.zeros(1)) == pytest.approx(value, abs=0.1)


def test_warm_up_and_policy_share_one_scale_and_learn(local):
    run = local(env("Reach"), *QUICK, "steps=1600", "sac.warmup_steps=512", "sac.gamma=0.5")
    run.finish()
    rows = run.algorithm.buffer.batch(np.arange(1600), gamma=1)
    assert rows.next_observations[0] == pytest.approx(rows.actions, abs=1e-5)  # true last ones too
    assert rows.actions[:512].std(0) == pytest.approx(np.array([1, 5]) * 3**-0.5, rel=0.1)
    assert rollcast.load(run.out).act(np.array([3.5, -2]))[0] == pytest.approx([3.5, -2], abs=0.4)


@pytest.mark.parametrize(
    ("task", "reason"),
    [
        (("Pendulum-v1", "sac.hindsight=0.5"), "no achieved_goal.*Set it to 0"),
        ((env("Reach"), "env.kwargs.high=[inf,1.0]"), "infinite.*finite bounds"),
        (("Pendulum-v1", "sac.buffer=1e13"), "GB of memory.*Lower it to"),
    ],
)
def test_refusals(local, task, reason):
    with pytest.raises(UsageError, match=reason):
        local(*task, "algo=sac")


def test_the_buffers_memory_is_stated(local, capsys):
    local("Pendulum-v1", "algo=sac")
    assert "replay buffer  transitions=1000000  memory=49.0 MB" in capsys.readouterr().err


@pytest.mark.long
@pytest.mark.exact
def test_evaluation_feeds_nothing_back(local, tmp_path):
    summary = runs.train(tmp_path, *arguments("sac", "steps=1024", "eval.every_steps=300", "eval.episodes=2"))
    assert summary["weights_sha256"] == local(*TASKS["sac"], "steps=1024").finish()["weights_sha256"]
    rows = runs.rows(tmp_path / "eval.csv")
    assert [(row["steps"], row["episodes"]) for row in rows] == [("384", "2"), ("640", "2"), ("1024", "2")]
    best = max(rows, key=lambda row: float(row["mean_return"]))
    assert rollcast.load(tmp_path, "best").steps == int(best["steps"])
    assert (
        f'"mean_return": {rows[1]["mean_return"]}' in command("eval", tmp_path, "--at", 600, "--json").stdout
    )
    events = EventAccumulator(str(tmp_path / "tensorboard/eval")).Reload()
    assert [event.step for event in events.Scalars("eval/mean_return")] == [384, 640, 1024]


@pytest.mark.parametrize(
    ("algo", "task", "least"),
    [
        ("sac", [part("Parity")], 8),
        ("crossq", [part("Gear")], 7.5),
        pytest.param("sac", [part("Gear")], 7, marks=pytest.mark.long),
        pytest.param("crossq", [part("Gear"), f"policy.head={part('InTurn')}"], 7.5, marks=pytest.mark.long),
        pytest.param(
            "sac",
            ["tests.support.items:Largest", "policy.points_at=observation"],
            0.8,
            marks=pytest.mark.long,
        ),
    ],
)
def test_discrete_and_mixed_actions_are_learned(local, algo, task, least):
    own = {"warmup_steps": 600, "updates_per_step": 0.3, "batch": 64, "lr": 6e-3, "gamma": 0.5}
    run = local(*task, f"algo={algo}", "policy.hidden=[32,32]", "steps=2000", **{algo: own})
    run.finish()
    assert run.score() >= least


def test_a_discrete_target_is_the_sum_over_the_allowed_options(local):
    run = local(env("Recall"), *QUICK, "sac.entropy_bonus=true", "sac.pessimism=0", "steps=256")
    run.finish()
    algorithm, policy = run.algorithm, run.policy
    batch = algorithm.buffer.sample(np.random.default_rng(0), 64, gamma=0.9)
    batch.next_noise = np.zeros((64, 4), np.float32)
    algorithm.hand_back = lambda name, value: None
    algorithm.evaluate(batch := batch.to(run.device))
    reached = policy.inputs(batch.next_observations)
    logits = policy.heads_for(reached, None)().logits.masked_fill(~batch.next_masks, -torch.inf)
    chances, features = torch.distributions.Categorical(logits=logits), algorithm.targets.encoder(reached)
    q_values = sum(twin(features) for twin in algorithm.targets.twins) / 2
    later = (chances.probs * q_values).sum(1) + algorithm.alpha() * chances.entropy()
    assert not batch.next_masks.all() and chances.entropy().max() > 0.1
    torch.testing.assert_close(batch.targets, batch.rewards / policy.reward_unit + batch.discounts * later)

"""Games of several agents, against values that are worked out by hand."""

import numpy as np
import pytest

import rollcast
from tests.support.games import Shifts, game

PLAIN = (
    "env.count=8",
    "ppo.normalize_reward=false",
    "policy.hidden=[32]",
    "ppo.minibatch=128",
    "ppo.lr=0.01",
)


@pytest.mark.parametrize("length", [1, 2, 7])
def test_every_move_is_trained_on_once_with_the_reward_that_came_while_it_waited(local, length):
    """With five stones, taken one by one, `second` loses on `first`'s last move, anywhere in a horizon."""
    kwargs = {"stones": [5], "limited": True}
    run = local(
        game("Nim"), "env.count=1", f"rollout.horizon={length}", "selfplay.pool=0", env={"kwargs": kwargs}
    )
    split, moves = run.state.learners[0].steps.split, [[], []]

    def watched(games):
        horizon = split(games)
        for row, column in np.argwhere(horizon.valid):
            stones, reached = (
                horizon.observations[0][row, column, 0],
                horizon.next_observations[0][row, column, 0],
            )
            over = horizon.terminated[row, column]
            moves[column].append((stones, horizon.rewards[row, column], None if over else reached))
        return horizon

    run.state.learners[0].steps.split = watched
    run.finish(70 // length)
    assert moves == [[(5, 0, 3), (3, 0, 1), (1, 1, None)] * 14, [(4, 0, 2), (2, -1, None)] * 14]


def test_the_losers_value_is_learned(local):
    kwargs = {"stones": [5], "limited": True}
    run = local(
        game("Nim"), *PLAIN, "rollout.horizon=17", "steps=6k", "ppo.gamma=0.5", env={"kwargs": kwargs}
    )
    assert run.finish()["mean_return"] == 0
    values = [rollcast.load(run.out).value({"observation": stones}, agent="first") for stones in range(1, 6)]
    assert values == pytest.approx([1, -1, 0.5, -0.5, 0.25], abs=0.03)


@pytest.mark.parametrize("lag", [0, 1])
def test_agents_who_end_join_and_are_truncated_learn_their_values(local, lag):
    run = local(
        game("Shifts"), *PLAIN, "rollout.horizon=11", "steps=15k", "ppo.gamma=0.5", f"rollout.lag={lag}"
    )
    assert run.finish()["mean_return"] == pytest.approx((2 * 1 + 3 * 2 + 4 * 3) / 3)
    expected = {
        ("early", 0): 1.5,
        ("early", 1): 1,
        ("late", 3): 3.5,
        ("late", 4): 3,
        ("late", 5): 2,
        ("cut", 0): 6,
    }
    agent = rollcast.load(run.out)
    values = {key: agent.value(Shifts.observe(*key), agent=key[0]) for key in expected}
    assert values == pytest.approx(expected, abs=0.05)


def test_padding_reaches_no_loss_and_no_normaliser(local, monkeypatch):
    run = local(game("Shifts"), "env.count=2", "rollout.horizon=12", "ppo.minibatch=36")
    algorithm, seen = run.algorithm, []
    step = algorithm.gradient_step
    monkeypatch.setattr(
        type(algorithm), "gradient_step", lambda _, *args: (seen.append(args[2]), step(*args))
    )
    run.update()
    lives = {"early": (0, 1), "late": (3, 4, 5), "cut": range(4)}
    real = np.array([Shifts.observe(agent, time) for agent, times in lives.items() for time in times])
    for batch in seen:
        assert sorted(batch.observations[0].tolist()) == sorted(real.tolist() * 4)
    normaliser = run.policy.members[0].inputs.parts[0]
    assert normaliser.mean.numpy() == pytest.approx(real.mean(0), abs=1e-4)


@pytest.mark.parametrize(
    "task",
    [
        (game("Shifts"), "policy.recurrent=gru"),
        (game("Signal"), "policy.recurrent=lstm", "policy.central_critic=true"),
        (game("Nim"), "policy.recurrent=lstm", "policy.central_critic=true", "selfplay.pool=2"),
    ],
)
def test_it_trains_on_what_it_acted_on(local, task):
    """With no learning, even the steps that are carried into the next horizon have a ratio of 1."""
    run = local(*task, "env.count=4", "rollout.horizon=7", "ppo.lr=0", "policy.normalize_obs=false")
    for _ in range(5):
        row = run.update()
        assert all(value < 1e-9 for name, value in row.items() if name.endswith("approx_kl"))


@pytest.mark.long
def test_two_policies_with_memory_and_a_central_critic_learn(local):
    settings = (
        "steps=24k",
        "rollout.horizon=16",
        "policy.recurrent=gru",
        "policy.recurrent_size=16",
        "ppo.gamma=1",
    )
    run = local(game("Signal"), *PLAIN, *settings, "policy.central_critic=true")
    run.finish()
    scores, agent = (
        rollcast.evaluate(run.out, episodes=20, config={"env": {"info_keys": ["said"]}}),
        rollcast.load(run.out),
    )
    assert scores.info["said"] == 1 and scores.info["listener/mean_return"] > 2.9
    without, with_bonus = (agent.value([0.0], agent="listener", env_state=[bonus]) for bonus in (0, 1))
    assert with_bonus - without == pytest.approx(1, abs=0.2)
    with pytest.raises(rollcast.UsageError, match="pass env_state"):
        agent.value([0.0], agent="listener")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("stays", "agent 'early': it has ended, so it must be removed from `env.agents`"),
        ("vanishes", "agent 'early': it left `env.agents`, so it must be terminated or truncated"),
        ("stranger", "agent 'ghost': .*`possible_agents`"),
        ("unpaid", "agent 'cut': .*`rewards` must be a dict with an entry for it"),
        ("blind", "agent 'early': .*`observations`"),
        ("shape", r"agent 'cut', the observation has shape \(3,\)"),
    ],
)
def test_a_broken_contract_names_the_agent_and_the_rule(local, mistake, words):
    with pytest.raises(rollcast.UsageError, match=words):
        local(game("Shifts"), f"env.kwargs.mistake={mistake}").update()


@pytest.mark.parametrize(
    ("task", "words"),
    [
        ((game("Nim"), "algo=tests.support.games:ForOne"), "cannot train several agents"),
        ((game("Signal"), "agents.policies={'*'='all'}"), "gives speaker and listener the policy 'all'"),
        ((game("Signal"), "agents.policies={talker='a'}"), "the agents are speaker, listener"),
        ((game("Shifts"), "selfplay.pool=3"), "two players, or two teams"),
        ((game("Nim"), "env.frame_stack=2"), "Use policy.recurrent"),
        (("CartPole-v1", "policy.central_critic=true"), "has one agent"),
    ],
)
def test_refusals(local, task, words):
    with pytest.raises(rollcast.UsageError, match=words):
        local(*task)

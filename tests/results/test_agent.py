"""Weights in and out of an `Agent`."""

import copy

import numpy as np
import pytest
import torch

import rollcast
from rollcast_policy import acting
from rollcast_policy.compiler.comparison import TRIES
from tests.support.envs import env
from tests.support.tasks import TASKS


def test_a_new_agent_is_where_training_starts_and_its_file_starts_a_run(local, tmp_path):
    agent = rollcast.Agent.new("CartPole-v1", {"policy": {"hidden": [8]}, "seed": 3})
    start = local("CartPole-v1", "policy.hidden=[8]", "seed=3").policy
    torch.testing.assert_close(agent.module.state_dict(), start.state_dict())

    agent.observe(np.random.default_rng(0).normal(5, 2, (500, 4)))
    inputs, optimiser = agent.tensors(np.full((3, 4), 5.0)), torch.optim.SGD(agent.module.parameters(), 1.0)
    agent.module.log_prob(inputs, torch.zeros(3, 1)).mean().backward()
    optimiser.step()
    agent.save(file := tmp_path / "new/agent.safetensors")
    assert agent.module.inputs(inputs)[0].abs().max() < 0.2
    assert rollcast.load(file).act(np.full(4, 5.0))[0] == 1
    heir = local("CartPole-v1", init_from=str(file)).policy
    torch.testing.assert_close(heir.state_dict(), agent.module.state_dict())


@pytest.mark.parametrize("name", ["continuous", "image", "recurrent", "dqn"])
def test_act_batch_is_act_for_each_row(local, name):
    run = local(*TASKS[name], "steps=256")
    run.finish()
    agent, made = rollcast.load(run.out), rollcast.make_env(run.out)
    rows = [made.reset(seed=seed)[0] for seed in range(5)]
    masks = np.eye(4, dtype=bool)[[0, 1, 2, 3, 1]] if agent.spec.masked else None
    alone = [agent.act(row, None, None if masks is None else masks[place]) for place, row in enumerate(rows)]
    stacked = (
        {k: np.array([row[k] for row in rows]) for k in rows[0]} if masks is not None else np.array(rows)
    )
    for given in (rows, stacked):
        actions, state = agent.act_batch(given, mask=masks)
        assert actions == pytest.approx(np.array([action for action, _ in alone]), abs=1e-5)
        assert state is None or state == pytest.approx(np.array([own for _, own in alone]), abs=1e-5)


@pytest.mark.parametrize("sample", [False, True])
@pytest.mark.parametrize("name", ["continuous", "image", "recurrent", "items", "crossq"])
def test_a_compiled_action_is_torchs(local, monkeypatch, name, sample):
    run = local(*TASKS[name], "steps=128")
    run.finish()
    (compiled, plain), made = (rollcast.load(run.out) for _ in range(2)), rollcast.make_env(run.out)
    assert plain.module is not None
    seen, answers = [made.reset(seed=seed)[0] for seed in range(6)], []
    for agent in (plain, compiled):
        agent.seed(0)
        state = None
        for number, observation in enumerate(seen):
            if agent is compiled and number == TRIES:
                monkeypatch.setattr(acting, "_decision", None)  # so torch cannot be what answers
            action, state = agent.act(observation, state, sample=sample)
            answers.append(np.append(action, [] if state is None else state))
    assert np.array(answers[6:]) == pytest.approx(np.array(answers[:6]), abs=1e-4)


def test_an_agent_that_has_acted_follows_its_module():
    agent, seen, calls = rollcast.Agent.new("Pendulum-v1"), np.float32([1, 0, 0]), []
    before = [agent.act(seen)[0] for _ in range(2 * TRIES)]
    twin = copy.deepcopy(agent)
    agent.module.actor.bias.data = agent.module.actor.bias + 0.25
    agent.module.actor.register_forward_hook(lambda *_: calls.append(1))
    assert agent.act(seen)[0] > before[0] + 0.2 and calls == [1]
    assert twin.act(seen)[0] == before[0] == before[-1]


def test_act_batch_names_the_mistake_of_one_observation():
    with pytest.raises(rollcast.UsageError, match="has shape"):
        rollcast.Agent.new(env("Cue")).act_batch(np.zeros(3))


def test_a_mask_is_neither_taken_for_a_state_nor_inverted():
    agent, seen = rollcast.Agent.new("CartPole-v1"), np.zeros(4)
    with pytest.raises(rollcast.UsageError, match="mask="):
        agent.act(seen, [False, True])
    with pytest.raises(rollcast.UsageError, match="mask == 0"):
        agent.act(seen, mask=[0, -1e9])
    assert list(agent.act_batch([seen, seen], [None, None], [[0, 3], [1, 0]])[0]) == [1, 0]

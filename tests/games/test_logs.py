"""Recording a game, and learning one from logs or from a teacher."""

import minari
import numpy as np
import pytest
import torch

import rollcast
from tests.support.games import Nim, Shifts, game

FIVE = {"env": {"kwargs": {"stones": [5], "limited": True}}}


class Haunted(Shifts):
    """`early` is paid 10 after its end. Each info has the time."""

    def step(self, actions):
        *given, _ = observations, rewards, _, _, _ = super().step(actions)
        rewards |= {"early": 10} if self.time == 4 else {}
        return *given, {agent: {"cost": self.time} for agent in observations}


def untrained(env, folder, config=None):
    rollcast.Agent.new(env, config).save(file := folder / "policy.safetensors")
    return file


def episodes(folder):
    return list(minari.MinariDataset(folder / "data"))


def test_a_move_is_recorded_with_the_reward_that_came_while_it_waited(tmp_path):
    data = rollcast.record(untrained(game("Nim"), tmp_path, FIVE), tmp_path / "play", episodes=1).path
    first, second = episodes(data)
    assert first.observations["observation"].tolist() == [5, 3, 1, 0]
    assert (first.rewards.tolist(), second.rewards.tolist()) == ([0, 0, 1], [0, -1])
    assert second.terminations.tolist() == [False, True] and not second.truncations.any()
    assert second.infos["action_mask"][:-1].tolist() == [[True, False]] * 2


def test_an_opponents_moves_and_open_steps_are_not_recorded(tmp_path):
    config = {"eval": {"against": "random", "max_steps": 3}}
    data = rollcast.record(
        untrained(game("Nim"), tmp_path, FIVE), tmp_path / "play", episodes=2, config=config
    )
    first, second = episodes(data.path)
    assert [own.observations["observation"].tolist() for own in (first, second)] == [[5, 3], [4, 2]]
    assert first.truncations.tolist() == second.truncations.tolist() == [True]


def test_a_recording_has_the_steps_that_training_has(local, tmp_path):
    env, keys = f"{__file__}:Haunted", {"env": {"step_keys": ["cost"]}}
    data = rollcast.record(untrained(env, tmp_path, keys), tmp_path / "play", episodes=1).path
    run = local(env, "algo=dqn", f"data={data}", "env.count=1", "rollout.horizon=6", "dqn.buffer=99", **keys)
    run.update()
    run.update()

    def rows(buffer, first):
        batch = buffer.batch(np.arange(first, first + 9), gamma=1)
        reached = batch.next_observations[0]
        table = np.column_stack([batch.rewards, batch.infos["cost"], batch.observations[0], reached])
        return sorted(table.tolist())

    assert (recorded := rows(run.algorithm.dataset, 0)) == rows(run.algorithm.buffer, 9)
    assert [11, 2] in [row[:2] for row in recorded]


@pytest.mark.parametrize("algo", ["bc", "distil"])
def test_each_policy_learns_what_its_own_expert_does(local, tmp_path, algo):
    expert = rollcast.Agent.new(game("Signal"), {"policy": {"central_critic": True}, "seed": 3})
    with torch.no_grad():
        for own in expert.policies.values():
            own.module.actor.weight.mul_(30)
    expert.save(file := tmp_path / "policy.safetensors")
    if algo == "bc":
        given = [f"data={rollcast.record(file, tmp_path / 'play', episodes=20).path}", "steps=1000"]
    else:
        given = [f"distil.teacher={file}", "steps=6000", "rollout.horizon=8", "distil.lr=0.003"]
    run = local(game("Signal"), f"algo={algo}", "eval.every_steps=0", "policy.hidden=[16]", *given)
    run.finish()
    clone = rollcast.load(run.out)
    for agent, seen in [("speaker", 0), ("speaker", 1), *(("listener", np.float32([t])) for t in range(3))]:
        wanted = expert.act(seen, agent=agent)[0]
        assert clone.act(seen, agent=agent)[0] == pytest.approx(wanted, abs=0.05)


def test_a_recurrent_teacher_remembers_each_step_once_across_horizons(local, tmp_path, monkeypatch):
    teacher = untrained(game("Nim"), tmp_path, FIVE | {"policy": {"recurrent": "gru"}})
    run = local(
        game("Nim"), "algo=distil", f"distil.teacher={teacher}", "env.count=1", "rollout.horizon=1", **FIVE
    )
    for _ in range(4):  # `first` has closed its steps from 5 and from 3 stones
        run.update()
    agent, state, nim = rollcast.load(teacher), None, Nim([5], limited=True)
    nim.reset()
    for nim.stones in (5, 3):
        _, state = agent.act(nim.observe("first"), state, agent="first")
    assert run.algorithm.teacher_state[0].numpy() == pytest.approx(state, abs=1e-6)


def test_each_policy_needs_a_data_set(local, tmp_path):
    data = rollcast.record(untrained(game("Signal"), tmp_path), tmp_path / "play", episodes=1).path
    with pytest.raises(rollcast.UsageError, match=r"policies speaker, listener.*one dataset for each"):
        local(game("Signal"), "algo=iql", f"data={data / 'speaker'}")


class Returns(Shifts):
    """`early` ends at time 2, is paid at 3, and is back at 4 for one step."""

    def step(self, actions):
        observations, rewards, terminations, truncations, _ = super().step(actions)
        if self.time == 3:
            rewards["early"] = 10
        elif self.time == 4:
            self.agents.append("early")
            observations["early"] = self.observe("early", 4)
        elif self.time == 5:
            self.agents.remove("early")
            terminations["early"] = True
        costs = {agent: {"cost": self.time} for agent in observations}
        return observations, rewards, terminations, truncations, costs


@pytest.mark.parametrize("length", [1, 5])
def test_a_step_that_waits_for_late_rewards_keeps_what_its_end_showed(local, length):
    settings = "algo=dqn", "env.count=1", f"rollout.horizon={length}", "env.step_keys=cost", "dqn.buffer=999"
    run = local(f"{__file__}:Returns", *settings)
    for _ in range(30 // length):
        run.update()
    buffer = run.algorithm.buffer
    batch = buffer.batch(np.arange(len(buffer)), gamma=1)
    assert (fatal := batch.rewards == 11).sum() >= 4
    assert (batch.infos["cost"][fatal] == 2).all()
    assert (batch.next_observations[0][fatal] == Shifts.observe("early", 2)).all()


@pytest.mark.parametrize("algo", ["dqn", "sac"])
def test_a_value_counts_only_allowed_actions(algo):
    agent = rollcast.Agent.new(game("Nim"), {"algo": algo})
    values = [
        agent.value({"observation": 3, "action_mask": np.int8(mask)}) for mask in ([1, 0], [0, 1], [1, 1])
    ]
    assert values[0] != values[1] and values[2] == values[agent.act({"observation": 3})[0]]
    assert agent.value({"observation": 3}, mask=[0, 1]) == values[1]

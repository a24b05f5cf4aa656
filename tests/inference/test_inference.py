"""A row's answer depends on nothing but its request."""

import numpy as np
import pytest

from rollcast_inference.engine import Batcher, Engine
from rollcast_inference.noise import ActionNoise
from rollcast_learner.workers.coordinator import start_message
from rollcast_policy.build import build_policy
from rollcast_policy.devices import choose_device
from rollcast_proto.exchange import Exchange
from rollcast_proto.messages import Reply, Request
from tests.support.inprocess import resolved, settings_for
from tests.support.tasks import TASKS


def answers(run, requests, device, lanes):
    start = start_message(run.state.schema, replica=True)
    engine = Engine(start, choose_device(device), lanes)
    batcher = engine.make_batcher()
    engine.load(run.state.live_weights()[run.state.version])
    exchanges = [Exchange(request, engine.tables.zeros(len(request.observations[0]))) for request in requests]
    for exchange in exchanges:
        batcher.add(exchange)
    assert sum(map(len, iter(lambda: engine.answer(batcher), []))) == len(requests)
    return [np.column_stack(own.outputs) for own in sorted(exchanges, key=lambda own: own.group)]


@pytest.mark.parametrize("name", ["continuous", "image", "standard_image", "recurrent", "oac"])
def test_company_order_and_lanes_change_no_bit(local, name):
    require_rows_alone(local, name, "cpu")


def require_rows_alone(local, name, device):
    run = local(*TASKS[name], "env.count=15", "inference.slots=3", device=device)
    run.update()
    requests = [group.exchange.request() for group in run.groups]
    alone = [answers(run, [request], device, 1)[0] for request in requests]
    assert all(map(np.array_equal, answers(run, requests[::-1], device, 2), alone))


def test_a_request_waits_for_its_version_and_a_batch_waits_for_nothing(local):
    run = local(*TASKS["discrete"])
    batcher = Batcher(4, run.config.env.group_size)
    for group, version in zip(run.groups, (1, 0, 0, 2), strict=True):
        batcher.add(Exchange(group.exchange.request().model_copy(update={"version": version}), []))
    taken = [[exchange.group for exchange in batcher.take(loaded)] for loaded in ([0], [0], [0, 1])]
    assert taken == [[1, 2], [], [0]] and len(batcher.waiting) == 1


def test_a_step_beside_its_replica_builds_no_message(local, monkeypatch):
    run = local(*TASKS["recurrent"])
    for message in (Request, Reply):
        for way in ("__init__", "model_construct", "model_copy"):
            monkeypatch.setattr(message, way, None)
    assert run.update()["update"] == 1


def noise_of(policy, steps, group=0):
    source = ActionNoise(policy)
    seen = [np.zeros(policy.config.env.group_size)]
    requests = (Request(group=group, lease=0, step=step, version=0, observations=seen) for step in steps)
    return np.array([source.at(policy, Exchange(request, [])) for request in requests])


def policy_for(name, *assignments):
    return build_policy(
        *resolved(
            settings_for(name, "env.count=512", "env.group_size=256", "rollout.horizon=40", *assignments)
        )
    )


def test_held_noise_is_standard_normal_and_alike_for_as_long_as_its_parts_last():
    noise = noise_of(policy_for("Pendulum-v1", "policy.noise_hold=64"), range(1024))[..., 0]
    assert noise.mean() == pytest.approx(0, abs=0.03)
    assert noise.std() == pytest.approx(1, abs=0.02)
    for gap in (1, 8, 32, 64):
        shared = sum(max(0, 1 - gap / hold) for hold in (4, 16, 64)) / 4
        assert (noise[gap:] * noise[:-gap]).mean() == pytest.approx(shared, abs=0.02)


def test_held_noise_is_the_same_from_any_step_on_and_differs_between_groups():
    policy = policy_for("Pendulum-v1", "policy.noise_hold=20")
    whole = noise_of(policy, range(100))
    assert np.array_equal(noise_of(policy, [77, 3, 41]), whole[[77, 3, 41]])
    assert abs((noise_of(policy, range(100), group=1) * whole).mean()) < 0.05


def test_no_noise_is_used_twice():
    noise = noise_of(policy_for("CartPole-v1"), range(100)).reshape(-1, 2)
    assert len(np.unique(noise, axis=0)) == len(noise) == 100 * 256


def test_only_normal_noise_is_held():
    held, white = (noise_of(policy_for("CartPole-v1", f"policy.noise_hold={n}"), range(9)) for n in (64, 1))
    assert np.array_equal(held, white)


def test_each_agent_of_a_game_has_held_noise():
    game = "mpe2.simple_spread_v4:parallel_env", "env.kwargs.continuous_actions=true"
    held, white = (noise_of(policy_for(*game, f"policy.noise_hold={n}"), range(9)) for n in (64, 1))
    assert (held != white).any((0, 1)).tolist() == [True] * 15 + [False]

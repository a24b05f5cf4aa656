"""`policy.robust_scaling`: other units, states that run away, and rare large costs."""

import numpy as np
import pytest
import torch

import rollcast
from benchmarks import everyday
from rollcast.algorithms.ppo.scaling import ReturnScaler, ValueHead
from rollcast_policy.networks.distributions import ActionDistribution
from rollcast_policy.networks.normaliser import RobustMoments, compress
from tests.support.inprocess import LocalRun

EVERYDAY = "benchmarks.everyday:make"


def trained(folder, name, *settings):
    LocalRun(folder, EVERYDAY, f"env.kwargs.name={name}", "env.group_size=16", *settings).finish()
    return rollcast.load(folder)


def episodes(growth, count=50, steps=100):
    """Rows [count × steps, 1] of a number that starts near 1 and follows `growth`, with their ages."""
    ages = np.tile(np.arange(steps), count)
    starts = np.random.default_rng(0).uniform(-1, 1, count).repeat(steps)
    return growth(starts, ages)[:, None], ages


def moments_of(rows, ages):
    moments = RobustMoments((1,))
    for part in np.array_split(np.arange(len(rows)), 5):
        moments.add(rows[part], 1.0, ages[part])
    return moments


def test_a_number_that_runs_away_keeps_the_scale_of_its_start_and_a_ramp_does_not():
    rows, ages = episodes(lambda start, age: start * 1.1**age)
    assert rows.std() > 1000 and moments_of(rows, ages).deviation == pytest.approx(3 * rows[ages < 16].std())
    rows, ages = episodes(lambda start, age: start + 10.0 * age)
    assert moments_of(rows, ages).deviation == pytest.approx(rows.std())


def test_a_number_with_rare_spikes_does_not_run_away():
    spikes = episodes(lambda start, age: np.select([age == 3, age % 50 == 40], [0.01 * start, start]))
    assert not moments_of(*spikes).runs_away
    assert moments_of(*episodes(lambda start, age: start * 1.1**age)).runs_away


@pytest.mark.parametrize(("factor", "shift"), [(1e9, 0), (1e-9, 0), (1, 1e4)])
def test_the_statistics_follow_a_change_of_units(factor, shift):
    rows, ages = episodes(lambda start, age: start * 1.04**age)
    plain, other = moments_of(rows, ages), moments_of(factor * rows + shift, ages)
    assert (other.mean - shift) / factor == pytest.approx(plain.mean, rel=1e-5)
    assert other.deviation / factor == pytest.approx(plain.deviation, rel=1e-5)


def test_compressing_keeps_the_order_and_the_middle():
    x = torch.tensor([-1e30, -1e3, -2.5, -2, 0.3, 2, 11, 12])
    assert (compress(x).diff() > 0).all() and compress(x).abs().max() < 75
    assert torch.equal(compress(x)[3:6], x[3:6])


def test_a_new_scale_keeps_the_differences_between_values():
    torch.manual_seed(0)
    head, features = ValueHead(4), torch.randn(16, 4)

    def values():
        return (head.mean + head.deviation * head(features)).detach().numpy()

    before = values()
    head.rescale(-30.0, 200.0, before, level=before.mean() + 7)
    assert values() == pytest.approx(before + 7, abs=1e-4) and head.deviation == 200


def test_a_blow_up_is_forgotten_and_a_rare_cost_is_not():
    for worst, limit in ((-1e9, -100), (-50_000, -5e6)):
        scaler = ReturnScaler()
        for reward in [worst] + [-1.0] * 8:
            scaler.add_rewards(np.array([reward] + [-1.0] * 999), np.zeros(1), gamma=0.99)
        assert scaler.limited(np.array([-1e12, 5])) == pytest.approx([limit, 0])


def test_only_what_sampling_cannot_undo_is_penalised():
    pricing, dispatch = (
        rollcast.Agent.new(EVERYDAY, {"env": {"kwargs": {"name": n}}}).spec for n in ("Pricing", "Dispatch")
    )
    means = torch.tensor([[1.0, -1.0], [3.1, 0.0]])
    assert ActionDistribution(pricing, 1.0, True).saturation(means, None).tolist() == pytest.approx([0, 4])
    logits, masks = torch.zeros(3, 6), torch.ones(3, 6, dtype=torch.bool)
    logits[1:, 0], masks[2, 0] = -30, False
    assert (ActionDistribution(dispatch, 1.0).saturation(logits, masks) > 0).tolist() == [False, True, False]


def test_the_rewards_units_change_only_the_values(tmp_path):
    plain = trained(tmp_path / "plain", "Thermostat", "steps=6k")
    larger = trained(tmp_path / "larger", "Thermostat", "steps=6k", "env.kwargs.variant=rewards")
    seen = np.float32([290, 275, 293])
    assert larger.act(seen)[0] == pytest.approx(plain.act(seen)[0], rel=0.01)
    assert larger.value(seen) == pytest.approx(1000 * plain.value(seen), rel=0.01)


@pytest.mark.long
def test_another_runs_weights_keep_their_scaling_and_their_activation(tmp_path):
    for number, robust in enumerate(["true", "false"]):
        first = trained(tmp_path / f"{number}", "Thermostat", "steps=4k", f"policy.robust_scaling={robust}")
        second = trained(
            tmp_path / f"next-{number}", "Thermostat", "steps=1", "ppo.lr=0", f"init_from={tmp_path}/{number}"
        )
        seen = np.float32([290, 275, 293])
        assert second.act(seen)[0] == pytest.approx(first.act(seen)[0], rel=0.05)
        assert second.value(seen) == pytest.approx(first.value(seen), rel=0.2)


@pytest.mark.long
@pytest.mark.parametrize("name", ["Unstable", "Credit"])
def test_the_defaults_come_near_the_expert(tmp_path, name):
    assert everyday.score(name, everyday.greedy_return(name, trained(tmp_path, name))) > 0.8

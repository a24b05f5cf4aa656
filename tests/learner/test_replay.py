"""The replay buffer gives back what happened, and holds each frame once."""

import numpy as np
import pytest

from rollcast_learner.data.horizon import Horizon
from rollcast_learner.data.replay import ReplayBuffer
from rollcast_learner.data.samplers import PrioritySampler, SumTree
from rollcast_learner.storage.migrations import EpisodeFinder
from tests.support.envs import env


def filled(local, task, capacity, horizons):
    """A buffer, and the horizons that went into it, joined in time."""
    run = local(*task, "env.count=3", "ppo.epochs=1", "steps=1e6")
    buffer, seen = ReplayBuffer(run.config, run.spec, capacity, "buffer"), []
    for _ in range(horizons):
        fragments = run.collect()
        buffer.add(horizon := Horizon(run.config, run.spec, fragments))
        run.update(fragments)
        seen.append(horizon)
    return run, buffer, lambda read: np.concatenate([read(horizon) for horizon in seen])


@pytest.mark.parametrize("n_step", [1, 4])
@pytest.mark.parametrize(
    "task",
    [
        (env("Trace"), "rollout.horizon=5", "env.frame_stack=3"),
        (env("Trace"), "rollout.horizon=2", "env.frame_stack=4"),
        (env("OneStep"), "rollout.horizon=5", "env.kwargs.truncates=true"),
        ("CartPole-v1", "rollout.horizon=5", "env.vector=true", "env.frame_stack=2"),
    ],
)
def test_transitions_match_a_plain_walk_through_the_horizons(local, task, n_step):
    run, buffer, joined = filled(local, task, capacity=150, horizons=40)
    valid, ends = joined(lambda h: h.valid), joined(lambda h: h.ends)
    rewards, terminated = joined(lambda h: h.rewards), joined(lambda h: h.terminated)
    seen, reached = joined(lambda h: h.observations[0]), joined(lambda h: h.next_observations[0])
    rows = np.arange(buffer.written - 150, buffer.written)
    copy = ReplayBuffer(run.config, run.spec, 150, "buffer")
    copy.empty(rows[0], keeps_last_frames=True)
    for piece in np.split(rows, [40, 47]):
        copy.load(buffer.export(piece[0], piece[-1] + 1))
    for batch in (own.batch(rows, 0.5, n_step) for own in (buffer, copy)):
        for place, (first, n) in enumerate(np.argwhere(valid)[-150:]):
            last = first
            while last < min(first + n_step, len(ends)) - 1 and not ends[last, n]:
                last += 1
            steps = last - first + 1
            assert np.array_equal(batch.observations[0][place], seen[first, n])
            assert np.array_equal(batch.next_observations[0][place], reached[last, n])
            assert batch.rewards[place] == pytest.approx(
                rewards[first : last + 1, n] @ 0.5 ** np.arange(steps)
            )
            assert batch.discounts[place] == 0.5**steps * ~terminated[last, n]


def test_each_frame_is_held_once(local):
    task = (env("Dot"), "rollout.horizon=12", "env.frame_stack=4", "policy.hidden=[4]")
    _, buffer, joined = filled(local, task, capacity=1000, horizons=4)
    episodes = np.count_nonzero(joined(lambda h: h.ends))
    repeated_starts = 3 * 3 * 2  # three more copies of a first frame, where a horizon begins with an episode
    assert len(buffer.export(0, 144)["frames0"]) == 144 + episodes + repeated_starts


@pytest.mark.parametrize("task", [(env("Trace"),), ("CartPole-v1", "env.vector=true")])
def test_a_row_finds_the_rest_of_its_episode(local, task):
    """The vector env's reset steps are left out, so its rows do not lie at even distances."""
    _, buffer, joined = filled(local, (*task, "rollout.horizon=5"), capacity=150, horizons=40)
    valid, ends = joined(lambda h: h.valid), joined(lambda h: h.ends)
    numbers = np.where(valid, valid.cumsum().reshape(valid.shape) - 1, -1)
    for t, n in np.argwhere(numbers >= buffer.oldest):
        last = next((later for later in range(t, len(ends)) if ends[later, n]), len(ends) - 1)
        row = numbers[t, n, None]
        assert buffer.steps_left(row) == last - t
        assert buffer.along(row, np.arange(last - t + 2)).tolist() == [*numbers[t : last + 1, n], -1]
    assert buffer.along(np.array([buffer.oldest]), -1) == -1


def test_rows_of_format_2_get_their_episodes_back(local):
    run, buffer, _ = filled(local, (env("Trace"), "rollout.horizon=5"), capacity=150, horizons=8)
    copy, finder = ReplayBuffer(run.config, run.spec, 150), EpisodeFinder(3)
    for first in (0, 40, 80):
        old = {k: v for k, v in buffer.export(first, first + 40).items() if k not in ("place", "age")}
        copy.load(finder.add_places(old))
    rows = np.arange(120)
    assert np.array_equal(copy.steps_left(rows), buffer.steps_left(rows))
    assert np.array_equal(copy.batch(rows, 0.9, 3).rewards, buffer.batch(rows, 0.9, 3).rewards)


@pytest.mark.parametrize("size", [1, 16, 17, 5000])
def test_the_tree_finds_what_a_running_sum_does(size):
    random = np.random.default_rng(size)
    leaves = random.integers(1, 9, size) * ((random.random(size) < 0.5) | (np.arange(size) == 0))
    tree = SumTree(np.ones(size))
    tree.set(np.arange(size), leaves)
    shares = np.append(random.random(999), 0)
    assert np.array_equal(tree.find(shares), leaves.cumsum().searchsorted(shares * leaves.sum(), "right"))
    assert leaves[tree.find(np.ones(1))] > 0


def test_recency_makes_a_rows_chance_fall_with_its_age(local):
    _, buffer, _ = filled(local, (env("Trace"), "rollout.horizon=5"), capacity=50, horizons=5)
    buffer.sampler = PrioritySampler()
    buffer.sampler.recency = 2.0
    batch = buffer.sample(np.random.default_rng(0), 100_000, gamma=0.9)
    chances = np.exp(2 * np.arange(50) / 50)
    assert np.bincount(batch.rows - 25) / 100_000 == pytest.approx(chances / chances.sum(), rel=0.15)


def test_priorities_choose_the_rows_and_the_weights_undo_that(local):
    _, buffer, _ = filled(local, (env("Trace"), "rollout.horizon=5"), capacity=50, horizons=5)
    buffer.sampler = sampler = PrioritySampler()
    sampler.exponent = 1.0
    rows, errors = np.arange(25, 75), np.repeat([1.0, -9.0], 25)
    sampler.set_errors(buffer, rows, errors)
    batch = buffer.sample(np.random.default_rng(0), 10_000, gamma=0.9)
    assert set(batch.rows) == set(rows)
    assert (batch.rows >= 50).mean() == pytest.approx(0.9, abs=0.01)
    assert (batch.weights * (batch.rows >= 50)).mean() == pytest.approx(0.5, abs=0.01)

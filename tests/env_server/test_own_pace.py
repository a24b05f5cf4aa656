"""An env's steps are the same whether it goes with its group or at its own pace."""

import random

import numpy as np
import pytest

from rollcast_env_server.envs.base import Watch
from rollcast_env_server.group import Group
from rollcast_env_server.held_group import HeldGroup
from rollcast_proto import codec
from rollcast_proto.errors import TooManyItems, UsageError
from rollcast_proto.messages import Fragment, Grant
from tests.support.tasks import SMALL, TASKS, like_sac, mostly_long

MIX = "tests.support.mix:make"
WHOLE = "rollout.whole_episodes=true"
CASES = {name: TASKS[name] for name in ("continuous", "image", "recurrent", "dqn", "goals", "items")} | {
    "masks": (
        MIX,
        *SMALL,
        *like_sac("sac"),
        "env.kwargs.masks=true",
        "env.step_keys=cost",
        "env.info_keys=cost",
    ),
    "game": (MIX, *SMALL, "env.kwargs.game=true", "env.kwargs.masks=true", "selfplay.pool=2"),
    "whole": ("CartPole-v1", *SMALL, WHOLE, "policy.recurrent=gru", "env.frame_stack=2", "env.same_seed=2"),
    "whole_game": ("tests.support.games:Nim", *SMALL, WHOLE, "rollout.horizon=8"),
}


def at_own_pace(run):
    """The next horizon's fragments, from envs that are each replayed and then stepped in a random order."""
    state, chance, parts, fragments = run.state, random.Random(0), {}, {}
    for number, point in enumerate(run.points):
        grant = Grant(group=number, lease=1, horizon=state.version, point=point)
        held = HeldGroup(run.config, grant, apart=True, keeps_points=False)
        for rows in held.parts:
            group = Group(state.schema, held.grant_for(rows), Watch(), rows=rows)
            list(group.prepare())
            parts[group.exchange.key] = held, group
    batcher = run.engine.make_batcher()
    while parts:
        for _, group in chance.sample(list(parts.values()), min(3, len(parts))):
            batcher.add(group.exchange)
        for exchange in run.engine.answer(batcher):
            held, group = parts[exchange.key]
            if fragment := group.act():
                del parts[exchange.key]
                fragments[exchange.group] = held.add(exchange.rows, fragment, [])
    return [fragments[number] for number in sorted(fragments)]


def on_the_wire(fragment):
    timeless = fragment.model_copy(update={"step_seconds": 0.0, "files": {}, "warnings": []})
    return b"".join(map(bytes, codec.encode(timeless)))


@pytest.mark.parametrize("name", [*mostly_long([*CASES][:-3], "masks"), *[*CASES][-3:]])
def test_the_fragments_are_the_same(local, name):
    run = local(*CASES[name], "env.count=8", "env.group_size=3", "inference.slots=2")
    for _ in range(3):
        apart, together = at_own_pace(run), run.collect()
        assert list(map(on_the_wire, apart)) == list(map(on_the_wire, together))
        run.update(together)


def test_the_overflow_of_the_earliest_step_counts_once_every_env_is_through(local):
    run = local(*TASKS["discrete"], "env.group_size=3")
    held = HeldGroup(run.config, Grant(group=0, lease=1, horizon=0, point=None), True, False)
    late, early = TooManyItems("late"), TooManyItems("early")
    assert held.add_overflow(held.parts[0], 9, late) is held.add_overflow(held.parts[2], 4, early) is None
    assert held.add(held.parts[1], Fragment.model_construct(horizon=0), []) is early


@pytest.mark.parametrize("more", [("env.same_seed=4",), ("env.vector=true",)])
def test_each_env_plays_one_whole_episode_in_a_horizon(local, more):
    run = local("CartPole-v1", *SMALL, WHOLE, *more, "rollout.horizon=20")
    starts = []
    for _ in range(2):
        horizon = run.next()
        lengths, over = horizon.valid.sum(0), horizon.terminated | horizon.truncated
        assert (horizon.valid == (np.arange(20)[:, None] < lengths)).all() and 0 < lengths.min() < 20
        assert (over.sum(0) == 1).all() and (over.argmax(0) == lengths - 1).all()
        assert (horizon.truncated[-1] | horizon.terminated[-1])[
            lengths == 20
        ].all() and horizon.truncated.any()
        assert (horizon.rewards.sum(0) == lengths).all()
        cut = horizon.truncated[-1]
        assert (horizon.next_observations[0][-1, cut] != horizon.observations[0][-1, cut]).any(1).all()
        starts += [first.tobytes() for first in horizon.observations[0][0]]
        run.state.update(horizon, lambda *_: None)
        run.publish(run.state.live_weights())
    shared = 4 if run.config.env.same_seed > 1 else 1
    assert len(set(starts)) == 16 // shared and all(
        len(set(starts[n : n + shared])) == 1 for n in range(0, 16, shared)
    )


def test_the_horizon_of_whole_episodes_is_the_time_limit(local):
    assert local("Pendulum-v1", WHOLE, "env.count=128").config.rollout.horizon == 200


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ((), "rollout.whole_episodes"),
        ((WHOLE, "env.count=6"), "divide"),
        ((WHOLE, "env.vector=true"), "vector"),
    ],
)
def test_a_seed_that_cannot_be_shared_is_refused(local, settings, fix):
    with pytest.raises(UsageError, match=fix):
        local("CartPole-v1", "env.same_seed=4", *settings)

"""Natively vectorised envs as groups."""

import numpy as np
import pytest

import rollcast
from benchmarks import runs
from rollcast.algorithms.ppo.minibatches import Minibatches
from rollcast.check import check_env
from rollcast_env_server.envs import base, vector
from rollcast_learner.data.horizon import Horizon
from rollcast_proto.errors import UsageError
from rollcast_proto.messages import End
from tests.support.cluster import rollcast as command
from tests.support.envs import env
from tests.support.inprocess import LocalRun, settings_for
from tests.support.tasks import mostly_long
from tests.support.vector_envs import vector_env

MODES = ["NextStep", "SameStep", "Disabled"]
VECTOR = "env.vector=true"
TINY = (VECTOR, "env.count=6", "rollout.horizon=16", "ppo.epochs=1", "ppo.minibatch=48")


def clock(mode, *more):
    return vector_env("Clock"), f"env.kwargs.mode={mode}", *more


@pytest.fixture
def frequent_seeding(monkeypatch):
    monkeypatch.setattr(vector, "LEAST_STEPS", 40)
    monkeypatch.setattr(vector, "LEAST_EPISODES", 1)


@pytest.mark.parametrize("mode", mostly_long(MODES, "NextStep"))
def test_a_time_limit_bootstraps_to_the_known_value(local, mode):
    learning = ("steps=80k", "ppo.gamma=0.98", "ppo.normalize_reward=false", "ppo.lr=0.01", "ppo.epochs=4")
    run = local(*clock(mode, VECTOR, *learning))
    assert run.finish()["exact"]
    assert rollcast.load(run.out).value(np.zeros(2)) == pytest.approx(50, abs=1)


@pytest.mark.parametrize("mode", MODES)
def test_scores_are_exact_although_seeding_cuts_episodes(local, frequent_seeding, mode):
    run = local(*clock(mode, *TINY, "steps=3000", 'env.info_keys=["tick", "tick:sum"]'))
    run.finish()
    rows = runs.rows(run.out / "monitor.csv")
    assert len(rows) > 300 and max(point.ages.max() for point in run.points) <= 48
    for row in rows:
        length = int(row["l"])
        assert float(row["r"]) == int(row["tick"]) == length and 3 <= length <= 8
        assert float(row["tick:sum"]) == length * (length + 1) / 2
    assert 3 <= run.score() <= 8


@pytest.mark.parametrize("memory", ["none", "lstm"])
@pytest.mark.parametrize("mode", MODES)
def test_no_reset_tick_is_trained_on_and_stacks_start_afresh(local, frequent_seeding, mode, memory):
    settings = (
        "env.kwargs.revealing=true",
        "env.frame_stack=2",
        f"policy.recurrent={memory}",
        "ppo.minibatch=96",
    )
    run = local(*clock(mode, *TINY, *settings))
    for _ in range(5):
        fragments = run.collect()
        horizon = Horizon(run.config, run.spec, fragments)
        assert horizon.active.all() == (mode != "NextStep")
        [batch] = Minibatches(run.config, horizon, run.policy, run.device).epoch(np.random.default_rng(0))
        rows = batch.slices(1)[0].rows
        assert set(rows) == set(np.flatnonzero(horizon.active))
        seen, reached = (
            np.concatenate(parts[0])[rows] for parts in (horizon.observations, horizon.next_observations)
        )
        (before, _, t, length), (_, _, next_t, _) = seen.T, reached.T
        assert (t < length).all() and (before == np.maximum(t - 1, 0)).all() and (next_t == t + 1).all()
        assert np.array_equal(horizon.ends.ravel()[rows] == End.TRUNCATED, next_t == length)
        assert (horizon.raw_rewards == horizon.active).all()
        assert run.update(fragments)["approx_kl"] < 1e-9  # it acted on the stacks and state that it trains on


@pytest.mark.parametrize(
    "task",
    [
        *(clock(mode, "env.kwargs.revealing=true") for mode in MODES),
        ("CartPole-v1", "policy.recurrent=gru"),
        pytest.param((vector_env("pool"),), marks=pytest.mark.long),
        (vector_env("TorchCue"),),
        pytest.param(
            (vector_env("synchronous"), "env.kwargs.name=Taxi-v4", "env.kwargs.mode=SameStep"),
            marks=pytest.mark.long,
        ),
        pytest.param(
            (
                vector_env("synchronous"),
                "env.kwargs.name=Pendulum-v1",
                "algo=sac",
                "sac.updates_per_step=0.01",
            ),
            marks=pytest.mark.long,
        ),
    ],
)
@pytest.mark.exact
def test_a_resume_replays_to_the_same_weights(local, tmp_path, frequent_seeding, task):
    settings = (*task, *TINY, "steps=1500")
    whole = local(*settings)
    whole.finish()
    for updates in (2, 1, 5):  # the second stops just where the envs are due to be seeded
        LocalRun(tmp_path, *settings).finish(updates)
    assert LocalRun(tmp_path, *settings).finish()["exact"]
    assert runs.outcome(tmp_path) == runs.outcome(whole.out)


@pytest.mark.long
@pytest.mark.exact
def test_ale_envs_are_seeded_alone_and_replayed(local, tmp_path, monkeypatch):
    monkeypatch.setitem(base.RESEED_STEPS, "atari", 50)
    settings = (
        "ALE/Breakout-v5",
        VECTOR,
        "steps=2304",
        "env.count=3",
        "env.group_size=3",
        "rollout.horizon=128",
    )
    settings += ("ppo.epochs=1", "atari.size=42", "policy.hidden=[16]", 'env.info_keys=["lives"]')
    whole = local(*settings)
    assert (whole.spec.family, whole.config.atari.sticky_actions) == ("atari", 0.25)
    telling = []  # the updates after which a replay has envs of several ages, and a lost life
    for update in range(1, 6):
        whole.update()
        if len(set(whole.points[0].ages)) > 1 and (whole.points[0].ends == End.LIFE_LOST).any():
            telling.append(update)
    whole.finish()
    assert {row["lives"] for row in runs.rows(whole.out / "monitor.csv")} == {"0"}
    LocalRun(tmp_path, *settings).finish(telling[-1])
    assert LocalRun(tmp_path, *settings).finish()["exact"]
    assert runs.outcome(tmp_path) == runs.outcome(whole.out)


@pytest.mark.long
def test_ale_pong_trains_over_the_sockets(tmp_path):
    settings = runs.sets(VECTOR, "env.count=4", "rollout.horizon=16", "ppo.epochs=1", "eval.max_steps=20")
    assert runs.train(tmp_path, "PongNoFrameskip-v4", "--steps", 192, *settings)["exact"]
    assert "over 1 episodes of 20 steps" in command("eval", tmp_path, "--episodes", 1).stdout


@pytest.mark.long
def test_envpool_learns_and_its_groups_and_seeds_differ(local):
    run = local(vector_env("pool"), VECTOR, "steps=20k", "env.group_size=8")
    starts = [
        group.envs.frames[0].tobytes()
        for r in (run, local(vector_env("pool"), VECTOR, "seed=1", "env.group_size=8"))
        for group in r.groups
    ]
    assert len(set(starts)) == len(starts) == 4
    assert run.finish()["exact"] and run.score() > 100


@pytest.mark.parametrize(
    "task",
    [
        (vector_env("TorchCue"),),
        (
            vector_env("synchronous"),
            "env.kwargs.name=Cue",
            "env.kwargs.observation=nested",
            "env.kwargs.action=mixed",
        ),
    ],
)
def test_tensors_and_nested_spaces_learn(local, task):
    run = local(*task, VECTOR, "steps=10k")
    assert run.finish()["exact"] and run.score() > 7


@pytest.mark.parametrize("mode", MODES)
def test_masks_come_with_the_infos(local, mode):
    task = (
        vector_env("synchronous"),
        "env.kwargs.name=Taxi-v4",
        f"env.kwargs.mode={mode}",
        "rollout.horizon=210",
    )
    run = local(*task, VECTOR, "env.count=4")
    horizon = Horizon(run.config, run.spec, run.collect())
    taxi = run.groups[0].envs._batch.env.unwrapped.envs[0].unwrapped
    states, reached = (
        parts[0][horizon.active] for parts in (horizon.observations, horizon.next_observations)
    )
    right = (horizon.next_masks[horizon.active] == [taxi.action_mask(s) for s in reached[:, 0]]).all(1)
    assert right[~horizon.terminated[horizon.active]].all()  # no action follows a termination
    assert np.array_equal(horizon.masks[horizon.active], [taxi.action_mask(state) for state in states[:, 0]])
    assert (horizon.ends == End.TRUNCATED).any()


def test_a_fault_rebuilds_the_group(local):
    summary = local(*clock("NextStep", *TINY, "steps=960", "env.kwargs.fails_at=100")).finish()
    assert summary["updates"] == 10 and "the simulator gave up" in summary["inexact_reasons"][0]


@pytest.mark.parametrize(
    ("task", "words"),
    [
        (clock("NextStep", "env.kwargs.mistake=ignores_num_envs"), "num_envs=1, but its num_envs is 4"),
        (clock("NextStep", "env.kwargs.mistake=transposed"), r"observations must have the shape \(1, 2\)"),
        (clock("NextStep", "env.kwargs.mistake=one_row"), r"shape \(7, 2\), but they have \(1, 2\)"),
        (clock("NextStep", "env.kwargs.mistake=column_rewards"), r"rewards must have the shape \(1,\)"),
        (clock("SameStep", "env.kwargs.mistake=silent_mode"), "does not say so"),
        (("Pendulum-v1",), "no vector entry point"),
        ((env("Endless"),), "Unset env.vector"),
        (("CartPole-v1", "env.kwargs.num_envs=3"), "set env.count"),
        (("CartPole-v1", 'env.wrappers=["gymnasium.wrappers:ClipAction"]'), "gymnasium.wrappers.vector"),
        (("gymnasium:make_vec", "env.kwargs.id=CartPole-v1", "env.vector=false"), "set env.vector=true"),
    ],
)
def test_mistakes_are_named(task, words):
    with pytest.raises(UsageError, match=words):
        check_env(settings_for(task[0], VECTOR, *task[1:]))


@pytest.mark.parametrize("mistake", [pytest.param("ignores_num_envs", marks=pytest.mark.long), "one_row"])
def test_a_mistake_is_one_message(tmp_path, mistake):
    done = command(
        "train",
        vector_env("Clock"),
        *runs.sets(VECTOR, f"env.kwargs.mistake={mistake}"),
        "--out",
        tmp_path / "run",
    )
    assert done.returncode == 2 and done.stderr.count("num_envs=") == 1 and "Traceback" not in done.stderr

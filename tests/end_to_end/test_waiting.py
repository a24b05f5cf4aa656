"""Envs that wait overlap, and end in the weights of the same run with no waits."""

import os
import signal
import time

import gymnasium as gym
import minari
import numpy as np
import psutil
import pytest

import rollcast
from benchmarks import runs
from rollcast.check import check_env
from rollcast.results.status import fetch_status, status_text
from rollcast_env_server.envs.offloading import IN_TURN, PROCESSES, THREADS, how_envs_overlap
from rollcast_env_server.inspection.report import inspect_env
from rollcast_learner.workers.env_times import EnvTimes
from rollcast_proto.config import Config
from rollcast_runtime.pacing import busy_share
from tests.support.cluster import alive
from tests.support.inprocess import settings_for
from tests.support.waiting import Awaits, Waits, env, most_at_once, spans

SMALL = (
    "env.count=6",
    "env.group_size=3",
    "rollout.horizon=16",
    "ppo.epochs=1",
    "ppo.minibatch=32",
    "steps=480",
)
MANY = ("env.count=36", "steps=2880")  # so many get threads
DRAWING = "tests.support.drawing"


def flags(name, tmp_path, *assignments):
    return name, *runs.sets(*SMALL, f"env.kwargs.folder={tmp_path}", *assignments)


def without_waits(local, *assignments, name=env("Waits"), **options):  # noqa: B008
    run = local(name, *SMALL, *assignments, "env.kwargs.wait=0", **options)
    run.finish()
    return runs.outcome(run.out)


@pytest.mark.parametrize(
    ("name", "settings", "layout", "at_once", "processes"),
    [
        ("Awaits", ("rollout.lag=4", "env.info_keys=steps"), ("--env-servers", 1), range(4, 7), 1),
        ("Waits", ("env.info_keys=steps",), ("--env-servers", 2), range(4, 7), 6),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [
                ("Awaits", ("rollout.lag=8", "env.concurrency=2"), ("--env-servers", 1), [2], 1),
                (
                    "Awaits",
                    ("rollout.lag=2",),
                    ("--env-servers", 2, "--inference-servers", 2),
                    range(4, 7),
                    2,
                ),
                ("Waits", ("env.concurrency=1",), ("--env-servers", 1), [1], 1),
                ("Waits", (*MANY, "rollout.lag=2"), ("--env-servers", 1), range(7, 37), 1),
                ("Waits", ("rollout.whole_episodes=true", "env.same_seed=2"), (), range(4, 7), 6),
                ("Shares", MANY, ("--env-servers", 1), range(7, 37), 36),
            ]
        ),
    ],
)
def test_waits_overlap_and_change_no_bit(local, tmp_path, name, settings, layout, at_once, processes):
    summary = runs.train(
        tmp_path / "run", *flags(env(name), tmp_path, "env.kwargs.wait=0.005", *settings), *layout
    )
    assert summary["exact"] and runs.outcome(tmp_path / "run") == without_waits(local, *settings)
    assert most_at_once(tmp_path) in at_once and len(set(spans(tmp_path)[:, 2])) == processes
    assert ("envs wait: " in status_text(fetch_status(str(tmp_path / "run")))) == (at_once != [1])
    assert name != "Awaits" or (tmp_path / "closed").exists()


@pytest.mark.long
@pytest.mark.parametrize("name", ["Draws", "DrawsInTasks"])
def test_each_keeps_its_own_streams_of_the_global_generators(local, tmp_path, name):
    summary = runs.train(tmp_path / "run", *flags(f"{DRAWING}:{name}", tmp_path))
    reference = without_waits(local, name=f"{DRAWING}:Draws")
    assert summary["exact"] and most_at_once(tmp_path) > 3 and runs.outcome(tmp_path / "run") == reference


@pytest.mark.long
def test_threads_are_given_up_before_a_late_draw_can_count(local, tmp_path):
    settings = "env.count=260", "env.group_size=130", "rollout.horizon=3", "steps=1560", "ppo.minibatch=390"
    late = flags(f"{DRAWING}:DrawsLate", tmp_path, *settings)
    summary = runs.train(tmp_path / "run", *late, "--env-servers", 1)
    assert summary["exact"] and summary["recoveries"] == 1 and most_at_once(tmp_path) > 1
    assert runs.outcome(tmp_path / "run") == without_waits(local, *settings, name=f"{DRAWING}:DrawsLate")


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "more"),
    [pytest.param("Awaits", (), marks=pytest.mark.exact), ("Waits", ()), ("Waits", MANY[:1])],
)
def test_kills_and_changes_give_the_same_weights(local, cluster, tmp_path, name, more):
    settings = *more, "rollout.lag=3", f"steps={6 * 16 * 24 * (6 if more else 1)}"
    change = "--change", "env.attributes.bonus=0.5"
    launcher = cluster.train(*flags(env(name), tmp_path, *settings, "checkpoint.every_seconds=0"), *change)
    for update, role in ((3, "env-server"), (9, "learner")):
        cluster.wait_for_updates(update)
        os.kill(runs.services(cluster.out, role)[0]["pid"], signal.SIGKILL)
    assert launcher.wait(120) == 0 and cluster.summary["exact"] and cluster.summary["recoveries"]
    assert runs.outcome(cluster.out) == without_waits(local, *settings, change={"env.attributes.bonus": 0.5})
    runs.wait_for(
        lambda: not any(map(alive, set(spans(tmp_path)[:, 2].astype(int).tolist()))), "the envs to end"
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "trouble", "times", "more"),
    [
        pytest.param("Awaits", "hang", 1, (), marks=pytest.mark.exact),
        ("Awaits", "hang", 2, ()),
        ("Awaits", "raise", 1, ()),
        ("Waits", "hang", 1, ()),
        pytest.param("Waits", "crash", 1, (), marks=pytest.mark.exact),
        ("Waits", "crash", 2, ()),
        ("Waits", "raise", 1, ()),
        ("Waits", "spin", 1, MANY[:1]),
        ("Waits", "run", 1, MANY[:1]),
    ],
)
def test_one_env_in_trouble_costs_only_itself(local, cluster, tmp_path, name, trouble, times, more):
    settings = *more, "rollout.lag=2", f"steps={6 * 16 * 60 * (6 if more else 1)}", "env.step_timeout=1"
    troubled = flags(
        env(name), tmp_path, *settings, f"env.kwargs.trouble={trouble}", f"env.kwargs.times={times}"
    )
    launcher = cluster.train(*troubled, "--env-servers", 1)
    cluster.wait_for_updates(4)
    [server] = runs.services(cluster.out, "env-server")
    children = [int(file.name.partition("-")[2]) for file in tmp_path.glob("child-*")]
    assert len(children) == times * (trouble in ("hang", "crash", "run")) and not any(map(alive, children))
    assert (tmp_path / "cancelled").exists() == (name == "Awaits" and trouble == "hang")
    assert psutil.Process(server["pid"]).num_threads() < 12 + (36 if more else 6)
    assert (
        launcher.wait(120) == 0
        and not cluster.summary["recoveries"]
        and (cluster.out / "faults/1.json").exists()
    )
    if times == 1 and trouble != "raise":
        assert cluster.summary["exact"] and runs.outcome(cluster.out) == without_waits(local, *settings)
    else:
        [reason] = cluster.summary["inexact_reasons"]
        assert "cut an episode short" in reason


@pytest.mark.parametrize(
    ("name", "few", "many"),
    [
        (env("Waits"), THREADS, THREADS),
        (env("SharesLate"), PROCESSES, THREADS),
        (env("Shares"), PROCESSES, IN_TURN),
        (env("Bound"), PROCESSES, IN_TURN),
        (env("AwaitsAndShares"), PROCESSES, IN_TURN),
    ],
)
def test_only_instances_that_leave_each_other_alone_share_a_process(name, few, many):
    config = Config.model_validate(settings_for(name, "env.count=64"))
    report = inspect_env(config.env, config.atari, probe=True)
    assert [how_envs_overlap(config, report.spec, report.waiting, held)[0] for held in (64, 1000)] == [
        few,
        many,
    ]


def test_check_tells_of_waits_and_not_of_computing():
    facts = check_env(settings_for(env("Awaits"), "env.kwargs.wait=0.005", "rollout.horizon=16")).facts
    assert (
        facts["overlap"] == "yes, as tasks"
        and "rollout.lag=" in facts["pace"]
        and facts["repeatable"] == "yes"
    )
    config = Config.model_validate(settings_for("HalfCheetah-v5"))
    assert inspect_env(config.env, config.atari, probe=True).waiting is None


@pytest.mark.parametrize("tick", [1e-9, 1 / 64], ids=["linux", "windows"])
@pytest.mark.parametrize("name, waits", [("Computes", False), ("Waits", True), ("Unseeded", True)])
def test_waits_are_told_from_computing_whatever_the_cpu_clock(monkeypatch, name, waits, tick):
    monkeypatch.setattr(time, "process_time", lambda exact=time.process_time: exact() // tick * tick)
    config = Config.model_validate(settings_for(env(name)))
    assert (inspect_env(config.env, config.atari, probe=True).waiting is not None) == waits


def test_the_advice_follows_the_simulation_and_names_who_is_always_slow():
    times = np.random.default_rng(0).lognormal(0, 1.2, (4096, 64)).sum(1)
    assert busy_share(times, 16, 0) == pytest.approx(0.67, abs=0.04) and busy_share(times, 1000, 4) > 0.85
    assert busy_share(np.ones(1), 4, 0, training_seconds=1) == 0.5
    seen = EnvTimes(Config())
    for horizon in times[:48].reshape(3, 16):
        seen.add(horizon * np.where(np.arange(16) == 5, 4, 1))
    assert [own["env"] for own in seen.fields(1.0, 0.0)["stragglers"]] == [5]


@pytest.mark.parametrize("name", ["Awaits", pytest.param("Waits", marks=pytest.mark.long)])
def test_evaluation_and_recording_overlap_their_episodes(tmp_path, name):
    rollcast.Agent.new(env("Waits"), {"env": {"kwargs": {"wait": 0}}}).save(
        policy := tmp_path / "p.safetensors"
    )
    waits = {"env": env(name), "config": {"env": {"kwargs": {"wait": 0.01, "folder": str(tmp_path)}}}}
    expected = rollcast.evaluate(policy, episodes=8, sample=True)
    recorded = rollcast.record(policy, tmp_path / "data", episodes=8, sample=True, **waits)
    assert recorded.scores.returns == expected.returns and most_at_once(tmp_path) > 2
    assert [len(episode) for episode in minari.MinariDataset(tmp_path / "data/data")] == expected.lengths


@pytest.mark.long
def test_an_async_env_can_be_diagnosed_and_debugged(local, tmp_path):
    settings = settings_for(env("Awaits"), *SMALL, "env.kwargs.wait=0.0001")
    run = rollcast.train(config=settings, out=tmp_path, debug=True, progress=False)
    assert runs.outcome(tmp_path) == without_waits(local)
    assert "env_fails" not in rollcast.diagnose(run.path).findings
    with rollcast.make_env(run.path) as made:
        assert made.reset(seed=0)[0].shape == (4,)


@pytest.mark.parametrize("mode", ["NextStep", pytest.param("SameStep", marks=pytest.mark.long)])
def test_a_vector_env_of_async_envs_overlaps_them(tmp_path, mode):
    reference = gym.vector.SyncVectorEnv([lambda: Waits(0)] * 4, autoreset_mode=mode)
    with rollcast.VectorEnv(Awaits, 4, 1, autoreset_mode=mode, folder=str(tmp_path)) as envs:
        assert (envs.reset(seed=3)[0] == reference.reset(seed=3)[0]).all()
        for step in range(30):
            actions = np.array([0, 1, step % 2, 1])
            assert all(map(np.array_equal, envs.step(actions)[:4], reference.step(actions)[:4]))
        again = [own.reset(seed=5, options={"reset_mask": actions > 0})[0] for own in (envs, reference)]
    assert (again[0] == again[1]).all() and most_at_once(tmp_path) > 2

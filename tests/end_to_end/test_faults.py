"""Envs that misbehave, disks that fill, and folders that are damaged or taken."""

import ctypes
import os
import signal
import subprocess

import psutil
import pytest

from benchmarks import runs
from rollcast_proto.errors import RollcastError
from rollcast_runtime.files import read_json
from tests.support.cluster import alive, fork_server_of, get, metric, rollcast
from tests.support.envs import env
from tests.support.inprocess import LocalRun

SMALL = (
    "steps=1024",
    "env.count=4",
    "env.group_size=2",
    "rollout.horizon=32",
    "ppo.epochs=1",
    "ppo.minibatch=64",
)


def faulty(fault, marker=None, *more):
    return (
        env("Faulty"),
        *SMALL,
        f"env.kwargs.fault={fault}",
        *([f"env.kwargs.marker={marker}"] if marker else []),
        *more,
    )


def flags(name, *assignments):
    return [name, *runs.sets(*assignments)]


@pytest.mark.long
@pytest.mark.parametrize("fault", ["hang", "crash"])
@pytest.mark.exact
def test_one_hang_or_crash_is_replayed(local, cluster, tmp_path, fault):
    launcher = cluster.train(*flags(*faulty(fault, tmp_path / "marker", "env.step_timeout=1")))
    assert launcher.wait(120) == 0
    assert "hung or crashed" in launcher.log() and "envs.py" in launcher.log()
    reference = local("CartPole-v1", *SMALL)
    reference.finish()
    assert runs.outcome(cluster.out) == runs.outcome(reference.out)
    assert cluster.summary["exact"] and cluster.summary["recoveries"] == 1


@pytest.mark.long
@pytest.mark.exact
def test_a_pause_is_not_a_hang(cluster, tmp_path):
    marker = tmp_path / "marker"
    launcher = cluster.train(
        *flags(*faulty("slow", marker, "env.step_timeout=3")), "--peer-timeout", 4, "--env-servers", 1
    )
    runs.wait_for(marker.exists, "the slow step")
    [server] = runs.services(cluster.out, "env-server")
    os.kill(server["pid"], signal.SIGSTOP)
    runs.wait_for(lambda: "was lost" in launcher.log(), "the learner to give the server up")
    marker.with_suffix(".go").touch()
    os.kill(server["pid"], signal.SIGCONT)
    assert launcher.wait(120) == 0
    assert runs.services(cluster.out, "env-server") == [server] and cluster.summary["exact"]


@pytest.mark.parametrize("fault", ["raise", "nan_observation", "nan_reward", "shape"])
def test_one_bad_step_is_dropped(local, tmp_path, fault):
    run = local(*faulty(fault, tmp_path / "marker"))
    summary = run.finish()
    assert not summary["exact"] and "env fault" in summary["inexact_reasons"][0]
    lengths = sum(int(row["l"]) for row in runs.rows(run.out / "monitor.csv"))
    assert lengths + run.writer.tally.state()["lengths"].sum() == summary["steps"] - 1


def test_a_fault_reaches_the_summary_through_the_sockets(tmp_path):
    summary = runs.train(tmp_path / "run", *flags(*faulty("raise", tmp_path / "marker")))
    assert summary["status"] == "finished" and not summary["exact"]
    assert "the simulator gave up" in summary["inexact_reasons"][0]


@pytest.mark.parametrize(
    ("fault", "evidence"),
    [("raise", "ZeroDivisionError"), pytest.param("crash", "Segmentation fault", marks=pytest.mark.long)],
)
def test_an_env_that_always_fails_ends_the_run(tmp_path, fault, evidence):
    done = rollcast("train", *flags(*faulty(fault, None, "env.kwargs.at=3")), "--out", tmp_path)
    error = done.stderr.partition("error: ")[2]
    assert done.returncode == 1 and evidence in error and "envs.py" in error and "env.max_faults" in error
    assert read_json(tmp_path / "summary.json")["status"] == "failed"


@pytest.mark.long
def test_an_unrepeatable_env_trains_and_says_so(cluster):
    launcher = cluster.train(*flags(env("Unrepeatable"), *SMALL, "steps=20k"))
    cluster.wait_for_updates(2)
    os.kill(runs.services(cluster.out, "env-server")[0]["pid"], signal.SIGKILL)
    assert launcher.wait(120) == 0
    reasons = " ".join(cluster.summary["inexact_reasons"])
    assert "not repeatable" in reasons and "fresh episodes" in reasons
    assert {row["l"] for row in runs.rows(cluster.out / "monitor.csv")} == {"8"}


def test_a_replay_notices_state_that_outlives_a_seed(tmp_path):
    settings = ("CartPole-v1", *SMALL, "steps=4096", 'env.wrappers=["gymnasium.wrappers:NormalizeReward"]')
    LocalRun(tmp_path, *settings).finish(updates=12)
    assert "other rewards" in LocalRun(tmp_path, *settings).finish()["inexact_reasons"][0]


def test_an_all_false_mask_is_a_fault_that_says_so(local):
    with pytest.raises(RollcastError, match="mask is all false"):
        local(env("NoLegalAction"), *SMALL).finish()


def test_a_non_finite_loss_keeps_the_last_checkpoint(local):
    unscaled = "ppo.normalize_reward=false", "policy.robust_scaling=false"
    run = local(*faulty("huge", None, *unscaled, "checkpoint.every_seconds=0"))
    with pytest.raises(RollcastError, match=r"not finite in update 3.*at 256 steps"):
        run.finish()
    run.writer.conclude("failed", "as the learner does")
    assert LocalRun(run.out, env("Faulty")).state.run.steps == 256


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("mounting a small file system needs root")
    yield disk
    assert ctypes.CDLL(None).umount2(bytes(disk), 2) == 0  # lazily. The program `umount` would need /proc


def test_a_full_disk_loses_only_the_work_since_the_last_checkpoint(local, small_disk):
    settings = (*SMALL, "steps=4096", "checkpoint.every_seconds=0", "checkpoint.keep=1000")
    done = rollcast("train", *flags("CartPole-v1", *settings), "--out", small_disk / "run")
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "No space left" in done.stderr and "last good checkpoint" in done.stderr
    subprocess.run(["mount", "-o", "remount,size=64m", small_disk], check=True)
    runs.train(small_disk / "run", *flags("CartPole-v1", *settings))
    reference = local("CartPole-v1", *settings)
    reference.finish()
    assert runs.outcome(small_disk / "run") == runs.outcome(reference.out)


def test_ctrl_c_saves_a_second_learner_is_refused_and_kill_9_leaves_nothing(cluster):
    arguments = flags("CartPole-v1", *SMALL, "steps=1e9")
    launcher = cluster.train(*arguments, start_new_session=True)
    cluster.wait_for_updates(3)
    listed = runs.services(cluster.out)
    for command in (["train"], ["learner", "--bind", cluster.port()]):
        second = rollcast(*command, *arguments, "--out", cluster.out)
        assert second.returncode == 2 and "in use by another" in second.stderr
    assert runs.services(cluster.out) == listed
    os.killpg(launcher.pid, signal.SIGINT)
    assert launcher.wait(60) == 130
    summary = cluster.summary
    assert summary["status"] == "interrupted" and summary["updates"] == runs.updates(cluster.out)
    assert (cluster.out / "checkpoints" / f"step-{summary['steps']:012d}").is_dir()
    assert not any(alive(service["pid"]) for service in listed)

    launcher = cluster.train(*arguments)
    cluster.wait_for_updates(summary["updates"] + 1)
    family = [process.pid for process in psutil.Process(launcher.pid).children(recursive=True)]
    os.kill(runs.services(cluster.out, "env-server")[0]["pid"], signal.SIGSTOP)
    launcher.kill()
    runs.wait_for(lambda: not any(map(alive, family)), "every child to die", 20)
    assert len(family) >= 4


@pytest.mark.long
def test_max_time_saves_and_stops(tmp_path):
    summary = runs.train(tmp_path, *flags("CartPole-v1", *SMALL, "steps=1e9"), "--max-time", "12s")
    assert summary["status"] == "interrupted"
    assert LocalRun(tmp_path, "CartPole-v1").state.run.steps == summary["steps"]


@pytest.mark.long
def test_services_say_what_they_wait_for_and_answer_during_a_slow_step(cluster, tmp_path):
    marker = tmp_path / "marker"
    server = cluster.worker("env-server")
    runs.wait_for(
        lambda: "the learner at" in get(server.http, "/readyz")[1], "the server to miss its learner"
    )
    assert (get(server.http, "/healthz")[0], get(server.http, "/readyz")[0]) == (200, 503)
    learner = cluster.learner(*flags(*faulty("slow", marker)), "--log-format", "json")
    runs.wait_for(
        lambda: get(learner.http, "/readyz") == (503, "waiting for an inference replica\n"), "the truth"
    )
    assert metric(learner.http, "rollcast_waiting", on="inference") == 1
    runs.wait_for(lambda: '"event": "waiting for an inference replica"' in learner.log(), "it to be logged")
    replica = cluster.worker("inference")
    runs.wait_for(marker.exists, "the slow step")
    for service in (learner, replica, server):
        runs.wait_for(lambda service=service: get(service.http, "/readyz")[0] == 200, "readiness", 8)
    runs.wait_for(lambda: metric(learner.http, "rollcast_steps_total") == 256, "two updates")
    assert metric(replica.http, "rollcast_version") == 2 and metric(replica.http, "rollcast_batch_size_count")
    assert metric(server.http, "rollcast_env_steps_total") >= 256
    assert not any("torch" in mapping.path for mapping in psutil.Process(server.pid).memory_maps())
    for target in (cluster.out, learner.http):
        runs.wait_for(lambda target=target: "bottleneck: " in rollcast("status", target).stdout, "a status")
    marker.with_suffix(".go").touch()
    assert [service.wait(60) for service in (learner, replica, server)] == [0, 0, 0]


@pytest.mark.long
def test_a_server_with_its_own_replica_answers_and_drains(local, cluster, tmp_path):
    marker = tmp_path / "marker"
    server = cluster.worker("env-server", "--own-inference")
    learner = cluster.learner(*flags(*faulty("slow", marker)))
    runs.wait_for(marker.exists, "the slow step")
    assert [get(server.http, path)[0] for path in ("/healthz", "/readyz")] == [200, 200]
    assert metric(server.http, "rollcast_version") == 2
    assert (
        metric(server.http, "rollcast_inference_steps_total")
        > metric(server.http, "rollcast_env_steps_total")
        >= 256  # two horizons; steps since then count only once their time slice has ended
    )
    server.terminate()
    marker.with_suffix(".go").touch()
    assert server.wait(60) == 143
    cluster.wait_for_updates(3)  # it finished its horizon first
    assert [cluster.worker("env-server", "--own-inference").wait(120), learner.wait(60)] == [0, 0]
    reference = local("CartPole-v1", *SMALL)
    reference.finish()
    assert runs.outcome(cluster.out) == runs.outcome(reference.out)
    assert cluster.summary["exact"] and cluster.summary["recoveries"] == 0


@pytest.mark.long
@pytest.mark.exact
def test_a_killed_fork_server_is_replaced(local, cluster):
    launcher = cluster.train(*flags("CartPole-v1", *SMALL, "steps=20k"))
    cluster.wait_for_updates(2)
    fork_server_of(launcher.pid).kill()
    assert launcher.wait(120) == 0
    reference = local("CartPole-v1", *SMALL, "steps=20k")
    reference.finish()
    assert runs.outcome(cluster.out) == runs.outcome(reference.out)


@pytest.mark.long
def test_a_full_disk_that_holds_the_temporary_folder_too_is_one_message(small_disk):
    settings = (*SMALL, "steps=1e9", "checkpoint.every_seconds=0", "checkpoint.keep=1000")
    for _ in range(2):  # it fills, and then it is full from the start
        done = rollcast(
            "train",
            *flags("CartPole-v1", *settings),
            "--out",
            small_disk / "run",
            env=os.environ | {"TMPDIR": str(small_disk)},
        )
        assert (
            done.returncode == 1
            and done.stderr.count("No space left") == 1
            and "restarting" not in done.stderr
        )

"""Wherever a user's code keeps its state, a run goes on in the same weights, or says that it is not exact."""

import os
import signal
import subprocess
import sys

import pytest
import torch

import rollcast
from benchmarks import runs
from rollcast.check import check_env
from rollcast_config.reading import read_settings
from rollcast_runtime.files import read_json
from tests.support.inprocess import LocalRun, settings_for
from tests.support.stateful import decay, new_process, stateful
from tests.support.tasks import SMALL

EIGHT = (*SMALL, "steps=1024")


def algorithm(name, *more):
    return ("CartPole-v1", f"algo={stateful(name)}", *more)


def callback(name):
    return ("CartPole-v1", f"callbacks={stateful(name)}")


def life(out, task, **options):
    new_process()
    return LocalRun(out, *task, *EIGHT, "checkpoint.every_seconds=0", **options)


def interrupted(out, task, how):
    """The summary of a run that is stopped or killed after its third update, and goes on."""
    run = life(out, task)
    if how == "stop":
        run.stop(3)
    else:
        for _ in range(3):
            run.update()
    run.close()
    return life(out, task).finish()


@pytest.mark.parametrize(
    "task",
    [
        *map(algorithm, ("Views", "OnClass", "Nests")),
        *(
            algorithm("Switches", f"switches.what={what}")
            for what in ("mode", "rate", "freeze", "thaw", "function", "method")
        ),
        *map(callback, ("decay", "only_watches")),
    ],
    ids=lambda task: task[-1].rpartition(":")[2],
)
def test_state_that_can_be_saved_gives_the_same_weights(tmp_path, task):
    life(tmp_path / "whole", task).finish()
    for how in ("stop", "kill"):
        assert interrupted(tmp_path / how, task, how)["inexact_reasons"] == []
        assert runs.outcome(tmp_path / how) == runs.outcome(tmp_path / "whole")


@pytest.mark.parametrize("how", ["stop", "kill"])
@pytest.mark.parametrize(
    ("task", "words"),
    [
        (algorithm("Switches", "switches.what=lambda"), "self.error"),
        (algorithm("InModule"), "stateful.calls"),
        (
            algorithm("Unseen"),
            "differs from an earlier computation of it: the same episodes gave other weights",
        ),
        (callback("counts_in_module"), "stateful.calls"),
        (callback("counts_in_default"), "counts_in_default"),
        (callback("counts_unseen"), "the callbacks made other changes"),
        ((stateful("UnseenEnv"),), "the envs played otherwise"),
    ],
    ids=lambda value: value[-1].rpartition(":")[2] if isinstance(value, tuple) else "",
)
def test_state_that_cannot_be_saved_is_named(tmp_path, task, words, how):
    summary = interrupted(tmp_path, task, how)
    assert not summary["exact"] and words in " ".join(summary["inexact_reasons"])


def test_a_frozen_layer_rests_and_a_thawed_one_trains(local):
    for what, layer, moves in (("freeze", 0, False), ("thaw", 2, True)):
        run = local(*algorithm("Switches", f"switches.what={what}"), *EIGHT)
        run.update()
        before = run.algorithm.head[layer].weight.clone()
        run.update()
        assert torch.equal(before, run.algorithm.head[layer].weight) != moves


@pytest.mark.parametrize(
    ("name", "words"),
    [("Harder", "Harder.scores"), ("CountsTogether", "CountsTogether.steps"), ("Tidy", None)],
)
def test_check_sees_what_adds_up_inside_an_env_and_nothing_else(name, words):
    warnings = " ".join(check_env(settings_for(stateful(name))).warnings)
    assert words in warnings if words else "outlives" not in warnings


def test_a_resume_without_the_callback_that_steered_is_not_exact(tmp_path):
    life(tmp_path, ["CartPole-v1"], callback=decay).finish(3)
    assert "decay steered the run" in life(tmp_path, ["CartPole-v1"]).finish()["inexact_reasons"][0]


def test_a_change_or_more_steps_at_a_resume_are_no_difference(tmp_path):
    for options, more in (({}, ()), ({"change": {"ppo.lr": 0.01}}, ()), ({}, ("steps=2048",))):
        run = LocalRun(tmp_path, *callback("anneal"), *EIGHT, *more, **options)
        run.stop(1)
        assert len(runs.rows(tmp_path / "digests.csv")) == runs.updates(tmp_path) + 1
    assert read_json(tmp_path / "summary.json")["exact"]


@pytest.mark.long
def test_an_edited_callback_file_is_refused(tmp_path):
    (file := tmp_path / "steers_once.py").write_text("def steer(update):\n    update.set('ppo.lr', 0.01)\n")
    flags = ["CartPole-v1", *runs.sets(*SMALL, f"callbacks={file}:steer"), "--debug"]
    runs.train(tmp_path / "run", *flags, "--steps", 128)
    file.write_text(file.read_text().replace("0.01", "0.002"))
    with pytest.raises(RuntimeError, match=r"status 2(?s:.*)steers_once\.py differs"):
        runs.train(tmp_path / "run", *flags, "--steps", 256)


SCRIPT = """
import sys, rollcast
WEIGHT = {}
class Mine(rollcast.PPO):
    def rewards(self, horizon):
        return super().rewards(horizon) * WEIGHT
rollcast.train("CartPole-v1", algo=Mine, steps=int(sys.argv[1]), out="run", progress=False, env_servers=1)
"""


@pytest.mark.long
def test_an_algorithm_in_an_edited_script_is_refused(tmp_path):
    def run(weight, steps):
        (tmp_path / "script.py").write_text("\n" * (steps // 1024) + SCRIPT.format(weight))
        command = [sys.executable, "script.py", str(steps)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)

    assert run(2, 1024).returncode == run(2, 2048).returncode == 0
    assert read_json(tmp_path / "run/summary.json")["exact"]
    assert "the script's Mine differs" in run(3, 3072).stderr


@pytest.mark.long
@pytest.mark.parametrize(
    ("task", "victim", "number", "words"),
    [
        (algorithm("Unseen"), "learner", signal.SIGKILL, "other weights"),
        (algorithm("Unseen"), None, signal.SIGTERM, "other weights"),
        (callback("counts_unseen"), None, signal.SIGTERM, "other changes"),
        ((stateful("Harder"),), "env-server", signal.SIGKILL, "Harder.scores"),
    ],
)
@pytest.mark.exact
def test_real_processes_say_so_after_a_stop_or_a_kill(cluster, task, victim, number, words):
    flags = [task[0], *runs.sets(*task[1:], *SMALL, "steps=1e9", "checkpoint.every_seconds=0")]
    launcher = cluster.train(*flags, "--env-servers", 1)
    cluster.wait_for_updates(3)
    if victim:
        os.kill(runs.wait_for(lambda: runs.services(cluster.out, victim), victim)[0]["pid"], number)
    else:
        launcher.send_signal(number)
        assert launcher.wait(60) == 128 + number and cluster.summary["exact"]
        launcher = cluster.train(*flags, "--env-servers", 1)
    runs.wait_for(lambda: words in launcher.log(), "the reason")
    launcher.terminate()
    launcher.wait(60)
    assert words in " ".join(cluster.summary["inexact_reasons"])


# Forks and repeats


def fork(parent, out, **options):
    return rollcast.fork(parent, out, debug=True, progress=False, **options)


@pytest.mark.parametrize("lag", [0, 1])
def test_a_fork_and_a_repeat_do_not_apply_a_callbacks_changes_twice(local, tmp_path, lag):
    parent = local(*callback("decay"), *EIGHT, f"rollout.lag={lag}")
    parent.finish()
    again = local("CartPole-v1", **read_settings(parent.out / "config.toml"))
    assert again.finish()["exact"] and fork(parent.out, tmp_path, at=512).summary["exact"]
    assert runs.outcome(again.out) == runs.outcome(tmp_path) == runs.outcome(parent.out)


def test_a_fork_with_a_change_does_not_depend_on_the_checkpoints_that_were_kept(local, tmp_path):
    outcomes = []
    for keep in (1, 20):
        parent = local(*callback("decay"), *EIGHT, "checkpoint.every_seconds=0", f"checkpoint.keep={keep}")
        parent.finish()
        child = fork(parent.out, tmp_path / str(keep), at=512, change={"ppo.lr": 0.01})
        outcomes.append((runs.outcome(child.path), child.summary["exact"]))
    assert outcomes[0] == outcomes[1] != (runs.outcome(parent.out), True) and outcomes[0][1]


def test_a_longer_fork_is_its_parent_up_to_its_step(local, tmp_path):
    parent = local(*callback("anneal"), *EIGHT, "checkpoint.keep=1")
    parent.finish()
    assert fork(parent.out, tmp_path, at=512, steps=2048).summary["exact"]
    ours, theirs = (
        [row["weights"] for row in runs.rows(out / "digests.csv")] for out in (tmp_path, parent.out)
    )
    assert ours[:4] == theirs[:4] and ours[5] != theirs[5]


def test_a_fork_that_cannot_be_its_parent_is_refused_and_a_repeat_says_so(local, tmp_path):
    source = tmp_path / "source"
    LocalRun(source, "CartPole-v1", *EIGHT).finish(1)
    parent = local("CartPole-v1", *EIGHT, "checkpoint.keep=1", f"init_from={source}")
    parent.finish()
    LocalRun(source, "CartPole-v1").finish(1)
    with pytest.raises(rollcast.UsageError, match="not its parent: in update 1"):
        fork(parent.out, tmp_path / "fork", at=512)
    again = local("CartPole-v1", **read_settings(parent.out / "config.toml"))
    assert "update 1 differs" in again.finish()["inexact_reasons"][0]
    other = local("CartPole-v1", **read_settings(parent.out / "config.toml") | {"seed": 1})
    assert other.finish()["exact"]
    (parent.out / "digests.csv").unlink()
    with pytest.raises(rollcast.UsageError, match="Fork --at one of: 1024"):
        fork(parent.out, tmp_path / "blind", at=512)


def test_a_fork_of_an_inexact_run_is_inexact(local, tmp_path):
    parent = local("CartPole-v1", *EIGHT)
    parent.state.run.provenance.note("something went wrong")
    parent.finish()
    assert fork(parent.out, tmp_path, at=256).summary["inexact_reasons"] == ["something went wrong"]


def test_a_fork_that_dies_as_it_copies_keeps_its_logs(local, tmp_path, monkeypatch):
    parent = local("CartPole-v1", *EIGHT, "checkpoint.every_seconds=0")
    parent.finish()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("shutil.copytree", lambda *_, **__: 1 / 0)
        fork(parent.out, tmp_path, at=896)
    fork(parent.out, tmp_path, at=896)
    assert runs.outcome(tmp_path) == runs.outcome(parent.out) and runs.updates(tmp_path) == 8

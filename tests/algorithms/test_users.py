"""Users' own algorithms and losses."""

import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
import torch

import rollcast
from benchmarks import runs
from rollcast_config.reading import read_settings
from tests.support.algorithms import algorithm
from tests.support.cluster import rollcast as command
from tests.support.inprocess import LocalRun
from tests.support.tasks import ANY_LENGTH, SMALL, TASKS

CARTPOLE = TASKS["discrete"]
EXAMPLES = runs.ROOT / "examples/algorithms"


@pytest.mark.parametrize(
    ("name", "task"),
    [("HeadPpo", "discrete"), ("HeadPpo", "recurrent"), ("HeadSac", "sac"), ("HeadDqn", "dqn")],
)
def test_a_subclasss_module_is_trained_and_logged_and_its_policy_needs_no_code(local, name, task):
    run = local(*TASKS[task], algorithm(name), "steps=512")
    before = run.algorithm.head.weight.detach().clone()
    run.finish()
    assert not torch.equal(run.algorithm.head.weight, before)
    assert float(runs.rows(run.out / "progress.csv")[-1]["extra"]) > 0
    assert rollcast.load(run.out).config.algo == name.removeprefix("Head").lower()


@pytest.mark.parametrize("name", ["Careless", "Reinforce"])
def test_state_and_random_numbers_repeat_through_a_resume(local, tmp_path, name):
    settings = (*CARTPOLE, algorithm(name), "steps=1024")
    whole = local(*settings)
    whole.finish()
    for updates in (0, 1, 3, None):
        LocalRun(tmp_path, *settings, "inference.slots=2").finish(updates)
    assert runs.outcome(tmp_path) == runs.outcome(whole.out)


def test_a_users_table_is_checked_scheduled_and_saved(local):
    run = local(*CARTPOLE, algorithm("Careless"), "steps=512", "careless.weight={start=1,end=0}")
    run.finish()
    assert [row["weight"] for row in runs.rows(run.out / "progress.csv")] == ["1.0", "0.75", "0.5", "0.25"]
    assert read_settings(run.out / "config.toml")["careless"]["weight"] == {
        "start": 1,
        "end": 0,
        "fraction": 1,
    }
    with pytest.raises(rollcast.UsageError, match=r"Did you mean careless\.weight"):
        local(*CARTPOLE, algorithm("Careless"), "careless.wieght=1")


@pytest.mark.parametrize("memory", ["none", "lstm"])
def test_a_loss_can_use_a_second_derivative(local, memory):
    settings = (*CARTPOLE, algorithm("Smooth"), f"policy.recurrent={memory}", "policy.normalize_obs=false")
    free, held = (local(*settings, f"smooth.weight={weight}") for weight in (0, 100))
    slopes = [[run.update()["slope"] for _ in range(6)][-1] for run in (free, held)]
    assert slopes[1] < slopes[0] / 3


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("NoMean", r"NoMean.loss must give one number, but it gave the shape \[64\]"),
        ("FlatRewards", r"which is \[16, 8\], but it gave the shape \[128\]"),
        ("NoUpdate", "lacks update"),
        ("NoSuper", r"must call super\(\).setup"),
        ("LateModule", "self.head cannot be checkpointed.*in `setup`"),
        ("SwapsCritic", "Build them in make_policy"),
        ("FlatActions", r"actions of the shape \[3, 1\], but it gave the shape \[3\]"),
        ("LogsSteps", "'steps' cannot be logged"),
        ("Tally", "must be a subclass of rollcast.Algorithm"),
    ],
)
def test_a_mistake_gets_one_message(local, name, words):
    with pytest.raises(rollcast.UsageError, match=words):
        local(*CARTPOLE, algorithm(name)).update()


def test_state_that_cannot_be_saved_is_refused_at_the_start(local):
    with pytest.raises(rollcast.UsageError, match=r'self.things.lock cannot.*transient = \("things",\)'):
        local(*CARTPOLE, algorithm("HoldsLock"))


def test_an_exception_shows_the_users_traceback_once_and_the_last_update_is_saved(tmp_path):
    done = command("train", CARTPOLE[0], *runs.sets(*SMALL, algorithm("Raises")), "--out", tmp_path)
    assert done.returncode == 1 and done.stderr.count("Traceback") == 1
    assert re.search(r'last\):\n  File ".*support/algorithms.py", line \d+, in loss', done.stderr)
    assert "KeyError: 'my key'" in done.stderr and "checkpoint, at 256 steps, is kept" in done.stderr
    assert LocalRun(tmp_path, CARTPOLE[0]).algorithm.calls == 8


@pytest.mark.long
def test_code_that_failed_before_any_update_may_be_mended_in_the_same_folder(tmp_path):
    line = ("train", "CartPole-v1", "--algo", "mine.py:Mine", "--steps", 1024, "--out", "run")
    for term, status in (("batch.values", 2), ("batch.values.mean()", 0)):
        (tmp_path / "mine.py").write_text(
            f"import rollcast\nclass Mine(rollcast.PPO):\n    def loss(self, batch): return {term}\n"
        )
        assert command(*line, cwd=tmp_path).returncode == status


@pytest.mark.long
@pytest.mark.parametrize(
    "task",
    [
        ("MountainCar-v0", *SMALL, "algo=rnd.py:RND", "policy.robust_scaling=false"),
        ("Pendulum-v1", "algo=td3.py:TD3", "policy.hidden=[16]", "td3.batch=16", "td3.warmup_steps=100"),
    ],
)
@pytest.mark.exact
def test_the_examples_repeat_on_two_servers_and_through_a_killed_learner(cluster, tmp_path, task):
    """They run from a folder of their own. The first run is endless, and the second goes as far."""
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    line = [task[0], *runs.sets(*task[1:], "steps=1e9", *ANY_LENGTH, "checkpoint.every_seconds=0.05")]
    launcher = cluster.train(*line, "--env-servers", 2, cwd=tmp_path)
    cluster.wait_for_updates(8)
    os.kill(
        runs.wait_for(lambda: runs.services(cluster.out, "learner"), "services")[0]["pid"], signal.SIGKILL
    )
    cluster.wait_for_updates(runs.updates(cluster.out) + 8)
    launcher.terminate()
    assert launcher.wait(60) == 143 and cluster.summary["exact"] and cluster.summary["recoveries"]
    steps = ("--steps", cluster.summary["steps"])
    assert command("train", *line, *steps, "--env-servers", 1, "--out", "one", cwd=tmp_path).returncode == 0
    assert runs.outcome(tmp_path / "one") == runs.outcome(cluster.out)


def test_the_examples_import_nothing_private():
    for name in ("rnd", "td3", "clone_then_ppo"):
        text = (EXAMPLES / f"{name}.py").read_text()
        assert not re.search(r"(from|import) rollcast[._]", text)


@pytest.mark.long
def test_cloning_and_then_ppo(tmp_path):
    shutil.copy(EXAMPLES / "clone_then_ppo.py", tmp_path)
    done = subprocess.run([sys.executable, "clone_then_ppo.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split()[-1]) > -140

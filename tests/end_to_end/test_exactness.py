"""What `exact` vouches for, and `rollcast verify`."""

import json
import os
import shutil
import signal

import numpy as np
import pytest

from benchmarks import runs
from rollcast.check import check_env
from rollcast.results.verification import verify_run
from rollcast_runtime.runfolder import RunFolder
from tests.support.awkward import awkward
from tests.support.cluster import rollcast
from tests.support.inprocess import LocalRun, settings_for
from tests.support.tasks import SMALL, TASKS
from tests.support.vector_envs import vector_env


@pytest.mark.parametrize(
    "task",
    [
        *((awkward("Globals"), f"env.kwargs.source={name}") for name in ("numpy", "python", "torch")),
        (awkward("Globals"), "env.kwargs.source=numpy", "env.kwargs.seeds=true"),
        (awkward("Globals"), "env.kwargs.source=python", "env.kwargs.rarely=true"),
        (vector_env("GlobalClock"), "env.vector=true"),
    ],
)
def test_an_env_that_draws_from_a_global_generator_is_exact(local, tmp_path, task):
    whole = local(*task, *SMALL, "steps=2048")
    assert whole.finish()["exact"]
    np.random.seed(5)
    LocalRun(tmp_path, *task, *SMALL, "steps=2048").finish(11)
    assert LocalRun(tmp_path, *task, *SMALL, "steps=2048").finish()["exact"]
    assert runs.outcome(tmp_path) == runs.outcome(whole.out)


@pytest.mark.long
@pytest.mark.exact
def test_global_generators_on_any_number_of_servers_and_only_where_they_are_used(tmp_path):
    flags = [awkward("Globals"), *runs.sets(*SMALL, "steps=512", "env.kwargs.source=numpy")]
    assert all(runs.train(tmp_path / str(n), *flags, "--env-servers", n)["exact"] for n in (1, 2))
    assert runs.outcome(tmp_path / "1") == runs.outcome(tmp_path / "2")
    assert "generators" not in rollcast("config", "CartPole-v1").stdout


def test_a_draw_that_has_no_stream_is_noticed(local):
    run = local(
        awkward("Globals"), *SMALL, "steps=256", "env.kwargs.source=numpy", 'env.generators=["python"]'
    )
    assert "NumPy's global generator" in run.finish()["inexact_reasons"][0]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("SharedGoal", "instances share state"),
        ("Numbered", "a second instance"),
        ("Curriculum", "Curriculum.episodes"),
    ],
)
def test_check_reports_state_that_is_shared_or_outlives_a_seed(name, words):
    assert words in str(check_env(settings_for(awkward(name))))


@pytest.mark.long
@pytest.mark.exact
def test_an_env_that_differs_between_processes_is_not_exact(tmp_path):
    summary = runs.train(tmp_path, awkward("PerProcess"), *runs.sets(*SMALL, "steps=128"), "--env-servers", 2)
    assert "from one process to another" in summary["inexact_reasons"][0]


@pytest.fixture
def project(tmp_path):
    """A package with a relative import, a module that is imported late, and a network."""
    (envs := tmp_path / "project/game/envs").mkdir(parents=True)
    for folder in (envs, envs.parent):
        (folder / "__init__.py").touch()
    (envs / "rules.py").write_text("LIMIT = 50\n")
    (envs / "short.py").write_text(
        "import gymnasium\nfrom .rules import LIMIT\n"
        "def make():\n    return gymnasium.make('CartPole-v1', max_episode_steps=LIMIT)\n"
    )
    (tmp_path / "project/net.py").write_text(
        "import torch\ndef make(space):\n    return torch.nn.Linear(4, 8)\n"
    )
    return tmp_path / "project"


def train_project(project, *more):
    flags = runs.sets(*SMALL, "policy.factory=net.py:make", *more)
    return rollcast("train", "game/envs/short.py:make", *flags, "--out", "run", cwd=project)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.long
@pytest.mark.parametrize(("file", "old", "new"), [("game/envs/rules.py", "50", "500"), ("net.py", "8", "16")])
def test_edited_code_is_refused_by_name_and_nothing_changes(project, file, old, new):
    assert train_project(project, "steps=256").returncode == 0
    before = contents(project / "run")
    (project / file).write_text((project / file).read_text().replace(old, new))
    refused = train_project(project, "steps=512")
    assert refused.returncode == 2 and file in refused.stderr.partition("error: ")[2]
    assert contents(project / "run") == before
    accepted = train_project(project, "steps=512", "env.accept_new_code=true")
    if file == "net.py":
        assert accepted.returncode == 2 and "module.weight is [8, 4]" in accepted.stderr
    else:
        assert file in json.loads(accepted.stdout)["inexact_reasons"][0]


@pytest.mark.long
@pytest.mark.exact
def test_a_live_server_answers_for_the_code_that_it_loaded(project, cluster):
    flags = ["game/envs/short.py:make", *runs.sets(*SMALL, "steps=1e9")]
    server = cluster.worker("env-server", "--own-inference", cwd=project)
    for life in range(2):
        learner = cluster.learner(*flags, cwd=project)
        cluster.wait_for_updates(runs.updates(cluster.out) + 2)
        with (project / "game/envs/short.py").open("a") as file:
            file.write("# a comment\n")
        if life:
            assert cluster.worker("env-server", cwd=project).wait(60) == 2
        learner.terminate()
        assert learner.wait(60) == 143
    assert cluster.summary["exact"] and "restart it to take the edits" in server.log()


def test_a_run_of_format_1_resumes_and_says_that_its_bits_changed(tmp_path):
    out = shutil.copytree(runs.ROOT / "tests/formats/1/ppo", tmp_path / "run")
    before = runs.updates(out)
    summary = runs.train(out, "--config", out / "config.toml", "--max-time", "60s", "--steps", 2048)
    assert summary["updates"] > before and "computes other bits" in summary["inexact_reasons"][0]
    assert "scale_actions = false" in (out / "config.toml").read_text()


@pytest.mark.parametrize(("name", "keep"), [("lag", 3), ("sac", 3), ("recurrent", 1)])
def test_verify_agrees_with_an_exact_run_and_touches_nothing(tmp_path, name, keep):
    settings = (*TASKS[name], f"checkpoint.keep={keep}")
    LocalRun(tmp_path, *settings, "steps=512").finish()
    LocalRun(tmp_path, *settings, "steps=1024").finish()
    before, verdict = contents(tmp_path), verify_run(RunFolder(tmp_path), "cpu")
    assert verdict.agree and verdict.checked == ([(0, 4), (4, 8)] if keep > 1 else [(0, 8)])
    assert contents(tmp_path) == before


@pytest.mark.long
@pytest.mark.exact
def test_verify_finds_a_curriculum_and_a_resume_is_not_exact(cluster):
    flags = [awkward("Curriculum"), *runs.sets(*SMALL, "steps=2560")]
    assert runs.train(cluster.out, *flags)["exact"]
    done = rollcast("verify", cluster.out, "--json")
    verdict = json.loads(done.stdout)
    assert (done.returncode, verdict["differs"], verdict["first_differing_update"]) == (1, "episodes", 15)
    assert "Curriculum.episodes" in verdict["notes"][0]
    launcher = cluster.train(*flags, "--steps", "1e9")
    runs.wait_for(lambda: "lost state that outlives their seeds" in launcher.log(), "the reason")
    os.kill(launcher.pid, signal.SIGTERM)


def test_verify_tells_when_only_the_weights_differ(local, monkeypatch):
    run = local(*TASKS["discrete"], "steps=384", "checkpoint.every_seconds=0")
    run.finish()
    monkeypatch.setattr("rollcast.algorithms.ppo.scaling.weighed_and_standardised", lambda own, *_: own)
    verdict = verify_run(RunFolder(run.out), "cpu")
    assert (verdict.agree, verdict.differs, verdict.first_differing_update) == (False, "weights", 2)

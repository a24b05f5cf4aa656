"""Linux and Windows together, through Wine."""

import json
import subprocess
import sys

import pytest

from benchmarks import runs
from tests.support.cluster import rollcast as command
from tests.support.tasks import SMALL, TASKS

pytestmark = [
    pytest.mark.wine,
    pytest.mark.skipif(
        sys.platform != "linux" or not (runs.ROOT / ".wine").exists(), reason="run make test-windows"
    ),
]

ONLY_ON_WINDOWS = """
import winreg
from tests.support.envs import Recall

class Env(Recall):
    pass
"""


def on_windows(*arguments, cwd):
    """Gives what it printed."""
    line = [runs.ROOT / ".ci/wine", "-m", "rollcast", *map(str, arguments)]
    done = subprocess.run(line, cwd=cwd, capture_output=True, encoding="utf-8", timeout=250)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_an_env_server_on_windows_serves_a_learner_on_linux_with_keys(cluster, local):
    (cluster.folder / "game.py").write_text(ONLY_ON_WINDOWS)
    on_windows("keygen", "run.key", cwd=cluster.folder)
    settings = (*SMALL, "steps=1024")
    remote = ("--bind", cluster.address, "--key", "run.key", "--env-servers", 0)
    learner = cluster.train("game.py:Env", *runs.sets(*settings), *remote, cwd=cluster.folder)
    on_windows("env-server", "--learner", cluster.address, "--key", "run.key", cwd=cluster.folder)
    assert learner.wait(100) == 0 and cluster.summary["exact"]
    reference = local("tests.support.envs:Recall", *settings)
    reference.finish()
    assert runs.outcome(cluster.out) == runs.outcome(reference.out)


def test_a_run_goes_from_one_system_to_the_other_and_back(tmp_path):
    (tmp_path / "envs").mkdir()
    (tmp_path / "envs/own.py").write_text("import gymnasium\nmake = lambda: gymnasium.make('Pendulum-v1')\n")
    line = ("train", r"envs\own.py:make", *runs.sets(*TASKS["sac"][1:]), "--debug", "--trust", "--out", "run")
    on_windows(*line, "--steps", 384, cwd=tmp_path)
    began = runs.rows(tmp_path / "run/progress.csv")
    resumed = command(*line, "--steps", 768, cwd=tmp_path)
    assert resumed.returncode == 0, resumed.stderr
    assert "Windows" in " ".join(json.loads(resumed.stdout)["inexact_reasons"])
    on_windows(*line, "--steps", 1152, cwd=tmp_path)
    rows = runs.rows(tmp_path / "run/progress.csv")
    assert rows[:3] == began and [int(row["update"]) for row in rows] == list(range(1, 10))
    assert command("eval", "run", "--episodes", 1, cwd=tmp_path).returncode == 0

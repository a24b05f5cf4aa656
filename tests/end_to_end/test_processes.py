"""Children: however they are started, the user's code finds an ordinary process."""

import multiprocessing
import os
import subprocess
import sys

import pytest

import rollcast
from benchmarks import runs
from tests.support.cluster import rollcast as command
from tests.support.tasks import TASKS, arguments

SCRIPT = """
import atexit, multiprocessing, os, sys
import gymnasium, rollcast

print("the script runs", flush=True)

class Noting(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))
        sys.kept = open(f"unflushed-{os.getpid()}", "w")
        sys.kept.write(str(multiprocessing.get_start_method(allow_none=True)))
        atexit.register(open, "at-exit", "w")

seen, before = [], dict(os.environ)
run = rollcast.train(Noting, steps=1024, out="run", callbacks=lambda update: seen.append(update.number))
assert seen == [1] and len(rollcast.evaluate(run, episodes=2).returns) == 2
assert dict(os.environ) == before and not multiprocessing.active_children()
multiprocessing.set_start_method("spawn")
"""


@pytest.mark.parametrize("method", ["", pytest.param("spawn", marks=pytest.mark.long)])
def test_a_script_needs_no_guard_and_its_children_end_in_good_order(tmp_path, method):
    (tmp_path / "script.py").write_text(SCRIPT)
    (work := tmp_path / "work").mkdir()
    (work / "selectors.py").write_text("raise SystemExit('a file of the working folder hid the library')")
    variables = os.environ | {"ROLLCAST_START_METHOD": method}
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"], cwd=work, env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert (done.stdout + done.stderr).count("the script runs") == 1
    assert (work / "at-exit").exists()
    assert "None" in {file.read_text() for file in work.glob("unflushed-*")}


@pytest.mark.long
@pytest.mark.exact
def test_spawned_services_give_the_same_weights(local, tmp_path):
    more = ("steps=1024", "learner.shards=2", "eval.every_steps=512")
    variables = os.environ | {"ROLLCAST_START_METHOD": "spawn"}
    layout = ["--learners", 2, "--inference-servers", 1, "--out", tmp_path]
    assert command("train", *arguments("discrete", *more), *layout, env=variables).returncode == 0
    reference = local(*TASKS["discrete"], *more)
    reference.finish()
    assert runs.outcome(tmp_path) == runs.outcome(reference.out)
    assert len(runs.rows(tmp_path / "eval.csv")) == 2
    assert command("check", "CartPole-v1", env=variables).returncode == 0


@pytest.mark.long
def test_a_temporary_folder_too_deep_for_a_socket_stops_nothing(tmp_path):
    (deep := tmp_path / ("deep" * 40)).mkdir()
    line = ("train", *arguments("discrete", "steps=128"), "--out", tmp_path / "run")
    assert command(*line, env=os.environ | {"TMPDIR": str(deep)}).returncode == 0


def trained_steps(out):
    return rollcast.train("CartPole-v1", steps=1024, out=out, progress=False).summary["steps"]


@pytest.mark.long
def test_a_pools_worker_can_train(tmp_path):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(trained_steps, [tmp_path]) == 1024

"""The benchmarks that reach inside Rollcast still run. Their speed is not judged here."""

import subprocess
import sys
from dataclasses import replace

import pytest

from benchmarks import recovery, runs, speed
from benchmarks.workloads import WORKLOADS

pytestmark = pytest.mark.long


@pytest.mark.parametrize("name", ["cartpole", "sac"])
def test_the_limit_runs_a_workload(tmp_path, name):
    command = speed.module(sys.executable, "limit", name)
    assert speed.steps_per_second(command, replace(WORKLOADS[name], updates=1), tmp_path) > 0


def test_rsl_rl_trains_the_robot(tmp_path):
    command = speed.module(sys.executable, "peers.rsl_rl", 2, "cpu")
    assert speed.steps_per_second(command, replace(WORKLOADS["robot"], updates=1), tmp_path) > 0


def test_the_load_generator_speaks_the_protocol():
    command = speed.module(sys.executable, "load", 4)
    done = subprocess.run(command, cwd=runs.ROOT, capture_output=True, text=True, check=True)
    assert "10,240 steps trained on, none lost" in done.stdout


@pytest.mark.exact
def test_a_spare_takes_over_and_checkpoints_are_timed(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(recovery, "KILLS", 1)
    recovery.failover(tmp_path / "run")
    recovery.checkpoint_time(tmp_path / "checkpoints")
    printed = capsys.readouterr().out
    assert "failover on HalfCheetah-v5: median" in printed and "with the buffer full" in printed


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["everyday", "Pricing", "--seeds", 1, "--variant", "shifted"], "Pricing      random"),
        (["search", "Pricing", "--mixes", 2, "--vary", "ppo.lr=[0,1e-3]"], "ppo.lr=0.001"),
    ],
)
def test_the_everyday_envs_are_scored_and_searched(arguments, words):
    command = speed.module(sys.executable, *arguments, "--set", "steps=2k")
    done = subprocess.run(command, cwd=runs.ROOT, capture_output=True, text=True, check=True)
    assert words in done.stdout and "nan" not in done.stdout

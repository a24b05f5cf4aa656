"""The C++ examples: train on one program, and play the exported policy with the other."""

import shutil
import subprocess

import numpy as np
import pytest

import rollcast
from benchmarks import runs
from tests.support.cluster import rollcast as command

pytestmark = pytest.mark.deploy

TOOLS = runs.ROOT / ".tools"


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    if not shutil.which("cmake"):
        pytest.skip("needs cmake")
    folder = tmp_path_factory.mktemp("cpp")
    shutil.copytree(
        runs.ROOT / "examples/cpp", folder, ignore=shutil.ignore_patterns("build"), dirs_exist_ok=True
    )
    subprocess.run(["cmake", "-B", "build", f"-DCMAKE_PREFIX_PATH={TOOLS}"], cwd=folder, check=True)
    subprocess.run(["cmake", "--build", "build"], cwd=folder, check=True)
    runs.train(folder / "run", f"{folder}/boat_env.py:make", "--steps", "30k")
    return folder


def play(run, seed):
    agent, score, over = rollcast.load(run), 0.0, False
    with rollcast.make_env(run) as env:
        observation, _ = env.reset(seed=seed)
        while not over:
            observation, reward, arrived, truncated, _ = env.step(agent.act(observation)[0])
            score, over = score + reward, arrived or truncated
    return score, arrived


def test_an_env_that_is_a_program_is_learned_exactly(example):
    assert runs.read_json(example / "run/summary.json")["exact"]
    assert sum(play(example / "run", seed)[1] for seed in range(10)) >= 8


def test_a_program_plays_the_export_as_rollcast_does(example):
    if not (example / "build/play").exists():
        pytest.skip("needs ONNX Runtime's headers, from .ci/install-tools")
    assert command("export", example / "run", "--onnx", example / "boat.onnx").returncode == 0
    seeds = [str(np.random.default_rng(seed).integers(2**32)) for seed in range(5)]
    printed = subprocess.check_output([example / "build/play", example / "boat.onnx", *seeds])
    expected = [play(example / "run", seed)[0] for seed in range(5)]
    assert [*map(float, printed.split())] == pytest.approx(expected, abs=1e-3)

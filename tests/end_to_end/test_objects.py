"""Classes, lambdas and ids from a script or a notebook."""

import subprocess
import sys

import nbclient
import nbformat
import pytest

import rollcast
from benchmarks import runs
from tests.support.cluster import rollcast as command
from tests.support.envs import Cue

SCRIPT = """
import gymnasium as gym
import rollcast
import torch

print("the top of the script")

class Short(gym.Wrapper):
    def __init__(self, length=9):
        super().__init__(gym.make("CartPole-v1", max_episode_steps=length))

class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward

class Mine(rollcast.PPO):
    class Settings(rollcast.AlgorithmSettings):
        bonus: float = 1.0

    def rewards(self, horizon):
        return super().rewards(horizon) + self.config.mine.bonus

gym.register("Short-v0", "__main__:Short", kwargs={"length": 5})
config = {"env": {"count": 2, "wrappers": [Doubled]}, "mine": {"bonus": 2}}
config["policy"] = {"factory": lambda space: torch.nn.Linear(4, 4)}
short = lambda: Short(5)
for steps, env, out in ((128, "Short-v0", "id"), (128, short, "lambda"), (256, short, "lambda")):
    run = rollcast.train(env, algo=Mine, steps=steps, config=config, out=out, progress=False)
    print(run.summary["weights_sha256"], run.summary["exact"], rollcast.evaluate(run, episodes=1).returns)
"""


@pytest.mark.long
def test_a_script_with_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=250
    )
    assert done.returncode == 0, done.stderr
    top, by_id, by_lambda, extended = done.stdout.splitlines()
    assert top not in done.stderr and by_id == by_lambda != extended and extended.endswith("True [10.0]")
    assert "a script or a notebook gave" in command("eval", tmp_path / "lambda").stderr


def test_a_class_from_a_module_is_named_so_that_commands_find_it(tmp_path):
    run = rollcast.train(Cue, steps=1, algo=rollcast.PPO, out=tmp_path, debug=True, progress=False)
    config = rollcast.load(run).config
    assert (config.env.id, config.algo) == ("tests.support.envs:Cue", "ppo")
    with pytest.raises(rollcast.UsageError, match="give it what makes one"):
        rollcast.train(Cue())


@pytest.mark.long
def test_the_notebook_runs_in_a_real_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(runs.ROOT / "examples/notebook.ipynb", 4)
    nbclient.NotebookClient(notebook, timeout=200, resources={"metadata": {"path": tmp_path}}).execute()
    _, training, plot, evaluation = (cell.outputs for cell in notebook.cells if cell.cell_type == "code")
    assert any("<progress" in output.get("data", {}).get("text/html", "") for output in training)
    assert "image/png" in plot[-1].data and "is_success 1" in evaluation[-1].text

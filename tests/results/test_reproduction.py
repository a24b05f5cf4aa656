"""`rollcast reproduce`, and `--debug` at a terminal."""

import signal
import time

import pexpect
import pytest

from benchmarks import runs
from rollcast.results.reproduction import reproduce
from rollcast_runtime.files import read_json
from rollcast_runtime.runfolder import RunFolder
from tests.support.cluster import rollcast as command
from tests.support.envs import env
from tests.support.tasks import SMALL
from tests.support.vector_envs import vector_env

BRITTLE = (env("Brittle"), *SMALL, "steps=12800", "ppo.lr=0")


def last_line(text):
    return text.strip().splitlines()[-1]


def at_a_terminal(*arguments, **options):
    program, *words = runs.command(*arguments)
    return pexpect.spawn(program, words, encoding="utf-8", timeout=120, **options)


@pytest.mark.parametrize("task", [BRITTLE, (vector_env("brittles"), *BRITTLE[1:], "env.vector=true")])
def test_every_fault_comes_again_with_the_attributes_of_its_time(local, capsys, task):
    """It is disarmed at first, so only a replay that sets the attribute meets the fault."""
    run = local(*task, "env.kwargs.armed=false", callback=lambda update: update.set_env(armed=True))
    run.finish()
    files = sorted(run.out.glob("faults/*.json"))
    assert len(files) > 1
    for file in files:
        record = read_json(file)
        assert reproduce(RunFolder(run.out), int(file.stem), None, debugger=False) == 1
        steps = record["end"] - min(record["seeded_at"])
        assert capsys.readouterr().err.endswith(
            f"{last_line(record['traceback'])}\nit failed again, {steps} steps after its seed\n"
        )


def test_a_fault_that_the_seed_does_not_explain_is_said_to_be_so(local, tmp_path, capsys):
    kwargs = {"fault": "raise", "marker": str(tmp_path / "once")}
    run = local(env("Faulty"), *SMALL, "steps=1024", env={"kwargs": kwargs})
    run.finish()
    assert reproduce(RunFolder(run.out), None, None, debugger=False) == 0
    assert "did not fail this time" in capsys.readouterr().err


@pytest.mark.long
def test_a_fatal_fault_on_another_server_can_be_debugged(cluster):
    learner = cluster.learner(BRITTLE[0], *runs.sets(*BRITTLE[1:], "env.max_faults=0"), "--linger", 0)
    cluster.worker("env-server", "--own-inference")
    assert learner.wait(120) == 1 and "rollcast reproduce" in learner.log()
    raised = last_line(read_json(cluster.out / "faults/1.json")["traceback"])
    assert raised.startswith("LookupError: step") and raised in learner.log()
    terminal = at_a_terminal("reproduce", cluster.out, "--fault", 1, "--pdb")
    terminal.expect_exact(raised)
    terminal.expect_exact("(Pdb)")
    terminal.sendline("p int(self.total) * 1000")
    terminal.expect_exact("13000")
    terminal.sendline("q")
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 1


@pytest.mark.long
def test_a_native_crash_is_replayed(tmp_path):
    line = runs.sets(*BRITTLE[1:], "env.kwargs.fault=crash", "env.max_faults=0")
    assert command("train", BRITTLE[0], *line, "--env-servers", 1, "--out", tmp_path).returncode == 1
    assert read_json(tmp_path / "faults/1.json")["kind"] == "crash"
    done = command("reproduce", tmp_path, cwd=tmp_path)
    assert done.returncode == -signal.SIGSEGV and "in advance" in done.stderr


STOPS = """
import gymnasium as gym
import rollcast

class Env(gym.Wrapper):
    steps = 0
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))
    def step(self, action):
        Env.steps += 1
        if Env.steps == 500:
            breakpoint()
        return super().step(action)

class Algo(rollcast.PPO):
    def loss(self, batch):
        if Env.steps > 600 and not hasattr(Env, "stopped"):
            Env.stopped = True
            breakpoint()
        return super().loss(batch)
"""


@pytest.mark.long
@pytest.mark.exact
def test_breakpoints_wait_past_every_timeout_and_change_no_weight(tmp_path):
    (tmp_path / "stops.py").write_text(STOPS)
    settings = runs.sets(*SMALL, "steps=1024", "env.step_timeout=1", "algo=stops.py:Algo")
    line = ("train", "stops.py:Env", *settings, "--peer-timeout", 1)
    terminal = at_a_terminal(*line, "--debug", "--out", "here", cwd=tmp_path)
    for question, answer in (("p Env.steps * 3", "1500"), ("p batch.values.shape", "torch.Size([64])")):
        terminal.expect_exact("(Pdb)")
        time.sleep(2.5)  # the wait is what is being tested
        terminal.sendline(question)
        terminal.expect_exact(answer)
        terminal.expect_exact("(Pdb)")
        terminal.sendline("c")
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 0

    done = command(*line, "--env-servers", 1, "--out", "apart", cwd=tmp_path)
    assert "train with --debug" in done.stderr
    assert runs.outcome(tmp_path / "here") == runs.outcome(tmp_path / "apart")

    terminal = at_a_terminal(*line, "--debug", "--out", "left", cwd=tmp_path)
    terminal.expect_exact("(Pdb)")
    terminal.sendline("q")
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 130 and read_json(tmp_path / "left/summary.json")["status"] == "interrupted"

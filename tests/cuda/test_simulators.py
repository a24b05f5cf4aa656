"""A simulator on the GPU that acts, and work that is too small for one."""

import psutil
import pytest

from benchmarks import runs
from tests.support.cluster import rollcast
from tests.support.inprocess import LocalRun
from tests.support.simulators import simulator

ROBOT = ("benchmarks.robot:Robot", "env.vector=true", "env.kwargs.device=cuda", "env.count=64")
COINS = (simulator("Coins"), "env.vector=true", "env.count=64", "algo=dqn", "dqn.updates_per_step=0.01")
SHORT = ("env.generators=torch", "rollout.horizon=24", "steps=4608", "policy.hidden=[16]")


@pytest.mark.parametrize("task", [ROBOT, pytest.param(COINS, marks=pytest.mark.long)])
def test_no_observation_or_action_leaves_the_gpu_in_a_step(stand_in, local, task):
    run = local(*task, *SHORT, device="cuda")
    run.update()
    [group] = run.groups
    act, copied = group.act, []

    def counted():
        copied.append(stand_in.counts["downloaded_bytes"])
        return act()

    group.act = counted
    run.update()
    # For each env, a log-probability, a value and a reward of four bytes, and three flags.
    assert copied[-1] - copied[0] <= 23 * 64 * (3 * 4 + 3)


@pytest.mark.long
@pytest.mark.exact
def test_it_trains_as_it_would_through_the_host_and_resumes(stand_in, local, tmp_path):
    through_host = local(*ROBOT, *SHORT, "env.wrappers=gymnasium.vector:VectorWrapper", device="cuda")
    through_host.finish()
    for updates in (1, None):
        summary = LocalRun(tmp_path, *ROBOT, *SHORT, device="cuda").finish(updates)
    assert summary["exact"] and runs.outcome(tmp_path) == runs.outcome(through_host.out)


@pytest.mark.long
def test_train_puts_the_policy_in_the_simulators_process(cluster, gpus_for_processes):
    env, *settings = ROBOT
    line = [env, *runs.sets(*settings, *SHORT, "steps=1e9")]
    launcher = cluster.train(*line, "--peer-timeout", 60, env=gpus_for_processes[0])
    cluster.wait_for_updates(2)
    [server], [replica] = (runs.services(cluster.out, role) for role in ("env-server", "inference"))
    assert server["pid"] == replica["pid"]
    assert "cuda" in " ".join(psutil.Process(server["pid"]).cmdline())
    launcher.terminate()
    assert launcher.wait(120) == 143


@pytest.mark.long
def test_auto_keeps_small_work_on_the_cpu_and_a_run_on_its_device(tmp_path, gpus_for_processes):
    def device(out, *flags):
        done = rollcast("train", "CartPole-v1", *flags, "--out", tmp_path / out, env=gpus_for_processes[0])
        return "using the CPU" in done.stderr, runs.read_json(tmp_path / out / "summary.json")["device"]

    small, asked = device("small", "--steps", 1), device("asked", "--steps", 1, "--device", "cuda")
    assert small[0] and not asked[0] and small[1] != asked[1]
    assert device("asked", "--steps", 2000) == asked
    assert device("large", "--steps", 1, "--set", "policy.hidden=[256,256]") == asked

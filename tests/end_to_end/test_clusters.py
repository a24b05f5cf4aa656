"""Ray and torchrun, on network namespaces that stand in for hosts."""

import os
import secrets
import signal
import sys
from pathlib import Path

import psutil
import pytest

from benchmarks import runs
from rollcast_runtime.files import read_json
from tests.support.tasks import ANY_LENGTH, TASKS, arguments

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(1200)]

ENDLESS = ("learner.shards=4", "steps=1e9", *ANY_LENGTH)


def require_same_as_one_process(local, out, *settings):
    summary = read_json(out / "summary.json")
    alone = local(*TASKS["discrete"], *settings)
    alone.finish(summary["updates"])
    assert summary["exact"] and summary["recoveries"] and runs.outcome(out) == runs.outcome(alone.out)


def wait_for_more_updates(out):
    wanted = runs.updates(out) + 5
    runs.wait_for(lambda: runs.updates(out) >= wanted, "some updates", 200)


@pytest.fixture
def ray(hosts, tmp_path):
    """Two nodes, each with a GPU that torch cannot see. Gives its address, and runs commands on the head."""
    pytest.importorskip("ray")
    variables = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(),
        "PYTHONUNBUFFERED": "1",
        "CUDA_VISIBLE_DEVICES": "77",
    }
    options = {"env": os.environ | variables, "cwd": tmp_path}
    start = [Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats"]
    start += ["--num-cpus=4", "--num-gpus=1", "--object-store-memory=100000000"]
    for host in ("head", "worker"):
        hosts.add(host)
    head = f"{hosts.addresses['head']}:6379"
    for host, flags in (("head", ["--head", "--include-dashboard=false"]), ("worker", [f"--address={head}"])):
        hosts.start(host, [*start, f"--node-ip-address={hosts.addresses[host]}", *flags], **options)
        runs.wait_for(lambda host=host: "Ray runtime started" in hosts.log(host).read_text(), f"Ray's {host}")
    return head, lambda words: hosts.start("head", words, **options)


def test_ray_trains_to_the_same_weights_through_the_loss_of_a_learner_and_of_a_node(
    hosts, ray, local, tmp_path
):
    head, start = ray
    layout = ["--ray", head, "--env-servers", 2, "--out", (out := tmp_path / "learners")]
    launcher = start(runs.command("train", *arguments("discrete", *ENDLESS), *layout, "--learners", 2))
    wait_for_more_updates(out)
    # 0.6 of a GPU for each learner, and 0.4 for the replica.
    count = f"import ray; ray.init({head!r}); print('free', round(ray.available_resources()['GPU'], 1))"
    assert start([sys.executable, "-c", count]).wait(100) == 0 and "free 0.4" in hosts.log("head").read_text()
    [follower] = [
        p
        for p in map(psutil.Process, hosts.pids("worker"))
        if " ".join(p.cmdline()).startswith("rollcast lea")
    ]
    follower.kill()
    runs.wait_for(lambda: "restarting the learner" in hosts.log("head").read_text(), "a restart")
    wait_for_more_updates(out)
    launcher.terminate()  # Ray must not have taken SIGTERM's handler away
    assert launcher.wait(120) == 143
    require_same_as_one_process(local, out, *ENDLESS)

    layout = ["--ray", head, "--env-servers", 2, "--device", "cpu", "--out", (out := tmp_path / "servers")]
    launcher = start(runs.command("train", *arguments("discrete", *ENDLESS), *layout))
    runs.wait_for(
        lambda: len((read_json(out / "status.json") or {}).get("env_servers", ())) == 2, "both", 200
    )
    wait_for_more_updates(out)
    hosts.power_off("worker")
    wait_for_more_updates(out)
    launcher.terminate()
    assert launcher.wait(120) == 143
    require_same_as_one_process(local, out, *ENDLESS)

    sweep = ["CartPole-v1", "--steps", 2048, "--seeds", 2, "--ray", head, "--out", tmp_path / "sweep"]
    assert start(runs.command("sweep", *sweep)).wait(200) == 0
    assert [row["status"] for row in runs.rows(tmp_path / "sweep/results.csv")] == ["finished"] * 2


def test_torchrun_across_two_hosts_gives_the_same_weights_through_the_loss_of_a_rank(hosts, local, tmp_path):
    out, agents = tmp_path / "run", []
    for host in ("first", "second"):
        hosts.add(host)
    learner = [
        "-m",
        "rollcast",
        "learner",
        *arguments("discrete", *ENDLESS),
        "--out",
        out,
        "--peer-timeout",
        20,
    ]
    for node, host in enumerate(("first", "second")):
        torchrun = [Path(sys.executable).with_name("torchrun"), "--nnodes=2", f"--node-rank={node}"]
        torchrun += ["--nproc-per-node=2", "--master-addr=first", "--max-restarts=3"]
        agents.append(hosts.start(host, [*torchrun, *learner, "--http", "127.0.0.1:9100"]))
    hosts.start("first", runs.command("env-server", "--own-inference"))
    wait_for_more_updates(out)
    before = read_json(out / "status.json")
    assert before["learners"] == 4
    psutil.Process(agents[1].pid).children()[-1].kill()
    runs.wait_for(lambda: read_json(out / "status.json")["pid"] != before["pid"], "a new rank 0", 200)
    wait_for_more_updates(out)
    agents[1].send_signal(signal.SIGTERM)  # rank 0 is on the other host, and saves all the same
    runs.wait_for((out / "summary.json").exists, "a summary")
    agents[0].send_signal(signal.SIGTERM)
    for agent in agents:
        agent.wait(100)
    require_same_as_one_process(local, out, *ENDLESS)

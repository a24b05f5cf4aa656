"""The first promise, over real processes. The reference is the same run in one process, with no sockets."""

import os
import signal

import psutil
import pytest

from benchmarks import runs
from benchmarks.chaos import ROLES, train_in_chaos
from rollcast_runtime.files import read_json
from tests.support.cluster import alive, fork_server_of
from tests.support.tasks import ANY_LENGTH, TASKS, arguments


def reference(local, name, *assignments):
    run = local(*TASKS[name], *assignments)
    run.finish()
    return runs.outcome(run.out)


OWN = None
"""In place of a number of replicas: each env server hosts its own."""


@pytest.mark.parametrize(
    ("name", "slots", "layouts"),
    [
        ("discrete", 1, [(1, 1), (2, 2), (4, OWN)]),
        pytest.param("image", 2, [(2, 2), (4, OWN)], marks=pytest.mark.long),
        pytest.param("continuous", 4, [(4, 1), (1, OWN)], marks=pytest.mark.long),
        pytest.param("vector", 4, [(4, 2), (1, OWN)], marks=pytest.mark.long),
        *(
            pytest.param(name, 4, [(4, 2), (2, OWN)], marks=pytest.mark.long)
            for name in (
                "standard_image",
                "recurrent",
                "lag",
                "sac",
                "oac",
                "dqn",
                "crossq",
                "goals",
                "recurrent_sac",
                "items",
                "frozen",
            )
        ),
    ],
)
@pytest.mark.exact
def test_any_number_of_servers_and_replicas(local, tmp_path, name, slots, layouts):
    settings = ("steps=1024", f"inference.slots={slots}")
    expected = reference(local, name, *settings)
    for servers, replicas in layouts:
        out = tmp_path / f"{servers}-{replicas}"
        layout = ["--env-servers", servers, *(["--inference-servers", replicas] if replicas else [])]
        summary = runs.train(out, *arguments(name, *settings), *layout, "--device", "cpu")
        assert runs.outcome(out) == expected
        assert summary["exact"]
        status = read_json(out / "status.json")
        assert [len(server["groups"]) for server in status["env_servers"]] == [4 // servers] * servers
        assert len(status["replicas"]) == len(runs.services(out, "inference")) == (replicas or servers)
    assert reference(local, name, *settings, "seed=1")[0] != expected[0]


@pytest.mark.parametrize("name", ["vector", pytest.param("image", marks=pytest.mark.long)])
@pytest.mark.exact
def test_any_number_of_cores(local, cluster, name):
    one_core = {min(os.sched_getaffinity(0))}
    launcher = cluster.train(
        *arguments(name, "steps=1024"), preexec_fn=lambda: os.sched_setaffinity(0, one_core)
    )
    assert launcher.wait(120) == 0
    assert runs.outcome(cluster.out) == reference(local, name, "steps=1024")
    assert len(runs.services(cluster.out, "env-server")) == 1


@pytest.mark.parametrize("lag", [0, pytest.param(1, marks=pytest.mark.long)])
@pytest.mark.exact
def test_a_mixed_fleet_through_kills_of_every_role(local, cluster, lag):
    """The run is endless, so that each kill is seen. The reference then goes as far."""
    settings = ("steps=1e9", *ANY_LENGTH, f"rollout.lag={lag}", "checkpoint.every_seconds=0.1")
    cluster.train(*arguments("discrete", *settings), "--env-servers", 1, "--bind", cluster.address)
    bare = cluster.start("env-server", "--learner", cluster.address, "--workers", 1)

    def both_step():
        status = read_json(cluster.out / "status.json") or {}
        names = {f"{server['name']}".rpartition(":")[2] for server in status.get("env_servers", [])}
        return cluster.holdings() == [2, 2] and all(alive(int(pid)) for pid in (status["pid"], *names))

    def bare_server():
        status = runs.wait_for(lambda: read_json(cluster.out / "status.json"), "the status")
        servers = {int(server["name"].rpartition(":")[2]) for server in status["env_servers"]}
        [pid] = servers & {child.pid for child in psutil.Process(bare.pid).children(recursive=True)}
        return pid

    victims = [
        lambda: runs.services(cluster.out, "env-server")[0]["pid"],
        lambda: runs.services(cluster.out, "inference")[-1]["pid"],
        bare_server,
        lambda: runs.services(cluster.out, "learner")[0]["pid"],
    ]
    for victim in [*victims, None]:
        runs.wait_for(both_step, "both kinds of server to hold groups")
        cluster.wait_for_updates(runs.updates(cluster.out) + 3)
        if victim:
            os.kill(pid := victim(), signal.SIGKILL)
            runs.wait_for(lambda pid=pid: not alive(pid), "its death")
    cluster.processes[0].terminate()
    assert cluster.processes[0].wait(60) == 143
    run = local(*TASKS["discrete"], *settings[:-1])
    run.finish(cluster.summary["updates"])
    assert runs.outcome(cluster.out) == runs.outcome(run.out)
    assert cluster.summary["exact"] and cluster.summary["recoveries"] >= 3


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "faults", "own"),
    [
        pytest.param("lag", 9, False, marks=pytest.mark.long),
        ("lag", 6, True),
        *(pytest.param(name, 6, False, marks=pytest.mark.long) for name in ("recurrent", "sac", "oac")),
        *(
            pytest.param(name, 6, True, marks=pytest.mark.long)
            for name in ("vector", "image", "dqn", "crossq", "goals", "recurrent_sac", "items", "frozen")
        ),
    ],
)
@pytest.mark.exact
def test_chaos(local, tmp_path, name, faults, own):
    out, steps = tmp_path / "run", "steps=12800"
    hits = train_in_chaos(
        out,
        arguments(name, steps),
        updates=30,
        faults=faults,
        seed=len(name),
        longest_pause=3,
        own_inference=own,
    )
    assert {role for role, _ in hits} == set(ROLES)
    assert runs.outcome(out) == reference(local, name, steps)
    summary = read_json(out / "summary.json")
    assert summary["exact"] and summary["recoveries"]
    assert [int(row["update"]) for row in runs.rows(out / "progress.csv")] == list(range(1, 101))


@pytest.mark.long
@pytest.mark.exact
def test_scaling_up_and_down_in_any_order(local, cluster):
    """The run is endless, so that each change is seen. The reference then goes as far."""
    settings = ("steps=1e9", *ANY_LENGTH, "env.count=16", "env.group_size=4", "rollout.horizon=64")
    servers, replicas = [cluster.worker("env-server")], [cluster.worker("inference")]
    learner = cluster.learner(*arguments("discrete", *settings, "ppo.epochs=1", "ppo.minibatch=1024"))
    cluster.wait_for_updates(2)
    servers += [cluster.worker("env-server") for _ in range(5)]
    replicas.append(cluster.worker("inference"))
    runs.wait_for(lambda: cluster.holdings() == [0, 0, 1, 1, 1, 1], "four holders and two spares")
    runs.wait_for(
        lambda: "a replica joined" in learner.log().partition("a replica joined")[2], "two replicas"
    )
    for worker in (*servers[:4], replicas[0]):
        worker.terminate()
    assert [worker.wait(60) for worker in (*servers[:4], replicas[0])] == [143] * 5
    runs.wait_for(lambda: sum(cluster.holdings()) == 4 and len(cluster.holdings()) == 2, "two holders")
    cluster.wait_for_updates(runs.updates(cluster.out) + 2)
    learner.send_signal(signal.SIGTERM)
    assert learner.wait(60) == 143
    run = local(*TASKS["discrete"], *settings, "ppo.epochs=1", "ppo.minibatch=1024")
    run.finish(cluster.summary["updates"])
    assert runs.outcome(cluster.out) == runs.outcome(run.out)
    assert cluster.summary["exact"] and cluster.summary["recoveries"] == 0
    assert [worker.poll() for worker in (*servers[4:], replicas[1])] == [None] * 3  # they wait for its return


@pytest.mark.long
@pytest.mark.exact
def test_all_exit_0_and_workers_are_restarted(local, cluster):
    workers = [
        cluster.worker("inference"),
        cluster.start("env-server", "--learner", cluster.address, "--workers", 2),
    ]
    learner = cluster.learner(*arguments("discrete", "steps=12800"))
    cluster.wait_for_updates(2)
    fork_server_of(workers[1].pid).kill()
    assert [process.wait(120) for process in (learner, *workers)] == [0, 0, 0]
    assert runs.outcome(cluster.out) == reference(local, "discrete", "steps=12800")
    assert "restarting the env-server" in workers[1].log()

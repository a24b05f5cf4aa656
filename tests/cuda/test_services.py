"""Real processes on GPUs."""

import os
import signal

import psutil
import pytest

from benchmarks import runs
from rollcast_runtime.files import read_json
from tests.support.cluster import rollcast
from tests.support.tasks import ANY_LENGTH, arguments


@pytest.mark.long
@pytest.mark.parametrize("name", ["image", "sac"])
@pytest.mark.exact
def test_same_weights_on_more_servers_and_gpus_and_through_kills(cluster, tmp_path, gpus_for_processes, name):
    variables, gpus = gpus_for_processes
    learners = min(gpus, 2)
    line = arguments(name, "steps=1e9", *ANY_LENGTH, "learner.shards=2", "rollout.horizon=8")
    line += runs.sets("checkpoint.every_seconds=0.2", "env.group_size=4", "sac.warmup_steps=100")
    line += runs.sets("policy.robust_scaling=false")  # whose statistics follow the length of the run too
    layout = ["--env-servers", 2, "--inference-servers", 2, "--learners", learners, "--peer-timeout", 60]
    layout += ["--device", "cuda"]
    launcher = cluster.train(*line, *layout, env=variables)

    def status():
        return read_json(cluster.out / "status.json") or {"replicas": []}

    cluster.wait_for_updates(3)
    runs.wait_for(lambda: sum(own["version"] >= 0 for own in status()["replicas"]) == 2, "both replicas")
    listed = runs.services(cluster.out, "learner") + runs.services(cluster.out, "inference")
    titles = [" ".join(psutil.Process(entry["pid"]).cmdline()) for entry in listed]
    assert all(f"on cuda:{number % gpus}" in title for number, title in enumerate(titles))
    for count, role in enumerate(("inference", "learner"), 1):
        os.kill(runs.services(cluster.out, role)[-1]["pid"], signal.SIGKILL)
        runs.wait_for(lambda count=count: status()["recoveries"] >= count, f"the loss of the {role}")
        cluster.wait_for_updates(runs.updates(cluster.out) + 3)
    launcher.terminate()
    assert launcher.wait(120) == 143 and cluster.summary["exact"] and cluster.summary["recoveries"] >= 2

    alone = ["--steps", cluster.summary["steps"], "--env-servers", 1, "--out", tmp_path / "alone"]
    assert rollcast("train", *line, *alone, "--device", "cuda", env=variables).returncode == 0
    assert runs.outcome(tmp_path / "alone") == runs.outcome(cluster.out)

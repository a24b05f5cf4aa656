"""`rollcast serve` as a process, with real clients."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path

import numpy as np
import psutil
import pytest

import rollcast
from benchmarks import runs
from rollcast_learner.datasets.loading import logged_steps
from tests.support.cluster import get, metric
from tests.support.cluster import rollcast as command
from tests.support.serving import Client, serve

SEEN = [0.0, 0.1, 0.0, -0.1]


def policy_file(path, name="CartPole-v1", bias=0.0, **config):
    agent = rollcast.Agent.new(name, config)
    agent.module.actor.bias.data[0] = bias
    agent.save(path)
    return path


@contextlib.contextmanager
def callers(address, call, count=4):
    """Threads that each repeat `call(client)` until this ends. Gives the list of its results."""
    results, done = [], threading.Event()

    def work():
        client = Client(address)
        while not done.is_set():
            results.append(call(client))

    with ThreadPoolExecutor(count) as pool:
        futures = [pool.submit(work) for _ in range(count)]
        try:
            yield results
        finally:
            done.set()
    for future in futures:
        future.result()


def test_it_changes_its_policy_under_load_refuses_bad_ones_and_answers_through_sigterm(cluster, tmp_path):
    file = policy_file(tmp_path / "policy.safetensors", bias=9)
    process, client = serve(cluster, file, "--watch")
    with callers(client.address, lambda own: own.ok("/act", observation=SEEN), 2) as answers:
        for spoil in (
            lambda: file.write_bytes(file.read_bytes()[:200]),
            lambda: policy_file(tmp_path / "other", "Acrobot-v1").replace(file),
            lambda: policy_file(tmp_path / "other", bias=np.nan).replace(file),
        ):
            spoil()
            runs.wait_for(lambda: metric(client.address, "rollcast_serve_stale"), "the refusal")
            policy_file(tmp_path / "next", bias=-9).replace(file)
            runs.wait_for(lambda: not metric(client.address, "rollcast_serve_stale"), "the next policy")
        runs.wait_for(lambda: answers[-1]["version"] == 3, "an answer of the last policy")
    assert all(own["action"] == (own["version"] > 0) for own in answers)

    assert client.post("/act", b" " * (1 << 25))[0] == 413
    assert Client(client.address, Origin="http://page").post("/act", observation=SEEN)[0] == 403
    with socket.create_connection(client.address) as slow:
        body = str({"observation": SEEN}).replace("'", '"').encode()
        slow.sendall(b"POST /act HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body[:5]))
        process.terminate()
        runs.wait_for(lambda: not get(client.address, "/healthz")[0], "the listener to close")
        slow.sendall(body[5:])
        assert b'"action":1' in slow.makefile("rb").read()
    assert process.wait(30) == 143


def test_tritons_client_and_node_work_against_it(cluster, tmp_path):
    config = {"policy": {"recurrent": "gru"}}
    (tmp_path / "token").write_text("s3cret\n")
    _, client = serve(cluster, policy_file(tmp_path / "p", **config), "--token", tmp_path / "token")
    assert client.post("/act", observation=SEEN)[0] == 401 and get(client.address, "/v2")[0] == 401
    program = f"""
import numpy as np, tritonclient.http as http
client, auth = http.InferenceServerClient({str(client.address)!r}), {{"Authorization": "Bearer s3cret"}}
assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("policy", headers=auth)
assert client.get_model_config("policy", headers=auth)["max_batch_size"]
for binary in (True, False):
    inputs = []
    for port in client.get_model_metadata("policy", headers=auth)["inputs"]:
        inputs.append(http.InferInput(port["name"], shape := [2, *port["shape"][1:]], port["datatype"]))
        inputs[-1].set_data_from_numpy(np.full(shape, 0.25, np.float32), binary)
    outputs = None if binary else [http.InferRequestedOutput("next_state", False)]
    options = dict(outputs=outputs, headers=dict(auth), request_compression_algorithm="gzip")
    result = client.infer("policy", inputs, **options)
    print(*result.as_numpy("next_state")[1])
"""
    printed = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, check=True).stdout
    state = rollcast.load(tmp_path / "p").act([0.25] * 4, np.full(128, 0.25))[1]
    assert np.array(printed.split(), float) == pytest.approx(np.tile(state, 2), abs=1e-5)
    if shutil.which("node"):
        node = ["node", runs.ROOT / "examples/call_server.mjs", f"http://{client.address}"]
        assert b"the pole stood for" in subprocess.check_output(node, env=os.environ | {"TOKEN": "s3cret"})


@pytest.mark.long
def test_other_hosts_need_a_token(tmp_path):
    done = command("serve", policy_file(tmp_path / "p"), "--http", "0.0.0.0:0")
    assert done.returncode == 2 and "--token" in done.stderr


@pytest.mark.long
def test_schemathesis_finds_no_server_error(cluster, tmp_path):
    kwargs = {"masks": True, "action": "mixed", "set": True, "graph": True, "text": True}
    file = policy_file(tmp_path / "p", "tests.support.mix:make", env={"kwargs": kwargs, "max_items": 3})
    _, client = serve(cluster, file, "--sample", "--log", tmp_path / "log")
    tool, checks = (
        Path(sys.executable).with_name("schemathesis"),
        "not_a_server_error,response_schema_conformance",
    )
    flags = ["--checks", checks, "--max-examples", "100", "--seed", "0", "--suppress-health-check", "all"]
    subprocess.run([tool, "run", f"http://{client.address}/openapi.json", *flags], cwd=tmp_path, check=True)
    assert metric(client.address, "rollcast_serve_decisions_total") > 20


@pytest.mark.long
@pytest.mark.exact
def test_no_decision_is_lost_or_doubled_and_the_weights_repeat_through_kills(cluster, tmp_path):
    """Callers repeat each request until it is answered. The context names the action that pays."""
    file, address, ids = policy_file(tmp_path / "p"), cluster.port(), iter(range(10**9))
    flags = "--set", "rollout.horizon=32", "--set", "checkpoint.every_seconds=0.5"

    def insist(client, path, **fields):
        def attempt():
            with contextlib.suppress(OSError, HTTPException):
                return Client(client.address).ok(path, **fields)

        return runs.wait_for(attempt, "an answer")

    def play(client):
        id = next(ids)
        action = insist(client, "/act", observation=[id % 2, id, 0, 0], id=id)["action"]
        insist(client, "/reward", id=id, reward=int(action == id % 2))
        return id, action

    process, _ = serve(cluster, file, "--learn", cluster.out, *flags, address=address)
    with callers(address, play, 2) as played:
        for victim in ("learner", "server", None):
            cluster.wait_for_updates(runs.updates(cluster.out) + 4)
            if victim == "learner":
                os.kill(
                    max(psutil.Process(process.pid).children(), key=lambda own: own.memory_info().rss).pid,
                    signal.SIGKILL,
                )
            elif victim:
                process.kill()
                process.wait()
                process, _ = serve(cluster, file, "--learn", cluster.out, *flags, address=address)
    cluster.wait_for_updates(len(played) // 32)
    assert Client(address).ok("/act", observation=SEEN)["version"] > 0
    process.terminate()
    assert process.wait(60) == 143
    agent = rollcast.load(cluster.out)
    steps = logged_steps(str(cluster.out / "log"), agent.config.columns, agent.spec, [])
    logged = zip(steps.frames[0][: len(steps.ends), 1], steps.columns["actions"][:, 0], strict=True)
    assert sorted(logged) == sorted(played)

    shutil.copytree(cluster.out / "log", tmp_path / "again/log")
    process, _ = serve(cluster, file, "--learn", tmp_path / "again", *flags)
    runs.wait_for(lambda: runs.updates(tmp_path / "again") == len(played) // 32, "the second learner")
    process.terminate()
    process.wait()
    again = runs.read_json(tmp_path / "again/summary.json")
    assert cluster.summary["exact"] and again["weights_sha256"] == cluster.summary["weights_sha256"]

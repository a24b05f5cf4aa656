"""Real `rollcast` processes for a test, all of which are gone when it ends."""

import contextlib
import os
import subprocess
import sys
import urllib.error
import urllib.request

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import runs
from rollcast_runtime.files import read_json


def rollcast(*arguments, **options):
    return subprocess.run(
        runs.command(*arguments), capture_output=True, encoding="utf-8", timeout=200, **options
    )


def get(address, path):
    """The status and the body, or (None, "") if nothing listens."""
    try:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{address}{path}", timeout=10) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return None, ""


def metric(address, name, **labels):
    families = text_string_to_metric_families(get(address, "/metrics")[1])
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def fork_server_of(pid):
    if sys.platform != "linux" or os.environ.get("ROLLCAST_START_METHOD") == "spawn":
        pytest.skip("there is no fork server")
    [server] = [p for p in psutil.Process(pid).children() if "fork server" in " ".join(p.cmdline())]
    return server


class Cluster(contextlib.ExitStack):
    """Each process has `.log`, the text that it has printed, and a service has `.http`."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.out, self.processes = folder, folder / "run", []
        self.address = self.port()

    def port(self):
        return self.enter_context(runs.reserved_port())

    def start(self, *arguments, **options):
        log = self.folder / f"{len(self.processes)}-{arguments[0]}.log"
        process = runs.start(*arguments, log=log, **options)
        process.log = lambda: log.read_text("utf-8")
        self.processes.append(process)
        self.callback(lambda: (process.kill(), process.wait(), print(log.name, process.log())))
        return process

    def service(self, *arguments, **options):
        http = self.port()
        process = self.start(*arguments, "--http", http, **options)
        process.http = http
        return process

    def learner(self, *arguments, **options):
        return self.service("learner", *arguments, "--out", self.out, "--bind", self.address, **options)

    def worker(self, role, *arguments, **options):
        return self.service(role, "--learner", self.address, *arguments, **options)

    def train(self, *arguments, **options):
        return self.start("train", *arguments, "--out", self.out, **options)

    def wait_for_updates(self, count):
        runs.wait_for(lambda: runs.updates(self.out) >= count, f"update {count}", every=0.005)

    def holdings(self):
        """How many groups each env server holds."""
        status = read_json(self.out / "status.json") or {"env_servers": []}
        return sorted(len(server["groups"]) for server in status["env_servers"])

    @property
    def summary(self):
        return read_json(self.out / "summary.json")

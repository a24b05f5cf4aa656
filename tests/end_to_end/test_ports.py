"""The children of `train` listen on any free port, and say which."""

import contextlib
import socket

import psutil
import pytest

import rollcast
from benchmarks import runs
from rollcast_runtime.processes import Child
from tests.support.cluster import get
from tests.support.inprocess import settings_for
from tests.support.tasks import TASKS


@pytest.mark.parametrize("learners", [1, pytest.param(2, marks=pytest.mark.long)])
@pytest.mark.exact
def test_a_learner_whose_ports_are_taken_as_it_restarts_is_found(local, tmp_path, monkeypatch, learners):
    task = (*TASKS["discrete"], "steps=512", "learner.shards=2")
    ports, killed, answers, start = [], [], [], Child.start

    def take_ports_and_start(child):
        while child.role == "learner" and ports:
            taken.enter_context(socket.create_server(("127.0.0.1", ports.pop())))
        start(child)

    def kill_the_learner_once(update):
        if killed and (listed := runs.services(tmp_path, "learner")[0])["pid"] != killed[0]:
            answers.append(get(listed["http"], "/healthz")[0])
        elif not killed and runs.services(tmp_path, "learner"):
            learner = psutil.Process(runs.services(tmp_path, "learner")[0]["pid"])
            connections = getattr(learner, "net_connections", None) or learner.connections
            ports.extend(own.laddr.port for own in connections() if own.status == psutil.CONN_LISTEN)
            killed.append(learner.pid)
            learner.kill()

    monkeypatch.setattr(Child, "start", take_ports_and_start)
    with contextlib.ExitStack() as taken:
        layout = {"learners": learners, "env_servers": 1, "progress": False}
        rollcast.train(config=settings_for(*task), out=tmp_path, callbacks=kill_the_learner_once, **layout)
    assert killed and not ports and set(answers) == {200}
    (reference := local(*task)).finish()
    assert runs.outcome(tmp_path) == runs.outcome(reference.out)

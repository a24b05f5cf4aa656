"""The learner's and the replicas' decisions, driven without sockets through a hostile network."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollcast_inference.engine import Batcher
from rollcast_learner.storage.provenance import Provenance
from rollcast_learner.workers.coordinator import Coordinator
from rollcast_proto import messages as m
from rollcast_proto.errors import ProtocolError
from rollcast_proto.exchange import Exchange
from rollcast_proto.schema import Column, PolicyOutputs, Schema
from rollcast_runtime.leases import SPEED_SECONDS, LeaseTable
from tests.support.inprocess import resolved, settings_for

LENGTH, HORIZONS, GROUPS = 2, 5, 3
BASE, SPEC = resolved(
    settings_for(
        "CartPole-v1",
        f"env.count={GROUPS}",
        "env.group_size=1",
        f"rollout.horizon={LENGTH}",
        f"steps={LENGTH * HORIZONS * GROUPS}",
    )
)
OUTPUTS = PolicyOutputs(columns={"actions": Column(dtype="float32", shape=(1,))})


def fragment(grant, rewards, horizon):
    schema = Schema(BASE, SPEC, OUTPUTS)
    columns = {name: np.zeros((LENGTH, 1, *own.shape), own.dtype) for name, own in schema.columns.items()}
    return m.Fragment(
        incarnation=grant.incarnation, group=grant.group, lease=grant.lease, horizon=horizon,
        frames=[np.zeros((LENGTH + 1, 1, 4), np.float32)], finals=[np.zeros((0, 4), np.float32)],
        columns=columns | {"rewards": np.array(rewards, float)[:, None], "active": ~columns["active"]},
        first_state=None, last_state=None, final_states=None,
        seeds=np.zeros(1, np.int64), ages=np.array([(horizon + 1) * LENGTH]),
    )  # fmt: skip


class World:
    """Model workers around the real coordinator and batcher. A step's reward is its number.

    Messages arrive in order, as on TCP. One is lost only with its connection, whose remains may
    still arrive late, and any that a worker has ever sent may arrive again.
    """

    def __init__(self, seed, lag, slots):
        self.chance, self.now, self.slots = random.Random(seed), 0.0, slots
        self.config = BASE.model_copy(update={"rollout": BASE.rollout.model_copy(update={"lag": lag})})
        self.history, self.remains, self.requests = [], [], []
        self.incarnation = self.peers = 0
        self.trained, self.saved = [], (0, [None] * GROUPS)
        self.workers = {}
        self.restart_learner()

    def restart_learner(self):
        version, points = self.saved
        del self.trained[version:]
        self.incarnation += 1
        self.learner = Coordinator(self.incarnation, self.config, Provenance(spec=SPEC), (1, 1), self.now)
        self.learner.begin(Schema(self.config, SPEC, OUTPUTS), self.versions(version), points, self.now)
        for peer in list(self.workers):
            self.drop(peer)

    def versions(self, newest):
        return {
            v: m.Weights(version=v, values=np.zeros(1, np.uint8))
            for v in range(max(0, newest - self.config.rollout.lag), newest + 1)
        }

    def join(self, kind):
        """`kind` is server, replica or both."""
        self.peers += 1
        worker = {
            "kind": kind,
            "in": [],
            "out": [],
            "groups": {},
            "loaded": [],
            "batcher": Batcher(self.slots, 1),
        }
        self.workers[str(self.peers).encode()] = worker
        worker["out"].append(
            m.ReplicaHello(name="", address=str(self.peers), cuda=False)
            if kind == "replica"
            else m.ServerHello(name="", own_inference=kind == "both")
        )

    def drop(self, peer):
        out = self.workers.pop(peer)["out"]
        self.remains += [(peer, message) for message in out if self.chance.random() < 0.5] + [(peer, None)]

    def deliver(self, peer, message):
        if message is None:
            return self.learner.lost(peer, self.now)
        try:
            self.learner.receive(peer, message, self.now)
        except ProtocolError as error:  # only a second report is out of place; all else is merely stale
            assert isinstance(message, m.Report) and self.learner.servers[peer].admitted, error
        if not isinstance(message, m.ServerHello | m.ReplicaHello):
            self.history.append((peer, message))

    def obey(self, worker, message):
        stamp = {"incarnation": message.incarnation}
        match message:
            case m.Inspect():
                worker["out"].append(m.Report(spec=SPEC, versions={}, **stamp))
            case m.Start():
                worker["out"].append(m.Ready(**stamp))
                worker["incarnation"] = message.incarnation
            case m.Weights():
                worker["loaded"] = [
                    v for v in worker["loaded"] if v >= message.version - self.config.rollout.lag
                ]
                worker["loaded"].append(message.version)
                worker["batcher"].discard_before(worker["loaded"][0])
                worker["out"].append(m.Loaded(version=message.version, **stamp))
            case m.Grant():
                replayed = message.point.rewards[:, 0].tolist() if message.point else []
                assert replayed == list(range(message.horizon * LENGTH))
                worker["groups"][message.group] = message, replayed
            case m.Revoke():
                assert worker["groups"].pop(message.group, (message,))[0].lease <= message.lease

    def ask(self, peer, worker):
        for grant, rewards in worker["groups"].values():
            if len(rewards) < LENGTH * HORIZONS:
                version = self.config.acting_version(len(rewards) // LENGTH)
                request = m.Request(
                    incarnation=grant.incarnation,
                    group=grant.group,
                    lease=grant.lease,
                    step=len(rewards),
                    version=version,
                    observations=[np.zeros((1, 4), np.float32)],
                )
                waiting = Exchange(request, [])
                waiting.peer = peer
                worker["batcher"].add(waiting) if worker["kind"] == "both" else self.requests.append(waiting)

    def receive_requests(self, worker):
        self.chance.shuffle(self.requests)
        for waiting in self.requests[:8]:
            if waiting.first.incarnation == worker.get("incarnation"):
                worker["batcher"].add(waiting)
        self.requests = self.requests[4:50]  # so some arrive twice, and some never

    def answer(self, worker):
        assert len(worker["batcher"].waiting) <= GROUPS
        batch = worker["batcher"].take(worker["loaded"])
        assert len({waiting.group % self.slots for waiting in batch}) == len(batch)
        assert len({waiting.version for waiting in batch}) <= 1
        for peer, request in ((waiting.peer, waiting.first) for waiting in batch):
            grant, rewards = self.workers.get(peer, {"groups": {}})["groups"].get(request.group, (None, None))
            if grant and (grant.lease, len(rewards)) == (request.lease, request.step):
                rewards.append(request.step)
                if len(rewards) % LENGTH == 0:
                    self.workers[peer]["out"].append(
                        fragment(grant, rewards[-LENGTH:], request.step // LENGTH)
                    )

    def work(self):
        self.now += 0.01
        self.learner.tick(self.now)
        if self.remains and self.chance.random() < 0.5:
            self.deliver(*self.remains.pop(0))
        for peer, worker in list(self.workers.items()):
            if worker["out"] and self.chance.random() < 0.6:
                self.deliver(peer, worker["out"].pop(0))
            if worker["in"] and self.chance.random() < 0.6:
                self.obey(worker, worker["in"].pop(0))
            self.receive_requests(worker) if worker["kind"] == "replica" else self.ask(peer, worker)
            self.answer(worker)
        rollouts = self.learner.rollouts
        assert rollouts.queued <= GROUPS * (self.config.rollout.lag + 1)
        if self.chance.random() < 0.5 and (fragments := rollouts.take()):
            self.trained.append([(f.group, f.columns["rewards"][:, 0].tolist()) for f in fragments])
            self.learner.publish(self.versions(len(self.trained)), self.now)
            if self.chance.random() < 0.5:
                self.saved = len(self.trained), rollouts.points
        for peer, message in self.learner.outbox:
            if peer in self.workers:
                self.workers[peer]["in"].append(message)
        self.learner.outbox.clear()

    def disturb(self, how):
        if how in ("server", "replica", "both"):
            self.join(how)
        elif how == "drop" and self.workers:
            self.drop(self.chance.choice(list(self.workers)))
        elif how == "repeat" and self.history:
            peer, message = self.chance.choice(self.history)
            # An old life's message may even come from a peer that the new one knows.
            stale = message.incarnation != self.incarnation and self.workers
            self.deliver(self.chance.choice(list(self.workers)) if stale else peer, message)
        elif how == "restart":
            self.restart_learner()
            self.join("server")
            self.join("replica")


DISTURBANCES = st.sampled_from(
    ["server", "server", "replica", "both", "drop", "drop", "repeat", "repeat", "repeat", "restart"]
)


@settings(max_examples=300)
@given(
    st.integers(0, 2**32),
    st.integers(0, 1),
    st.integers(1, 3),
    st.lists(st.tuples(st.integers(0, 12), DISTURBANCES), min_size=5, max_size=40),
)
def test_each_step_is_trained_on_once_and_the_run_ends(seed, lag, slots, story):
    world = World(seed, lag, slots)
    for calm, how in [(0, "server"), (0, "replica"), *story, (0, "server"), (0, "replica")]:
        for _ in range(calm):
            world.work()
        world.disturb(how)
    for _ in range(5000):
        if len(world.trained) < HORIZONS:
            world.work()
    expected = [
        [(g, list(range(k * LENGTH, (k + 1) * LENGTH))) for g in range(GROUPS)] for k in range(HORIZONS)
    ]
    assert world.trained == expected


def settle(table, now, seconds, pinned=frozenset()):
    """Plan, let every group reach a boundary, and count the groups that moved."""
    orders = table.plan(now, set(), pinned)
    for server, group in [
        (server, group) for server, holder in table.servers.items() for group in holder.groups
    ]:
        orders += table.finished(group, 100, seconds[server], now, movable=True)
    return sum(not order.grant for order in orders)


def loads(table):
    return [len(holder.groups) for holder in table.servers.values()]


def test_balance_moves_as_few_groups_as_it_must_and_then_rests():
    table, seconds = LeaseTable(8), {b"a": 1.0, b"b": 1.2, b"c": 0.9}
    for server, moves in [(b"a", 0), (b"b", 4), (b"c", 2)]:
        table.join(server, 0)
        assert settle(table, 0, seconds) == moves
    assert sorted(loads(table)) == [2, 3, 3] and settle(table, 100, seconds) == 0


def test_a_slow_server_gets_fewer_groups_and_pinned_groups_stay():
    table, seconds = LeaseTable(8), {b"fast": 1.0, b"slow": 3.0}
    for server in seconds:
        table.join(server, 0)
    settle(table, 0, seconds)
    assert settle(table, SPEED_SECONDS, seconds, pinned=set(range(8))) == 0
    assert settle(table, SPEED_SECONDS, seconds) == 2 and loads(table) == [6, 2]


def test_only_a_server_that_owes_work_can_stall():
    table = LeaseTable(1)
    for server in (b"holder", b"spare"):
        table.join(server, 0)
    table.plan(0, set(), set())
    assert table.stalled(set(), 100, 10) == []
    assert table.stalled({0}, 111, 10) == [b"holder"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"files": {"a.py": "other"}}, "copy of the env's code"),
        ({"spec": resolved(settings_for("Acrobot-v1"))[1]}, "spaces differ"),
    ],
)
def test_a_server_with_another_env_is_turned_away(change, words):
    learner = Coordinator(1, BASE, Provenance(spec=SPEC, files={"a.py": "ours"}), (1, 1), 0)
    learner.receive(b"x", m.ServerHello(name="x"), 0)
    learner.receive(b"x", m.Report(**{"incarnation": 1, "spec": SPEC, "versions": {}, **change}), 0)
    assert words in learner.outbox[-1][1].reason and not learner.servers


def test_a_mixed_fleet_is_allowed_but_not_exact():
    learner = Coordinator(1, BASE, Provenance(spec=SPEC), (1, 1), 0)
    learner.begin(
        Schema(BASE, SPEC, OUTPUTS), {0: m.Weights(version=0, values=np.zeros(1))}, [None] * GROUPS, 0
    )
    for peer in (b"avx2", b"avx512"):
        learner.receive(peer, m.ReplicaHello(name="", address="", cuda=False), 0)
        learner.receive(peer, m.Ready(incarnation=1, probe=peer.decode()), 0)
    assert sum(isinstance(message, m.Weights) for _, message in learner.outbox) == 2
    assert "different bits" in learner.provenance.inexact[0]


def test_a_server_with_no_replica_gives_its_groups_to_one_that_has_its_own():
    world = World(0, 0, 1)
    world.join("server")
    world.join("replica")
    while not world.workers[b"1"]["groups"]:
        world.work()
    world.drop(b"2")
    world.join("both")
    for _ in range(5000):
        world.work()
    assert len(world.trained) == HORIZONS and not world.workers[b"1"]["groups"]


def test_workers_get_only_the_settings_that_they_need_and_that_are_set():
    settings = m.worker_settings(BASE)
    assert "ppo" not in settings and "policy" not in settings and "vector" not in settings["env"]
    assert m.Inspect(settings=settings, probe=False).read_config().env == BASE.env

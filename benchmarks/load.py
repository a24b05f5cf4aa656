"""One process that speaks the protocol as 1,000 env servers, against a real learner and a real replica.

python -m benchmarks.load [SERVERS]

Each pretends to hold a group of 8 Ant-sized envs that take no time to step, so the services run flat out.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import zmq
from prometheus_client import CollectorRegistry

from benchmarks import runs
from rollcast_proto import messages as m
from rollcast_proto.exchange import OutputTables
from rollcast_proto.spaces import EnvSpec, Part
from rollcast_runtime.address import Address
from rollcast_runtime.files import read_json
from rollcast_runtime.inbox import Inbox
from rollcast_runtime.machine import tune_process
from rollcast_runtime.sockets import Closed, Connected, Dealer, Network, Received, Security

ENVS, HORIZON, UPDATES, WIDTH, ACTIONS = 8, 32, 10, 105, 8
SPEC = EnvSpec(
    family="other",
    observation=[Part(kind="vector", shape=(WIDTH,), dtype="float32")],
    action=[Part(kind="vector", shape=(ACTIONS,), dtype="float32", low=(-1,) * ACTIONS, high=(1,) * ACTIONS)],
)
FRAMES = np.random.default_rng(0).standard_normal((HORIZON + 1, ENVS, WIDTH), np.float32)


class Pretender:
    def __init__(self, network: Network, learner: Address, owners: dict, latencies: list[float]) -> None:
        self.network, self.owners, self.latencies = network, owners, latencies
        self.learner, self.replica = Dealer(network, learner), None
        self.replies: list[m.Reply] = []
        self.finished = False
        owners[self.learner] = self

    def handle(self, event: Received | Connected | Closed) -> None:
        if isinstance(event, Closed):
            assert self.finished or event.socket is self.replica, event.reason
        elif isinstance(event, Connected):
            self.learner.send(
                m.ServerHello(name="load") if event.socket is self.learner else m.Ready(**self.stamp)
            )
        elif isinstance(message := event.message, m.Reply):
            self.step(message)
        elif isinstance(message, m.Inspect):
            self.stamp = {"incarnation": message.incarnation}
            self.learner.send(m.Report(spec=SPEC, versions={}, **self.stamp))
        elif isinstance(message, m.Start):
            self.tables = OutputTables(message.outputs)
        elif isinstance(message, m.Replicas) and message.addresses and self.replica is None:
            self.replica = Dealer(self.network, Address.parse(message.addresses[0]))
            self.owners[self.replica] = self
        elif isinstance(message, m.Grant):
            self.lease = {"group": message.group, "lease": message.lease, **self.stamp}
            self.ask(0)
        elif isinstance(message, m.Finish):
            self.finished = True

    def ask(self, step: int) -> None:
        self.asked = time.perf_counter()
        self.replica.send(
            m.Request(step=step, version=step // HORIZON, observations=[FRAMES[0]], **self.lease)
        )

    def step(self, reply: m.Reply) -> None:
        assert reply.step % HORIZON == len(self.replies), "a reply was lost or repeated"
        if self.replies:  # a horizon's first request also waits for the update
            self.latencies.append(time.perf_counter() - self.asked)
        self.replies.append(reply)
        if len(self.replies) == HORIZON:
            columns = self.tables.read([np.stack([own.outputs[0] for own in self.replies])])
            columns["rewards"], columns["active"] = np.ones((HORIZON, ENVS)), np.ones((HORIZON, ENVS), bool)
            columns["ends"] = np.zeros((HORIZON, ENVS), np.uint8)
            self.replies = []
            fragment = m.Fragment(
                horizon=reply.step // HORIZON, frames=[FRAMES], finals=[FRAMES[0, :0]], columns=columns, **self.lease,
                first_state=None, last_state=None, final_states=None,
                seeds=np.zeros(ENVS, np.int64), ages=np.full(ENVS, reply.step + 1),
            )  # fmt: skip
            self.learner.send(fragment)
        if reply.step + 1 < HORIZON * UPDATES:
            self.ask(reply.step + 1)


def cpu(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def generate(
    address: Address, count: int, learner: psutil.Process, replica: psutil.Process, out: Path
) -> None:
    inbox, owners, latencies = Inbox(), {}, []
    network = Network(inbox, Security(), 60.0, CollectorRegistry())
    network.context.set(zmq.MAX_SOCKETS, 8 * count)
    fleet, start = [Pretender(network, address, owners, latencies) for _ in range(count)], None
    while not all(server.finished for server in fleet):
        for event in inbox.receive():
            if isinstance(event, Received | Connected | Closed):
                owners[event.socket].handle(event)
        if latencies and start is None:
            start = cpu(learner), cpu(replica)
        if len(latencies) == count * (HORIZON - 1) * UPDATES and replica:
            replica_cpu, replica = cpu(replica) - start[1], None
    learner_cpu, rows = cpu(learner) - start[0], runs.rows(out / "progress.csv")
    network.close()
    training = sum(float(row["training_seconds"]) for row in rows)
    acting = sum(latencies) / count * HORIZON / (HORIZON - 1)
    requests = count * HORIZON * UPDATES
    megabytes = count * UPDATES * (FRAMES.nbytes + HORIZON * ENVS * (4 * ACTIONS + 17)) / 1e6
    assert int(rows[-1]["steps"]) == requests * ENVS
    print(f"{count} servers, {requests:,} requests, {requests * ENVS:,} steps trained on, none lost")
    print(
        f"replica: {requests / acting:,.0f} requests/s, {requests / replica_cpu:,.0f} per second of its CPU"
    )
    print(
        f"latency: median {np.median(latencies) * 1000:.0f} ms, 99th percentile {np.quantile(latencies, 0.99) * 1000:.0f} ms"
    )
    print(
        f"learner: intake {megabytes / acting:.0f} MB/s, {megabytes / (learner_cpu - training):.0f} MB per second of its CPU"
    )
    print(f"learner: training {requests * ENVS / training:,.0f} steps/s")


def main() -> None:
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    tune_process()
    settings = [
        f"env.count={count * ENVS}",
        f"env.group_size={ENVS}",
        f"rollout.horizon={HORIZON}",
        "ppo.epochs=4",
        "learner.threads=1",  # so that training's seconds are those of its CPU, and the rest is intake
    ]
    settings += [f"steps={count * ENVS * HORIZON * UPDATES}", f"ppo.minibatch={min(4096, count * ENVS)}"]
    with tempfile.TemporaryDirectory() as out, runs.reserved_port() as address:
        flags = ["--out", out, "--bind", address, "--expect-env-servers", count, "--linger", 10]
        services = [
            runs.start("learner", "load", *flags, *runs.sets(*settings)),
            runs.start("inference", "--learner", address),
        ]
        try:
            runs.wait_for(lambda: (read_json(Path(out, "status.json")) or {}).get("replicas"), "the services")
            generate(address, count, *(psutil.Process(service.pid) for service in services), Path(out))
            assert read_json(Path(out, "summary.json"))["recoveries"] == 0
        finally:
            for service in services:
                service.kill()


if __name__ == "__main__":
    main()

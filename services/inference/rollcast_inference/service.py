"""A replica's loop."""

import time

import structlog
import torch
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from rollcast_inference.batching import Batcher, Waiting
from rollcast_inference.engine import Engine
from rollcast_policy.devices import choose_device
from rollcast_proto import messages as m
from rollcast_proto.checks import Checks
from rollcast_proto.errors import ProtocolError
from rollcast_runtime.address import Address, host_towards
from rollcast_runtime.health import LATENCY_BUCKETS
from rollcast_runtime.inbox import Stop, Tick
from rollcast_runtime.link import Exit, Rejoin, obey, stay_joined
from rollcast_runtime.service import Service, ServiceOptions, run_service
from rollcast_runtime.sockets import Closed, Dealer, Received, Router

log = structlog.get_logger()


class ReplicaMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.steps = Counter("rollcast_inference_steps", "Actions returned.", registry=registry)
        self.version = Gauge("rollcast_version", "The newest version of the weights.", registry=registry)
        self.queue = Gauge("rollcast_queue_depth", "Requests waiting for a version.", registry=registry)
        self.batch_size = Histogram(
            "rollcast_batch_size",
            "Envs per forward pass.",
            buckets=[4**n for n in range(8)],
            registry=registry,
        )
        self.seconds = Histogram(
            "rollcast_inference_seconds",
            "Time from a batch's oldest request, or from its version, to its replies.",
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )


def serve(
    options: ServiceOptions,
    learner: Address,
    *,
    bind: Address | None,
    advertise: Address | None,
    device: str,
    patience: float | None,
) -> int:
    """Run a replica until its run ends."""
    chosen = choose_device(device)
    torch.set_num_threads(1)  # the number of threads changes the bits; more replicas use more cores

    async def main(service: Service) -> int:
        metrics = ReplicaMetrics(service.registry)
        fixed = Router(service.network, bind) if bind else None

        async def stay(dealer: Dealer) -> None:
            own_host = host_towards(dealer.address)
            router = fixed or Router(service.network, Address(own_host, 0))
            address = advertise or router.address
            if address.wildcard and not dealer.address.loopback:
                address = Address(own_host, address.port)
            try:
                await Stay(service, dealer, router, chosen, metrics).run(address)
            finally:
                if router is not fixed:
                    router.close()

        return await stay_joined(service, learner, patience, stay)

    return run_service(options, main)


class Stay:
    """All that a replica knows for as long as one connection to the learner lasts."""

    def __init__(
        self, service: Service, learner: Dealer, router: Router, device: torch.device, metrics: ReplicaMetrics
    ) -> None:
        self._service, self._learner, self._router = service, learner, router
        self._device, self._metrics = device, metrics
        self._incarnation = 0
        self._engine: Engine | None = None
        self._loaded_at = 0.0

    async def run(self, address: Address) -> None:
        service = self._service
        service.health.wait_for("the learner to start the run")
        self._learner.send(
            m.ReplicaHello(name=service.name, address=str(address), cuda=self._device.type == "cuda")
        )
        while True:
            for event in await service.inbox.receive():
                try:
                    self._handle(event)
                except ProtocolError as error:
                    service.network.drop("malformed", error)
            if self._engine is not None:
                self._answer(self._engine)

    def _handle(self, event: object) -> None:
        if isinstance(event, Received):
            if event.socket is self._learner:
                self._follow(event.message)
            else:
                self._queue(event.peer, event.message)
        elif isinstance(event, Tick):
            self._service.health.remind()
            self._metrics.queue.set(len(self._batcher) if self._engine else 0)
        elif isinstance(event, Closed) and event.socket is self._learner:
            raise Rejoin(event.reason)
        elif isinstance(event, Stop):  # env servers put their open requests to another replica
            self._learner.send(m.Leave(incarnation=self._incarnation))
            raise Exit(128 + event.signal)

    def _follow(self, message: m.Message) -> None:
        obey(message)
        if isinstance(message, m.Start) and self._engine is None:
            self._incarnation = message.incarnation
            self._checks = Checks(message.config, message.spec, message.state_size)
            self._batcher = Batcher(message.config.inference.slots)
            self._engine = Engine(message, self._device)
            self._learner.send(m.Ready(incarnation=self._incarnation, probe=self._engine.probe()))
            self._service.health.wait_for("weights from the learner")
        elif isinstance(message, m.Weights) and self._engine is not None:
            self._engine.load(message)
            self._batcher.discard_before(min(self._engine.versions))
            self._learner.send(m.Loaded(incarnation=self._incarnation, version=message.version))
            self._loaded_at = time.monotonic()
            self._metrics.version.set(message.version)
            self._service.health.wait_for(None)
        else:
            raise ProtocolError(f"{type(message).__name__} is out of place here")

    def _queue(self, peer: bytes, message: m.Message) -> None:
        if not isinstance(message, m.Request):
            raise ProtocolError(f"a replica takes requests, not {type(message).__name__}")
        if self._engine is None or message.incarnation != self._incarnation:
            return self._service.network.drop("stale")
        self._checks.request(message)
        if not self._batcher.add(Waiting(peer, message, time.monotonic())):
            self._service.network.drop("stale")

    def _answer(self, engine: Engine) -> None:
        for answers in engine.drain(self._batcher):
            rows = 0
            for waiting, reply in answers:
                self._router.send(waiting.peer, reply)
                rows += len(reply.values)
            self._metrics.steps.inc(rows)
            self._metrics.batch_size.observe(rows)
            self._metrics.seconds.observe(time.monotonic() - max(answers[0][0].arrived, self._loaded_at))

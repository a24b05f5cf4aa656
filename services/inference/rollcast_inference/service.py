"""A replica's loop."""

import contextlib
import time

import structlog
import torch

from rollcast_inference.replica import Replica
from rollcast_policy.devices import choose_device
from rollcast_proto import messages as m
from rollcast_proto.checks import Checks
from rollcast_proto.errors import ProtocolError, RollcastError
from rollcast_proto.exchange import Exchange
from rollcast_runtime.address import Address, host_towards
from rollcast_runtime.crashes import BUILD_SECONDS, PASS_TIMEOUTS, FlightRecord
from rollcast_runtime.inbox import Stop, Tick
from rollcast_runtime.service import (
    Exit,
    Lifetime,
    Rejoin,
    Service,
    ServiceOptions,
    obey,
    run_service,
    stay_joined,
    telling_if_unfit,
)
from rollcast_runtime.sockets import Closed, Dealer, Received, Router
from rollcast_runtime.source_files import source_files
from rollcast_runtime.system import leave_pid_1

log = structlog.get_logger()

_BURST_SECONDS = 0.002
"""While more work waits, replies are held this long, since waking ZeroMQ's thread for each costs more."""


def serve(
    options: ServiceOptions,
    learner: Address,
    *,
    bind: Address | None,
    advertise: Address | None,
    device: str,
    lifetime: Lifetime,
) -> int:
    """Run a replica until its run ends."""
    leave_pid_1()
    chosen = choose_device(device)

    def main(service: Service) -> int:
        replica = Replica(service.registry, chosen)
        fixed = Router(service.network, bind) if bind else None

        def stay(dealer: Dealer) -> None:
            own_host = host_towards(dealer.address)
            router = fixed or Router(service.network, Address(own_host, 0))
            address = advertise or router.address
            if address.wildcard and not dealer.address.loopback:
                address = Address(own_host, address.port)
            try:
                ReplicaSession(service, dealer, router, chosen, replica, record).run(address)
            finally:
                if router is not fixed:
                    router.close()

        return stay_joined(service, learner, lifetime, stay)

    with contextlib.closing(FlightRecord(leads_family=False)) as record:
        return run_service(options, main)


class ReplicaSession:
    """All that a replica knows for as long as one connection to the learner lasts."""

    def __init__(
        self,
        service: Service,
        learner: Dealer,
        router: Router,
        device: torch.device,
        replica: Replica,
        record: FlightRecord,
    ) -> None:
        self._service = service
        self._learner = learner
        self._router = router
        self._device = device
        self._replica = replica
        self._record = record
        self._incarnation = 0
        self._checks: Checks | None = None  # until the run starts

    def run(self, address: Address) -> None:
        service = self._service
        service.health.wait_for("the learner to start the run")
        self._learner.send(
            m.ReplicaHello(name=service.name, address=str(address), cuda=self._device.type == "cuda")
        )
        while True:
            for event in service.inbox.receive():
                try:
                    self._handle(event)
                except ProtocolError as error:
                    service.network.drop("malformed", error)
            if self._checks is not None:
                self._answer()

    def _answer(self) -> None:
        """If a pass hangs, the watchdog ends this process, so that it leaves the run and can be restarted."""
        limit = self._service.network.timeout * PASS_TIMEOUTS
        self._record.enter_network(limit)
        answered: list[Exchange] = []
        due = time.perf_counter() + _BURST_SECONDS
        try:
            while batch := self._replica.answered():
                answered += batch
                if time.perf_counter() > due:
                    self._reply(answered)
                    due = time.perf_counter() + _BURST_SECONDS
                self._record.enter_network(limit)
        except RollcastError as error:  # the network's own, with which the learner ends the run
            self._learner.send(m.Failure(incarnation=self._incarnation, reason=str(error), usage=False))
        self._reply(answered)
        self._record.leave()

    def _reply(self, answered: list[Exchange]) -> None:
        self._router.send_each([(exchange.peer, exchange.reply()) for exchange in answered])
        answered.clear()

    def _handle(self, event: object) -> None:
        if isinstance(event, Received):
            if event.socket is self._learner:
                self._follow(event.message)
            else:
                self._queue(event.peer, event.message)
        elif isinstance(event, Tick):
            self._service.health.remind()
        elif isinstance(event, Closed) and event.socket is self._learner:
            raise Rejoin(event.reason)
        elif isinstance(event, Stop):  # env servers put their open requests to another replica
            self._learner.send(m.Leave(incarnation=self._incarnation))
            raise Exit(128 + event.signal)

    def _follow(self, message: m.Message) -> None:
        obey(message)
        if isinstance(message, m.Start) and self._checks is None:
            self._incarnation = message.incarnation
            self._record.enter_network(BUILD_SECONDS)
            with telling_if_unfit(self._learner, self._incarnation):
                probe = self._replica.begin(message)
            self._record.leave()
            self._checks = Checks(message.read_schema())
            self._learner.send(
                m.Ready(incarnation=self._incarnation, probe=probe, files=source_files.hashes())
            )
            self._service.health.wait_for("weights from the learner")
        elif isinstance(message, m.Weights) and self._checks is not None:
            self._replica.load(message)
            self._learner.send(m.Loaded(incarnation=self._incarnation, version=message.version))
            self._service.health.wait_for(None)
        else:
            raise ProtocolError(f"{type(message).__name__} is out of place here")

    def _queue(self, peer: bytes, message: m.Message) -> None:
        if not isinstance(message, m.Request):
            raise ProtocolError(f"a replica takes requests, not {type(message).__name__}")
        if self._checks is None or message.incarnation != self._incarnation:
            return self._service.network.drop("stale")
        self._checks.request(message)
        exchange = self._replica.exchange_for(message)
        exchange.peer = peer
        exchange.asked = time.perf_counter()
        if not self._replica.ask(exchange):
            self._service.network.drop("stale")

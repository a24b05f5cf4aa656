"""The env server's loop."""

import contextlib
import time
from collections.abc import Callable

import structlog

from rollcast_env_server.build import Env
from rollcast_env_server.crashes import FlightRecord, collect_blame
from rollcast_env_server.hosted import HostedEnvs
from rollcast_env_server.inspection import inspect_env
from rollcast_env_server.metrics import ServerMetrics
from rollcast_env_server.replicas import ReplicaPool
from rollcast_env_server.stepper import BUILD_SECONDS, Stepper
from rollcast_proto import messages as m
from rollcast_proto.errors import ProtocolError, RollcastError, UsageError
from rollcast_runtime.address import Address
from rollcast_runtime.inbox import Stop, Tick
from rollcast_runtime.link import Exit, Rejoin, obey, stay_joined
from rollcast_runtime.service import Service, ServiceOptions, run_service
from rollcast_runtime.sockets import Closed, Connected, Dealer, Received

log = structlog.get_logger()

DRAIN_SECONDS = 8.0
"""After SIGTERM, how long a server goes on to finish its horizon: less than Docker's 10 s of grace."""
_PULSE_SECONDS = 1.0


def serve(
    options: ServiceOptions,
    learner: Address,
    patience: float | None = None,
    factory: Callable[..., Env] | None = None,
    supervised: bool = False,
) -> int:
    """Run an env server until its run ends. A `factory` stands in for the env id of a `Host` message.

    A `supervised` server has a process group to itself.
    """

    async def main(service: Service) -> int:
        metrics = ServerMetrics(service.registry)
        with contextlib.closing(FlightRecord(supervised)) as record:
            return await stay_joined(
                service,
                learner,
                patience,
                lambda dealer: Stay(service, dealer, record, metrics, factory).run(),
            )

    return run_service(options, main)


class Stay:
    """All that a server knows for as long as one connection to the learner lasts."""

    def __init__(
        self,
        service: Service,
        learner: Dealer,
        record: FlightRecord,
        metrics: ServerMetrics,
        factory: Callable[..., Env] | None,
    ) -> None:
        self._service, self._learner, self._record = service, learner, record
        self._metrics, self._factory = metrics, factory
        self._replicas = ReplicaPool(service.network, learner.address)
        self._incarnation = 0
        self._stepper: Stepper | None = None
        self._hosted: HostedEnvs | None = None
        self._ready = False
        self._pulsed = time.monotonic()
        self._stop: tuple[int, float] | None = None

    async def run(self) -> None:
        self._learner.send(m.ServerHello(name=self._service.name))
        try:
            while True:
                stepper = self._stepper
                for event in await self._service.inbox.receive(wait=not (stepper and stepper.preparing)):
                    self._handle(event)
                if stepper and stepper.preparing:
                    self._guarded(stepper.prepare)
                if self._stop is not None:
                    self._leave_if_drained(*self._stop)
        finally:
            self._replicas.close()
            if holder := self._stepper or self._hosted:
                holder.close()
            self._metrics.groups.set(0)

    def _handle(self, event: object) -> None:
        if isinstance(event, Received):
            try:
                self._receive(event)
            except ProtocolError as error:
                self._service.network.drop("malformed", error)
        elif isinstance(event, Tick):
            self._tick()
        elif isinstance(event, Connected):
            self._replicas.reached(event.socket)
            self._tell_readiness()
        elif isinstance(event, Closed):
            if event.socket is not self._learner:
                self._replicas.lost(event.socket, event.reason)
            elif self._stop is not None:
                raise Exit(128 + self._stop[0])
            else:
                raise Rejoin(event.reason)
        elif isinstance(event, Stop) and self._stop is None:
            self._stop = event.signal, time.monotonic() + DRAIN_SECONDS
            if self._stepper:
                self._stepper.draining = True

    def _receive(self, event: Received) -> None:
        message, stepper = event.message, self._stepper
        if event.socket is self._learner:
            self._follow(message)
        elif not isinstance(message, m.Reply):
            raise ProtocolError(f"a replica may not send {type(message).__name__}")
        elif not (
            stepper and message.incarnation == self._incarnation and self._guarded(stepper.act, message)
        ):
            self._service.network.drop("stale")
        if stepper and time.monotonic() - self._pulsed > _PULSE_SECONDS:
            self._pulse(stepper)

    def _follow(self, message: m.Message) -> None:
        obey(message)
        match message:
            case m.Call() if self._hosted:
                self._learner.send(self._hosted.call(message))
            case m.Inspect():
                self._incarnation = message.incarnation
                self._record.joined(message.incarnation)
                for blame in collect_blame(message.incarnation):
                    self._learner.send(blame)
                self._guarded(self._inspect, message)
            case m.Start() if self._stepper is None:
                self._stepper = Stepper(message, self._learner, self._replicas, self._record, self._metrics)
            case m.Replicas():
                self._replicas.set_addresses(message.addresses)
            case m.Grant() if self._stepper:
                self._stepper.grant(message)
            case m.Revoke() if self._stepper:
                self._stepper.revoke(message)
            case m.Host() if self._hosted is None:
                self._hosted = HostedEnvs(self._metrics)
                self._learner.send(self._hosted.start(message, self._factory))
                self._tell_readiness()
            case _:
                raise ProtocolError(f"{type(message).__name__} is out of place here")

    def _inspect(self, message: m.Inspect) -> None:
        timeout = message.env.step_timeout
        self._record.enter(-1, 0, max(BUILD_SECONDS, timeout))
        report = inspect_env(
            message.env, message.atari, probe=message.probe, beat=lambda: self._record.enter(-1, 0, timeout)
        )
        self._record.leave()
        report.incarnation = self._incarnation
        self._learner.send(report)

    def _guarded(self, work: Callable[..., object], *arguments: object) -> object:
        """Run env code. If it cannot go on, tell the learner, which ends the run or turns us away."""
        try:
            return work(*arguments)
        except RollcastError as error:
            self._record.leave()
            usage = isinstance(error, UsageError)
            self._learner.send(m.Failure(incarnation=self._incarnation, reason=str(error), usage=usage))
            if self._stepper:
                self._stepper.close()
            return True

    def _pulse(self, stepper: Stepper) -> None:
        self._pulsed = time.monotonic()
        self._learner.send(m.Pulse(incarnation=self._incarnation, work=stepper.work))

    def _tick(self) -> None:
        self._replicas.tick()
        self._tell_readiness()
        self._service.health.remind()
        if self._stepper:
            self._metrics.groups.set(len(self._stepper.groups))
            self._metrics.open_requests.set(len(self._replicas.open))
            if time.monotonic() - self._pulsed > _PULSE_SECONDS:
                self._pulse(self._stepper)
        if self._ready and self._replicas.unreachable_seconds > self._service.network.timeout:
            raise Rejoin(
                f"no replica can be reached, so others must take the groups ({self._replicas.problem})"
            )

    def _tell_readiness(self) -> None:
        replicas, health = self._replicas, self._service.health
        if self._stop is not None:
            health.wait_for("the end of its horizon, to leave")
        elif self._hosted or replicas.connected:
            health.wait_for(None)
        elif replicas.listed:
            health.wait_for(f"a replica that it can reach; check their --advertise ({replicas.problem})")
        else:
            health.wait_for("an inference replica" if self._stepper else "the learner to start the run")
        if replicas.connected and self._stepper and not self._ready:
            self._ready = True
            self._learner.send(m.Ready(incarnation=self._incarnation))

    def _leave_if_drained(self, signal: int, deadline: float) -> None:
        finishing = self._stepper and self._stepper.mid_horizon and self._replicas.connected
        if not finishing or time.monotonic() > deadline:
            self._learner.send(m.Leave(incarnation=self._incarnation))
            raise Exit(128 + signal)

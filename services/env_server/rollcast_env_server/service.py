"""The env server's loop."""

import contextlib
import math
import time
from collections.abc import Callable

import structlog

from rollcast_env_server.factory.build import Env
from rollcast_env_server.factory.exclusive import keeping_exclusive_envs
from rollcast_env_server.hosted.envs import HostedEnvs
from rollcast_env_server.inspection.report import inspect_env
from rollcast_env_server.metrics import ServerMetrics
from rollcast_env_server.replicas import OwnInference, OwnInferenceMaker, ReplicaPool
from rollcast_env_server.stepper import Stepper
from rollcast_proto import messages as m
from rollcast_proto.config import Config
from rollcast_proto.errors import NoSuchAttribute, ProtocolError, RollcastError, UsageError
from rollcast_runtime.address import Address
from rollcast_runtime.crashes import BUILD_SECONDS, FlightRecord, collect_crashes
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
from rollcast_runtime.sockets import Closed, Connected, Dealer, Received
from rollcast_runtime.source_files import source_files
from rollcast_runtime.system import leave_pid_1
from rollcast_runtime.watchdog import INSPECTION

log = structlog.get_logger()

DRAIN_SECONDS = 8.0
"""After SIGTERM, how long a server goes on to finish its horizon: less than Docker's 10 s of grace."""
_HEARTBEAT_SECONDS = 1.0


def serve(
    options: ServiceOptions,
    learner: Address,
    lifetime: Lifetime | None = None,
    factory: Callable[..., Env] | None = None,
    supervised: bool = False,
    own_inference: OwnInferenceMaker | None = None,
) -> int:
    """Run an env server until its run ends. A `factory` stands in for the env id of a `Host` message.

    A `supervised` server leads a `system.Family`. With `own_inference` it hosts its own replica.
    """

    def main(service: Service) -> int:
        metrics = ServerMetrics(service.registry)
        own = own_inference(service.registry) if own_inference else None
        with contextlib.closing(FlightRecord(supervised)) as record, keeping_exclusive_envs():
            return stay_joined(
                service,
                learner,
                lifetime or Lifetime(),
                lambda dealer: ServerSession(service, dealer, record, metrics, factory, own).run(),
            )

    leave_pid_1()
    return run_service(options, main)


class ServerSession:
    """An env server's state and event loop for one connection to the learner."""

    def __init__(
        self,
        service: Service,
        learner: Dealer,
        record: FlightRecord,
        metrics: ServerMetrics,
        factory: Callable[..., Env] | None,
        own: OwnInference | None,
    ) -> None:
        self._service = service
        self._learner = learner
        self._record = record
        self._metrics = metrics
        self._factory = factory
        self._own = own
        self._gpu = own.device if own and own.device.type == "cuda" else None
        self._simulates_on_gpu = False
        self._replicas = ReplicaPool(service.network, learner.address)
        self._incarnation = 0
        self._stepper: Stepper | None = None
        self._hosted: HostedEnvs | None = None
        self._ready = False
        self._last_heartbeat = time.monotonic()
        self._stop: tuple[int, float] | None = None

    def run(self) -> None:
        own = self._own is not None
        self._learner.send(m.ServerHello(name=self._service.name, own_inference=own, cuda=bool(self._gpu)))
        try:
            busy = False
            while True:
                for event in self._service.inbox.receive(0 if busy else math.inf):
                    self._handle(event)
                busy = self._stepper is not None and self._advance(self._stepper)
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
            self._report_readiness()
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
            self._handle_learner(message)
        elif not isinstance(message, m.Reply):
            raise ProtocolError(f"a replica may not send {type(message).__name__}")
        elif not (
            stepper
            and message.incarnation == self._incarnation
            and self._replicas.receive(message, stepper.checks)
        ):
            self._service.network.drop("stale")

    def _advance(self, stepper: Stepper) -> bool:
        busy = bool(self._guarded(stepper.advance))
        if time.monotonic() - self._last_heartbeat > _HEARTBEAT_SECONDS:
            self._last_heartbeat = time.monotonic()
            self._learner.send(m.Heartbeat(incarnation=self._incarnation, work=stepper.work))
        return busy

    def _handle_learner(self, message: m.Message) -> None:
        obey(message)
        match message:
            case m.Call() if self._hosted:
                self._learner.send(self._hosted.call(message))
            case m.Inspect():
                self._incarnation = message.incarnation
                self._record.joined(message.incarnation)
                for crash in collect_crashes(message.incarnation):
                    self._learner.send(crash)
                with telling_if_unfit(self._learner, self._incarnation):
                    config = message.read_config()
                self._guarded(self._inspect, config, message.probe)
            case m.Start() if self._stepper is None:
                with telling_if_unfit(self._learner, self._incarnation):
                    self._start(message)
            case m.Weights() if self._own and self._stepper:
                self._own.load(message)
                self._learner.send(m.Loaded(incarnation=self._incarnation, version=message.version))
            case m.Replicas():
                self._replicas.set_addresses(message.addresses)
            case m.Grant() if self._stepper:
                self._stepper.grant(message)
            case m.Revoke() if self._stepper:
                self._stepper.revoke(message)
            case m.Host() if self._hosted is None:
                self._hosted = HostedEnvs(self._metrics)
                self._learner.send(self._hosted.start(message, self._factory))
                self._report_readiness()
            case _:
                raise ProtocolError(f"{type(message).__name__} is out of place here")

    def _start(self, start: m.Start) -> None:
        inference = self._own or self._replicas
        shared = self._gpu if self._simulates_on_gpu else None
        self._stepper = Stepper(start, self._learner, inference, self._record, self._metrics, shared)
        if self._own:
            self._record.enter_network(BUILD_SECONDS)
            probe = self._own.begin(start)
            self._record.leave()
            files = source_files.hashes()
            self._learner.send(m.Ready(incarnation=self._incarnation, probe=probe, files=files))
            self._report_readiness()

    def _inspect(self, config: Config, probe: bool) -> None:
        def beat(building: bool) -> None:
            self._record.enter(INSPECTION, 0, max(BUILD_SECONDS * building, config.env.step_timeout))

        if edited := source_files.edited():
            log.warning("this server still runs the old code; restart it to take the edits", files=edited)
        report = inspect_env(config.env, config.atari, probe=probe, beat=beat)
        self._record.leave()
        self._simulates_on_gpu = report.on_gpu
        report.incarnation = self._incarnation
        self._learner.send(report)

    def _guarded(self, work: Callable[..., object], *arguments: object) -> object:
        """Run env code. Report a fatal error to the learner, which ends the run or rejects this server."""
        try:
            return work(*arguments)
        except RollcastError as error:
            self._record.leave()
            usage = isinstance(error, UsageError)
            names = error.names if isinstance(error, NoSuchAttribute) else []
            self._learner.send(
                m.Failure(incarnation=self._incarnation, reason=str(error), usage=usage, attributes=names)
            )
            if self._stepper:
                self._stepper.close()
            return None

    def _tick(self) -> None:
        self._replicas.tick()
        self._report_readiness()
        self._service.health.remind()
        if self._stepper:
            self._metrics.groups.set(len(self._stepper.groups))
            self._metrics.open_requests.set(len(self._stepper.asked))
        if self._ready and self._replicas.unreachable_seconds > self._service.network.timeout:
            problem = self._replicas.problem
            raise Rejoin(f"no replica can be reached, so other servers must take the groups ({problem})")

    @property
    def _can_act(self) -> bool:
        return bool(self._stepper if self._own else self._replicas.connected)

    def _report_readiness(self) -> None:
        replicas, health = self._replicas, self._service.health
        if self._stop is not None:
            health.wait_for("the end of its horizon, to leave")
        elif self._hosted or self._can_act:
            health.wait_for(None)
        elif replicas.listed:
            health.wait_for(f"a replica that it can reach; check their --advertise ({replicas.problem})")
        else:
            health.wait_for("an inference replica" if self._stepper else "the learner to start the run")
        if replicas.connected and self._stepper and not self._ready:
            self._ready = True
            self._learner.send(m.Ready(incarnation=self._incarnation))

    def _leave_if_drained(self, signal: int, deadline: float) -> None:
        finishing = self._stepper and self._stepper.mid_horizon and self._can_act
        if not finishing or time.monotonic() > deadline:
            self._learner.send(m.Leave(incarnation=self._incarnation))
            raise Exit(128 + signal)

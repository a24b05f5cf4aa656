"""What all services share: the inbox, signal handling, health, and a worker's connection to the learner."""

import contextlib
import gc
import os
import signal
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import structlog
from prometheus_client import CollectorRegistry, ProcessCollector

from rollcast_proto.errors import RollcastError, UsageError
from rollcast_proto.messages import Failure, Finish, JoinAgain, Message, Refused
from rollcast_runtime import system
from rollcast_runtime.address import Address
from rollcast_runtime.health import Health, serve_http
from rollcast_runtime.inbox import Inbox, Stop
from rollcast_runtime.logs import configure_logging
from rollcast_runtime.machine import tune_process
from rollcast_runtime.ports import with_known_port
from rollcast_runtime.sockets import Closed, Connected, Dealer, Network, Security

log = structlog.get_logger()

PEER_TIMEOUT = 10.0
_RETRY_SECONDS = 0.1
_LONGEST_RETRY_SECONDS = 1.0


@dataclass(frozen=True)
class ServiceOptions:
    http: Address | None = None
    security: Security = field(default_factory=Security)
    peer_timeout: float = PEER_TIMEOUT
    log_format: str = "text"
    log_level: str = "info"

    def set_up(self, role: str) -> None:
        """Call this first in the service's process."""
        configure_logging(role, self.log_format, self.log_level)
        tune_process()


@dataclass(frozen=True)
class Lifetime:
    """When a worker or an evaluator ends."""

    patience: float | None = None  # seconds without a learner
    stay: bool = False  # after a run, it waits for the next
    until: Path | None = None

    @property
    def is_over(self) -> bool:
        return self.until is not None and self.until.exists()


@dataclass(frozen=True)
class Service:
    name: str
    inbox: Inbox
    network: Network
    health: Health
    registry: CollectorRegistry


def run_service(options: ServiceOptions, main: Callable[[Service], int]) -> int:
    """Run `main`, and return its exit status. Stop signals reach it as `Stop` events."""
    gc.freeze()  # or each full collection scans every imported object, which stalls the run
    registry = CollectorRegistry()
    ProcessCollector(namespace="rollcast", registry=registry)
    inbox, health = Inbox(), Health(registry)
    # The handlers outlive the service, so that a late signal cannot cut the exit short.
    for number in system.stop_signals():
        signal.signal(number, lambda received, _: inbox.post(Stop(received)))
    system.hear_signals()
    http = serve_http(options.http, health, registry) if options.http else None
    network = Network(inbox, options.security, options.peer_timeout, registry)
    try:
        return main(Service(f"{socket.gethostname()}:{os.getpid()}", inbox, network, health, registry))
    finally:
        health.wait_for("nothing: it is shutting down")
        network.close()
        if http:
            http.close()


class Exit(Exception):
    """Ends a worker, with an exit status."""

    def __init__(self, status: int) -> None:
        self.status = status


class Rejoin(Exception):
    """Makes a worker drop its state and reconnect to the learner."""


class _RunOver(Exception):
    def __init__(self, failure: str | None) -> None:
        self.failure = failure


def obey(message: Message) -> None:
    """Raise the matching exception if this message from the learner ends the worker's session."""
    if isinstance(message, JoinAgain):
        raise Rejoin("a size bound of the observations has grown")
    if isinstance(message, Refused):
        raise UsageError(f"the learner turned this worker away: {message.reason}")
    if isinstance(message, Finish):
        raise _RunOver(message.failure)


@contextlib.contextmanager
def telling_if_unfit(learner: Dealer, incarnation: int) -> Iterator[None]:
    """Report an error raised inside to the learner, as the reason why this worker cannot serve the run."""
    try:
        yield
    except RollcastError as error:
        usage = isinstance(error, UsageError)
        learner.send(Failure(incarnation=incarnation, reason=str(error), usage=usage, unfit=True))
        raise


def stay_joined(
    service: Service, learner: Address, lifetime: Lifetime, stay: Callable[[Dealer], None]
) -> int:
    """Call `stay` with each new connection to the learner, until one raises `Exit`."""
    service.network.security.require(learner)
    try:
        while True:
            dealer = _connect(service, learner, lifetime)
            try:
                stay(dealer)
            except Rejoin as reason:
                log.info("joining the learner again", reason=str(reason))
            except _RunOver as over:
                if over.failure is not None and not lifetime.stay:
                    raise RollcastError(f"the run failed: {over.failure}") from None
                how = "finished" if over.failure is None else "ended: see the learner's log"
                log.info(f"the run has {how}")
                if not lifetime.stay:
                    return 0
                _await_disconnect(service, dealer)
            dealer.close()
    except Exit as end:
        return end.status


def _await_disconnect(service: Service, learner: Dealer) -> None:
    """Wait until the learner of a finished run disconnects."""
    service.health.wait_for("another run")
    while not learner.ended:
        _exit_if_stopped(service.inbox.receive())


def _exit_if_stopped(events: Iterable[object]) -> None:
    for event in events:
        if isinstance(event, Stop):
            raise Exit(128 + event.signal)


def _connect(service: Service, learner: Address, lifetime: Lifetime) -> Dealer:
    began, pause = time.monotonic(), _RETRY_SECONDS
    service.health.wait_for(f"the learner at {learner}")
    while not lifetime.is_over:
        address = with_known_port(learner)
        outcome = _attempt(service, address) if address else "it does not listen yet"
        if isinstance(outcome, Dealer):
            return outcome
        service.health.wait_for(f"the learner at {address or learner} ({outcome})")
        if lifetime.patience is not None and time.monotonic() - began > lifetime.patience:
            raise RollcastError(f"no learner at {learner} for {lifetime.patience:g} s: {outcome}.")
        time.sleep(pause)
        pause = min(pause * 1.1, _LONGEST_RETRY_SECONDS)
        service.health.remind()
        _exit_if_stopped(service.inbox.receive(0))
    raise Exit(0)


def _attempt(service: Service, learner: Address) -> Dealer | str:
    try:
        # The name is looked up each time, because a learner may come back at a new address.
        dealer = Dealer(service.network, learner.resolve())
    except OSError:
        return "its name does not resolve"
    while True:
        events = service.inbox.receive()
        _exit_if_stopped(events)
        for event in events:
            if isinstance(event, Closed) and event.socket is dealer:
                dealer.close()
                if event.rejected:
                    service.health.wait_for(f"the learner at {learner} ({event.reason})")
                    service.health.remind(after=1)  # soon, but a dying learner also fails one handshake
                return event.reason
        if any(isinstance(event, Connected) and event.socket is dealer for event in events):
            return dealer

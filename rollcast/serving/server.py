"""The server's lifecycle: start-up, policy reloads, supervising the learner, and graceful shutdown."""

import asyncio
import contextlib
import gc
import logging
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import structlog
from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector

from rollcast.serving.decider import Decider
from rollcast.serving.metrics import Metrics
from rollcast.serving.policies import Policies, stamp_of
from rollcast.serving.routes import Routes
from rollcast_learner.datasets.decision_log import DecisionLog, LogFull
from rollcast_proto.errors import RollcastError
from rollcast_runtime.address import Address, cannot_listen
from rollcast_runtime.health import Health
from rollcast_runtime.processes import Child

log = structlog.get_logger()

TICK_SECONDS = 0.05
QUIET_SECONDS, MOST_DRAINING_SECONDS = 0.3, 10.0
"""After a signal, the server drains until it has been idle for `QUIET_SECONDS`, up to the second limit."""


@dataclass(frozen=True)
class Server:
    listener: socket.socket
    file: Path
    read: Callable[[Path, Policies | None], Policies]
    watches: bool
    sample: bool
    token: str | None
    decisions: DecisionLog | None
    learner: Child | None
    most_sessions: int
    session_seconds: float

    async def run(self, policies: Policies, signals: list[int]) -> None:
        registry = CollectorRegistry()
        ProcessCollector(namespace="rollcast", registry=registry)
        metrics, health = Metrics(registry), Health(registry)
        decider = Decider(
            policies, self.sample, self.decisions, self.most_sessions, self.session_seconds, metrics
        )
        metrics.sessions.set_function(decider.sessions.__len__)
        metrics.version.set_function(lambda: decider.policies.version)
        routes = Routes(decider, self.token, metrics, registry)
        quiet = logging.Logger("http", logging.CRITICAL)  # or any caller could fill the log with bad requests
        runner = web.ServerRunner(web.Server(routes, access_log=None, logger=quiet), shutdown_timeout=1)
        await runner.setup()
        await (site := web.SockSite(runner, self.listener, backlog=1024)).start()
        gc.freeze()
        health.wait_for(None)
        log.info("serving", http=str(Address(*self.listener.getsockname()[:2])), version=policies.version)

        maintenance = _Maintenance(self, decider, metrics)
        watching = asyncio.create_task(maintenance.watch())
        while not signals:
            await asyncio.sleep(TICK_SECONDS)
            maintenance.tick()
        watching.cancel()
        health.wait_for("nothing: it is shutting down")
        routes.is_draining, deadline = True, time.monotonic() + MOST_DRAINING_SECONDS
        await asyncio.sleep(TICK_SECONDS)  # for the connections that wait to be accepted
        await site.stop()
        count = -1
        while (routes.open or count != routes.count) and time.monotonic() < deadline and len(signals) < 2:
            count = routes.count
            await asyncio.sleep(QUIET_SECONDS)
        await runner.cleanup()


class _Maintenance:
    """The background work: expiring sessions, default rewards, restarting the learner, and reloads."""

    def __init__(self, server: Server, decider: Decider, metrics: Metrics) -> None:
        self._server, self._decider, self._metrics = server, decider, metrics
        self._learner = server.learner
        self._is_refused = self._has_failed = False
        metrics.stale.set_function(lambda: self._is_refused or self._has_failed)

    def tick(self) -> None:
        self._decider.sessions.prune()
        if decisions := self._server.decisions:
            try:
                self._metrics.default_rewards.inc(decisions.close_overdue())
            except LogFull:
                self._metrics.failed_writes.inc()
        try:
            if self._learner:
                self._learner.keep_alive()
        except RollcastError as error:
            self._learner, self._has_failed = None, True
            log.error(
                f"the learner has failed, so serving and logging continue with the last policy: {error}"
            )

    async def watch(self) -> None:
        server, decider = self._server, self._decider
        seen = decider.policies.stamp
        while server.watches:
            await asyncio.sleep(TICK_SECONDS)
            if (stamp := stamp_of(server.file)) in (seen, None):
                continue
            seen = stamp
            try:
                decider.policies = await asyncio.to_thread(server.read, server.file, decider.policies)
            except Exception as error:
                self._is_refused = True
                log.warning(f"a new policy was refused, so the old one is still served: {error}")
            else:
                self._is_refused = False
                note = log.debug if server.learner else log.info
                note("serving a new policy", version=decider.policies.version)


def listening(address: Address) -> socket.socket:
    try:
        return socket.create_server(address, family=address.family, backlog=1024)
    except OSError as error:
        raise cannot_listen(address, "--http", error.strerror) from None


def run_loop(server: Server, policies: Policies, signals: list[int]) -> None:
    factory = None
    with contextlib.suppress(ImportError):  # Windows has none
        from uvloop import new_event_loop as factory  # type: ignore[assignment]
    with asyncio.Runner(loop_factory=factory) as runner:
        runner.run(server.run(policies, signals))

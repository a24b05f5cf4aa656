"""An env server's work in a run: it holds groups, and steps whichever has its actions."""

import time
from collections.abc import Iterator

import structlog

from rollcast_env_server.crashes import FlightRecord
from rollcast_env_server.group import Group
from rollcast_env_server.metrics import ServerMetrics
from rollcast_env_server.replicas import ReplicaPool
from rollcast_proto.checks import Checks
from rollcast_proto.messages import Grant, Reply, Revoke, Start
from rollcast_runtime.sockets import Dealer

log = structlog.get_logger()

BUILD_SECONDS = 300.0
"""The least time that making one env is allowed, however short `env.step_timeout` is."""
_SLICE_SECONDS = 0.01


class Stepper:
    def __init__(
        self,
        start: Start,
        learner: Dealer,
        replicas: ReplicaPool,
        record: FlightRecord,
        metrics: ServerMetrics,
    ) -> None:
        self._start, self._learner, self._replicas = start, learner, replicas
        self._record, self._metrics = record, metrics
        self._checks = Checks(start.config, start.spec, start.state_size)
        self._timeout = start.config.env.step_timeout
        self._build_timeout = max(BUILD_SECONDS, self._timeout)
        self.groups: dict[int, Group] = {}
        self.preparing: dict[int, Iterator[None]] = {}
        self.work = 0
        self.draining = False
        self._busy_seconds = 0.0
        self._began: dict[int, tuple[float, float]] = {}

    @property
    def mid_horizon(self) -> bool:
        return any(not group.at_boundary for group in self.groups.values())

    def grant(self, grant: Grant) -> None:
        start = self._start
        self._checks.restart_point(grant.group, grant.point)
        self._release(grant.group)
        group = self.groups[grant.group] = Group(
            start.config, start.spec, start.state_size, grant, self._record.fields
        )
        self.preparing[grant.group] = group.prepare()
        log.debug("holding a group", group=grant.group, horizon=grant.horizon)

    def revoke(self, revoke: Revoke) -> None:
        if revoke.group in self.groups and self.groups[revoke.group].lease == revoke.lease:
            self._release(revoke.group)

    def prepare(self) -> None:
        """Build or replay for a moment, so that the groups that are running are not held up."""
        number, work = next(iter(self.preparing.items()))
        group, began = self.groups[number], time.perf_counter()
        try:
            while time.perf_counter() - began < _SLICE_SECONDS:
                self._record.enter(
                    number, group.horizon, self._timeout if group.built else self._build_timeout
                )
                self.work += 1
                next(work)
        except StopIteration:
            del self.preparing[number]
            self._ask(group)
        self._record.leave()
        self._metrics.replay_seconds.inc(time.perf_counter() - began)

    def act(self, reply: Reply) -> bool:
        """Step the group that `reply` is for. False if nothing is waiting for it."""
        entry = self._replicas.open.get(reply.group)
        if entry is None or (entry.request.lease, entry.request.step) != (reply.lease, reply.step):
            return False
        self._checks.reply(reply)
        del self._replicas.open[reply.group]
        group, began = self.groups[reply.group], time.monotonic()
        if not group.at_boundary:
            self._metrics.request_seconds.observe(began - entry.sent)
        elif self.draining:
            return True
        else:
            self._began[reply.group] = began, self._busy_seconds
        self._record.enter(reply.group, group.horizon, self._timeout)
        fragment = group.act(reply)
        self._record.leave()
        self._ask(group)
        ended = time.monotonic()
        self._busy_seconds += ended - began
        self.work += 1
        self._metrics.step_seconds.observe(ended - began)
        self._metrics.steps.inc(group.envs.count)
        if fragment is not None:
            first, busy_before = self._began[reply.group]
            fragment.seconds, fragment.server_seconds = ended - first, self._busy_seconds - busy_before
            self._learner.send(fragment)
        return True

    def close(self) -> None:
        for number in list(self.groups):
            self._release(number)

    def _ask(self, group: Group) -> None:
        if not group.done:
            self._replicas.ask(group.request())

    def _release(self, number: int) -> None:
        if group := self.groups.pop(number, None):
            self.preparing.pop(number, None)
            self._replicas.open.pop(number, None)
            self._record.enter(number, group.horizon, self._build_timeout)
            group.envs.close()
            self._record.leave()

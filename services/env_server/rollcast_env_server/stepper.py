"""An env server's work in a run: it holds groups, and steps whichever has its actions."""

import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import structlog

from rollcast_env_server.envs.base import Watch
from rollcast_env_server.group import Group
from rollcast_env_server.metrics import ServerMetrics
from rollcast_env_server.replicas import Inference
from rollcast_proto.checks import Checks
from rollcast_proto.errors import TooManyItems
from rollcast_proto.exchange import Exchange
from rollcast_proto.messages import ActionHistory, Fault, Grant, Overflow, Revoke, Start
from rollcast_runtime.crashes import BUILD_SECONDS, PASS_TIMEOUTS, FlightRecord
from rollcast_runtime.health import TIMED_EVERY
from rollcast_runtime.machine import give_back
from rollcast_runtime.sockets import Dealer

log = structlog.get_logger()

_SLICE_SECONDS = 0.01


class Stepper:
    def __init__(
        self,
        start: Start,
        learner: Dealer,
        inference: Inference,
        record: FlightRecord,
        metrics: ServerMetrics,
        gpu: Any = None,
    ) -> None:
        """`gpu` is the device, if the simulator and the policy share one."""
        self._gpu = gpu
        self._start = start
        self._schema = start.read_schema()
        self._config = self._schema.config
        self._learner = learner
        self._inference = inference
        self._record = record
        self._metrics = metrics
        self.checks = Checks(self._schema)
        self._length = self._config.rollout.horizon
        self._timeout = self._config.env.step_timeout
        self._pass_timeout = learner.network.timeout * PASS_TIMEOUTS
        self._build_timeout = max(BUILD_SECONDS, self._timeout)
        self.groups: dict[int, Group] = {}
        self.asked: set[int] = set()  # the groups that wait for their actions
        self.work = 0
        self.draining = False
        self._preparing: dict[int, Iterator[None]] = {}
        self._answered: deque[Exchange] = deque()
        self._steps_taken = 0  # that the metrics do not have yet
        self._busy_seconds = 0.0
        self._began: dict[int, tuple[float, float]] = {}

    @property
    def mid_horizon(self) -> bool:
        return any(not group.at_boundary for group in self.groups.values())

    def grant(self, grant: Grant) -> None:
        self.checks.restart_point(grant.group, grant.point)
        self._release(grant.group)
        watch = Watch(
            self._record.fields, self._record.action_log_path(grant.group), partial(self._tell_fault, grant)
        )
        group = Group(self._schema, grant, watch, self._gpu)
        self.groups[grant.group] = group
        self._preparing[grant.group] = group.prepare()
        log.debug("holding a group", group=grant.group, horizon=grant.horizon)

    def revoke(self, revoke: Revoke) -> None:
        if revoke.group in self.groups and self.groups[revoke.group].lease == revoke.lease:
            self._release(revoke.group)

    def advance(self) -> bool:
        """Work for a moment, so that messages and signals get through.

        True if there is more to do at once.
        """
        more = self._step()
        self._metrics.steps.inc(self._steps_taken)
        self._steps_taken = 0
        if self._preparing:
            self._prepare()
            return True
        return more

    def close(self) -> None:
        for number in list(self.groups):
            self._release(number)

    def _tell_fault(self, grant: Grant, traceback: str, history: ActionHistory) -> None:
        self._learner.send(
            Fault(incarnation=grant.incarnation, group=grant.group, traceback=traceback, history=history)
        )

    def _tell_overflow(self, group: Group, error: TooManyItems) -> None:
        """The other groups go on, since the learner may still need an earlier horizon from them."""
        where = {"incarnation": self._start.incarnation, "group": group.number, "lease": group.lease}
        self._learner.send(Overflow(**where, reason=str(error), parts=error.names))
        self._release(group.number)

    def _prepare(self) -> None:
        number, work = next(iter(self._preparing.items()))
        group, began = self.groups[number], time.perf_counter()
        try:
            while time.perf_counter() - began < _SLICE_SECONDS:
                self._record.enter(
                    number, group.horizon, self._timeout if group.built else self._build_timeout
                )
                self.work += 1
                next(work)
        except StopIteration:
            del self._preparing[number]
            if not group.done:
                self._ask(group, time.perf_counter())
        except TooManyItems as error:
            self._tell_overflow(group, error)
        self._record.leave()
        self._metrics.replay_seconds.inc(time.perf_counter() - began)

    def _step(self) -> bool:
        """The one loop of all steps, whether the replica is in this process or in the inference service."""
        answered, deadline = self._answered, time.perf_counter() + _SLICE_SECONDS
        while True:
            if not answered:
                self._record.enter_network(self._pass_timeout * (len(self.asked) or 1))
                answered += self._inference.answered()
                self._record.leave()
                if not answered:
                    return False
            if self._act(answered.popleft()) > deadline:
                return True

    def _act(self, exchange: Exchange) -> float:
        """Step a group that has its actions, and give the time afterwards."""
        number, step, began = exchange.group, exchange.step, time.perf_counter()
        group = self.groups[number]
        self.asked.remove(number)
        if not step % self._length:
            if self.draining:
                return began
            self._began[number] = began, self._busy_seconds
        self._record.enter(number, group.horizon, self._timeout, step)
        try:
            fragment = group.act()
        except TooManyItems as error:
            self._tell_overflow(group, error)
            return time.perf_counter()
        self._record.leave()
        ended = time.perf_counter()
        self._busy_seconds += ended - began
        self.work += 1
        self._steps_taken += group.envs.count
        if step % TIMED_EVERY == 1:
            self._metrics.step_seconds.observe(ended - began)
            if step % self._length:
                self._metrics.request_seconds.observe(began - exchange.asked)
        if fragment is None:
            self._ask(group, ended)
            return ended
        first, busy_before = self._began[number]
        fragment.seconds = ended - first
        fragment.server_seconds = self._busy_seconds - busy_before
        self._learner.send(fragment)
        give_back(sum(frames.nbytes for frames in fragment.frames))
        self._preparing[number] = group.between_horizons()
        return ended

    def _ask(self, group: Group, now: float) -> None:
        self.asked.add(group.number)
        group.exchange.asked = now
        self._inference.ask(group.exchange)

    def _release(self, number: int) -> None:
        if group := self.groups.pop(number, None):
            self._preparing.pop(number, None)
            self.asked.discard(number)
            if group.exchange in self._answered:
                self._answered.remove(group.exchange)
            self._inference.cancel(number)
            self._record.enter(number, group.horizon, self._build_timeout)
            group.close()
            self._record.leave()

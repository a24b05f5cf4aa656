"""An env server's work in a run: it holds groups, and steps whichever envs have their actions."""

import math
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import structlog
from greenlet import getcurrent

from rollcast_env_server.envs.base import Watch
from rollcast_env_server.envs.offloading import IN_TURN, TASKS, Offloader, how_envs_overlap
from rollcast_env_server.group import Group
from rollcast_env_server.held_group import HeldGroup, Joined
from rollcast_env_server.metrics import ServerMetrics
from rollcast_env_server.replicas import Inference
from rollcast_proto.checks import Checks
from rollcast_proto.errors import TooManyItems
from rollcast_proto.exchange import Exchange, Key
from rollcast_proto.messages import ActionHistory, Fault, Fragment, Grant, Overflow, Revoke, Start
from rollcast_runtime.crashes import BUILD_SECONDS, PASS_TIMEOUTS, FlightRecord
from rollcast_runtime.fibers import Fibers
from rollcast_runtime.guarding import EnvLost
from rollcast_runtime.health import TIMED_EVERY
from rollcast_runtime.machine import give_back
from rollcast_runtime.sockets import Dealer

log = structlog.get_logger()

_SLICE_SECONDS = 0.01
_LEAST_WAIT_SECONDS = 0.001


class _Restart(BaseException):
    """Asks for a hung or crashed env to be replayed. It bypasses the handlers that would cut the episode."""


@dataclass
class _Part:
    """The envs of a held group that step together."""

    held: HeldGroup
    mode: str  # of concurrency, from `how_envs_overlap`
    group: Group
    began: float = 0.0  # when its horizon began
    busy_before: float = 0.0
    has_stopped: bool = False
    announce: Callable[[], object] = tuple  # records that its env is running, in case of a crash


class Stepper:
    """Steps a server's groups: fast envs directly, and envs that wait through the same code in fibers."""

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
        self.groups: dict[int, HeldGroup] = {}
        self.asked: set[Key] = set()  # the parts that wait for their actions
        self.work = 0
        self.draining = False
        self._parts: dict[Key, _Part] = {}
        self._preparing: dict[Key, Iterator[None]] = {}
        self._answered: deque[Exchange] = deque()
        self._fibers = Fibers(self._config.env.concurrency)
        self._offloader = Offloader(start.spec)
        self._overlapping = 0  # how many parts run in fibers
        self._last_asked = 0.0
        self._latest = 0, 0  # the group and horizon to blame for a crash on another thread
        self._steps_taken = 0  # since the metrics were last updated
        self._busy_seconds = 0.0

    @property
    def mid_horizon(self) -> bool:
        return not all(part.group.at_boundary or part.has_stopped for part in self._parts.values())

    def grant(self, grant: Grant) -> None:
        self.checks.restart_point(grant.group, grant.point)
        self._release(grant.group)
        config, start = self._config, self._start
        envs = sum(len(config.group_envs(number)) for number in (*self.groups, grant.group))
        mode, why = how_envs_overlap(config, start.spec, start.waiting, envs)
        apart = mode != IN_TURN and not (config.env.vector or start.outputs.draws)
        self.groups[grant.group] = held = HeldGroup(config, grant, apart, mode != IN_TURN and start.replays)
        if mode != IN_TURN and not self._overlapping:
            self._offloader.watch_draws()
        for rows in held.parts:
            part = _Part(held, mode, self._make_group(held, rows, mode))
            self._parts[grant.group, rows.start] = part
            self._overlapping += mode != IN_TURN
            self._prepare_later(part, part.group.prepare())
        log.debug("holding a group", group=grant.group, horizon=grant.horizon, steps=mode, why=why)

    def revoke(self, revoke: Revoke) -> None:
        if revoke.group in self.groups and self.groups[revoke.group].grant.lease == revoke.lease:
            self._release(revoke.group)

    def advance(self) -> bool:
        """Work for one short time slice, so that messages and signals get through between calls.

        Return True if more work is ready. With concurrent envs it always is, as their tasks need the loop.
        """
        more = self._step()
        self._metrics.steps.inc(self._steps_taken)
        self._steps_taken = 0
        if self._preparing:
            self._prepare()
            return True
        return more or bool(self._overlapping)

    def close(self) -> None:
        self._release(*self.groups)
        self._offloader.close()
        self._fibers.close()

    def _make_group(self, held: HeldGroup, rows: slice, mode: str) -> Group:
        on_fault = partial(self._report_fault, held, rows)
        watch = Watch(self._record.fields, self._record.action_log_path(held.grant.group), on_fault)
        if mode != IN_TURN:  # a mapped log for each of a thousand envs would take too many files
            watch = Watch(on_fault=on_fault, overlaps=True)
        offload = None if mode in (IN_TURN, TASKS) else partial(self._offloader.make, mode)
        return Group(self._schema, held.grant_for(rows), watch, self._gpu, rows, offload)

    def _report_fault(self, held: HeldGroup, rows: slice, traceback: str, history: ActionHistory) -> None:
        history.rows += rows.start
        where = {"incarnation": held.grant.incarnation, "group": held.grant.group}
        self._learner.send(Fault(**where, traceback=traceback, history=history))
        if isinstance(error := sys.exception(), EnvLost) and held.may_restart(rows):
            number = self._config.group_envs(held.grant.group)[rows.start]
            log.warning("an env hung or crashed, and is being replayed", env=number, reason=str(error))
            raise _Restart

    def _enter(self, part: _Part, seconds: float, step: int = -1) -> None:
        """Tell the watchdog that the part's envs are about to run, for up to `seconds` each."""
        group = part.group
        self._record.enter(group.number, group.horizon, seconds, step)
        if part.mode != IN_TURN:
            self._latest = group.number, group.horizon
            part.announce = self._record.announcer(*self._latest)
            getcurrent().prepare(seconds, part.announce)

    def _prepare_later(self, part: _Part, work: Iterator[None]) -> None:
        self._preparing[part.group.exchange.key] = self._prepared(part, work)

    def _prepared(self, part: _Part, work: Iterator[None]) -> Iterator[None]:
        """Do the `work` piece by piece, and then ask for the part's first actions."""
        began = time.perf_counter()
        try:
            self._enter(part, self._timeout if part.group.built else self._build_timeout)
            for _ in work:
                self.work += 1
                self._metrics.replay_seconds.inc(time.perf_counter() - began)
                yield
                began = time.perf_counter()
                self._enter(part, self._timeout if part.group.built else self._build_timeout)
        except (TooManyItems, _Restart) as cause:
            return self._interrupt(part, cause)
        if not part.group.done:
            self._ask(part.group, time.perf_counter())

    def _prepare(self) -> None:
        deadline = time.perf_counter() + _SLICE_SECONDS
        while self._preparing and time.perf_counter() < deadline:
            key, work = next(iter(self._preparing.items()))
            if self._parts[key].mode != IN_TURN:
                del self._preparing[key]
                self._fibers.start(key, list, work)
            elif next(work, self) is self:
                del self._preparing[key]
        self._record.leave()

    def _step(self) -> bool:
        """The one loop of all steps, whether the replica is in this process or in the inference service."""
        answered, deadline = self._answered, time.perf_counter() + _SLICE_SECONDS
        while True:
            if not answered:
                if self._overlapping:
                    self._await_envs(0)
                self._record.enter_network(self._pass_timeout * (len(self.asked) or 1))
                answered += self._inference.answered()
                if self._overlapping:  # no socket is watched meanwhile, so wait briefly if a reply is due
                    since = time.perf_counter() - self._last_asked if self.asked else math.inf
                    seconds = min(_SLICE_SECONDS, max(_LEAST_WAIT_SECONDS, since / 10))
                    self._await_envs(None if answered or self._preparing else seconds)
                if not answered:
                    self._record.leave()
                    return False
            part = self._parts[key := answered.popleft().key]
            self.asked.remove(key)
            if part.mode == IN_TURN:
                self._act(part)
            else:
                self._fibers.start(key, self._act, part)
            if time.perf_counter() > deadline:
                self._record.leave()
                return True

    def _await_envs(self, seconds: float | None) -> None:
        """Run the waiting envs. The watchdog fires only if one blocks the loop, and a kill blames no env."""
        self._record.enter(*self._latest, self._timeout + 1)
        if seconds is not None:
            self._fibers.wait(seconds)

    def _act(self, part: _Part) -> None:
        """Step envs that have their actions."""
        group, began = part.group, time.perf_counter()
        step = group.step
        if not step % self._length:
            if self.draining:
                return
            part.began, part.busy_before = began, self._busy_seconds
        if part.mode == IN_TURN:
            self._enter(part, self._timeout, step)
        else:
            getcurrent().prepare(self._timeout, part.announce)
        try:
            fragment = group.act()
        except (TooManyItems, _Restart) as cause:
            return self._interrupt(part, cause)
        ended = time.perf_counter()
        self._busy_seconds += ended - began
        self.work += 1
        self._steps_taken += group.envs.count
        if step % TIMED_EVERY == 1:
            self._metrics.step_seconds.observe(ended - began)
            if step % self._length:
                self._metrics.request_seconds.observe(began - group.exchange.asked)
        if fragment is None:
            return self._ask(group, ended)
        self._record.leave()
        fragment.seconds = ended - part.began
        in_turn = part.mode == IN_TURN
        fragment.server_seconds = self._busy_seconds - part.busy_before if in_turn else fragment.step_seconds
        self._deliver(part, part.held.add(group.exchange.rows, fragment, group.envs.changes))
        self._prepare_later(part, group.between_horizons())

    def _interrupt(self, part: _Part, cause: BaseException) -> None:
        """Stop or restart one part. The others go on, as the learner may need their earlier horizons."""
        if isinstance(cause, TooManyItems):
            part.has_stopped = True
            self._deliver(part, part.held.add_overflow(part.group.exchange.rows, part.group.step, cause))
        else:
            self._prepare_later(part, self._restarted(part))

    def _restarted(self, part: _Part) -> Iterator[None]:
        part.group.close()
        part.group = self._make_group(part.held, part.group.exchange.rows, part.mode)
        yield
        yield from part.group.prepare()

    def _deliver(self, part: _Part, made: Joined) -> None:
        if isinstance(made, Fragment):
            made.notes += self._offloader.watch_draws() if part.mode != IN_TURN else []
            self._learner.send(made)
            give_back(sum(frames.nbytes for frames in made.frames))
        elif made is not None:
            grant = part.held.grant
            where = {"incarnation": grant.incarnation, "group": grant.group, "lease": grant.lease}
            self._learner.send(Overflow(**where, reason=str(made), parts=made.names))

    def _ask(self, group: Group, now: float) -> None:
        self.asked.add(group.exchange.key)
        group.exchange.asked = self._last_asked = now
        self._inference.ask(group.exchange)

    def _release(self, *numbers: int) -> None:
        held = [self.groups.pop(number) for number in numbers if number in self.groups]
        keys = [(own.grant.group, rows.start) for own in held for rows in own.parts]
        self._fibers.cancel(keys)
        parts = {key: self._parts.pop(key) for key in keys}
        self._answered = deque(exchange for exchange in self._answered if exchange.key not in parts)
        for key, part in parts.items():
            self._preparing.pop(key, None)
            self.asked.discard(key)
            self._inference.cancel(key)
            if part.mode == IN_TURN:
                self._close(part)
            else:
                self._overlapping -= 1
                self._fibers.start(key, self._close, part)
        self._fibers.finish(keys)
        self._record.leave()

    def _close(self, part: _Part) -> None:
        self._enter(part, self._build_timeout if part.mode == IN_TURN else self._timeout)
        part.group.close()

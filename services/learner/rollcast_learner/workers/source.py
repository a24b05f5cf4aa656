"""Experience from env servers. The main thread talks to them, while training runs in a thread of its own."""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, TypeVar

import structlog

from rollcast_learner.data.horizon import Horizon
from rollcast_learner.options import LearnerOptions
from rollcast_learner.ranks.broadcaster import Broadcaster
from rollcast_learner.run import EnvSource
from rollcast_learner.storage.provenance import Provenance
from rollcast_learner.train_state import TrainState
from rollcast_learner.workers.coordinator import Coordinator
from rollcast_learner.workers.reporting import Reporter
from rollcast_proto import messages as m
from rollcast_proto.config import Config
from rollcast_proto.errors import ProtocolError, TooManyItems
from rollcast_proto.mapping import LARGE_BYTES
from rollcast_proto.secrets import learn_secrets, scrubbed
from rollcast_runtime.files import write_json
from rollcast_runtime.inbox import Stop, Tick
from rollcast_runtime.machine import give_back
from rollcast_runtime.ports import WORKERS, listen
from rollcast_runtime.service import Service
from rollcast_runtime.sockets import PeerLost, Received, Router

log = structlog.get_logger()
T = TypeVar("T")

_CHORE_SECONDS = 0.5
_MOST_CHORE_SECONDS = 5.0
"""The longest interval between chores, whose cost grows with the number of servers."""
_ONE_MORE_SECONDS = 5.0


class StoppedEarly(Exception):
    """The learner was told to stop before its run could begin."""


class _Question(NamedTuple):
    attempt: Callable[[], Any]
    answer: Future[Any]


class RemoteSource(EnvSource):
    """The training thread calls the `EnvSource` methods, which hand their work to the main thread."""

    def __init__(
        self, service: Service, options: LearnerOptions, reporter: Reporter, broadcaster: Broadcaster | None
    ) -> None:
        super().__init__(options.folder)
        self.stop_status: int | None = None
        """The exit status, once the run is to stop."""
        self._service = service
        self._options = options
        self._reporter = reporter
        self._broadcaster = broadcaster
        self._router = listen(WORKERS, options.bind, partial(Router, service.network))
        self._opened = threading.Event()  # until the run's config is known, the workers' messages wait
        self._coordinator = Coordinator(0, Config(), Provenance(), options.expected, time.monotonic())
        self._state: TrainState | None = None
        self._question: _Question | None = None
        self._failure: Exception | None = None
        self._next_chores = 0.0
        self._horizon_bytes = 0
        self._dropped_bytes = 0  # of this horizon's fragments, since memory was last given back
        self._keeps_status = False
        self.report("running")
        log.info("listening", address=str(self._router.address), out=str(options.folder.path))

    def inspect(self, config: Config, provenance: Provenance) -> None:
        self._open(config, provenance)
        self._before_start(lambda: provenance.spec is not None)

    def stand_by(self, config: Config, provenance: Provenance) -> None:
        self._open(config, provenance)
        self._coordinator.needs_workers = False

    def is_stopping(self) -> bool:
        self._keeps_status = True  # only a run with training left calls this
        return self.stop_status is not None

    def _open(self, config: Config, provenance: Provenance) -> None:
        incarnation = secrets.randbits(61) + 1
        self._coordinator = Coordinator(
            incarnation, config, provenance, self._options.expected, time.monotonic()
        )
        self._keeps_status = not self._options.folder.is_finished()  # a finished run's file is kept
        self._opened.set()

    def acts_on_gpu(self) -> bool:
        self._before_start(lambda: self._coordinator.cuda is not None)
        return bool(self._coordinator.cuda)

    def start(self, state: TrainState) -> None:
        learn_secrets([{change.key: change.value} for change in state.run.changes])

        def begin() -> bool:
            if self._state is not None:
                self._send_to_all(m.JoinAgain())
                self._open(state.config, state.run.provenance)
            self._state = state
            self._keeps_status |= not state.done
            weights, now = state.live_weights(), time.monotonic()
            self._coordinator.begin(state.schema, weights, state.points, now, state.timeline)
            self.report("running")  # the launcher waits to hear how many groups there are
            return True

        self._ask(begin)

    def next(self) -> Horizon | None:
        give_back(self._horizon_bytes)
        fragments = self._take(self.is_stopping)
        for note in (note for fragment in fragments for note in fragment.notes):
            self._coordinator.provenance.note(note)
        return self._joined(fragments)

    def one_more(self) -> Horizon | None:
        def workers() -> set[bytes]:
            return {*self._coordinator.servers, *self._coordinator.replicas}

        before = self._ask(workers)
        deadline = time.monotonic() + _ONE_MORE_SECONDS
        fragments = self._take(lambda: time.monotonic() > deadline or not before <= workers())
        return None if any(fragment.notes for fragment in fragments) else self._joined(fragments)

    def publish(self, weights: dict[int, m.Weights]) -> None:
        def send() -> bool:
            self._coordinator.publish(weights, time.monotonic())
            return True

        self._ask(send)

    def _before_start(self, condition: Callable[[], bool]) -> None:
        self._ask(lambda: True if condition() or self.stop_status is not None else None)
        if not condition():
            raise StoppedEarly

    def _take(self, gives_up: Callable[[], bool]) -> list[m.Fragment]:
        rollouts = self._coordinator.rollouts
        assert rollouts is not None
        fragments = self._ask(lambda: [] if gives_up() else rollouts.take())
        if isinstance(fragments, TooManyItems):
            raise fragments
        self.points = rollouts.points
        self.times = rollouts.times
        return fragments

    def _joined(self, fragments: list[m.Fragment]) -> Horizon | None:
        assert self._state is not None
        if not fragments:
            return None
        self._dropped_bytes = 0
        horizon = Horizon(self._state.config, self._state.spec, fragments, self._drop_frames)
        fragments.clear()  # the main thread may still hold this list
        self._horizon_bytes = sum(frames.nbytes for frames in horizon.frames)
        give_back(self._horizon_bytes)
        return horizon

    def _drop_frames(self, fragment: m.Fragment) -> None:
        """Free a fragment's frames once they are copied, so that a large horizon is never held twice."""
        self._dropped_bytes += sum(frames.nbytes for frames in fragment.frames)
        fragment.frames = []
        if self._dropped_bytes > LARGE_BYTES // 2:
            give_back(2 * self._dropped_bytes)
            self._dropped_bytes = 0

    def _ask(self, attempt: Callable[[], T | None]) -> T:
        """Have the main thread call `attempt` after each event, until it gives something or the run fails."""
        answer: Future[T] = Future()
        self._service.inbox.post(_Question(attempt, answer))
        return answer.result()

    def serve(self, training: Future[None]) -> None:
        """Serve the workers and the training thread until training ends."""
        training.add_done_callback(self._service.inbox.post)
        training.add_done_callback(lambda _: self._opened.set())
        self._opened.wait()
        while not training.done():
            for event in self._service.inbox.receive():
                self._guarded(self._handle, event)
            self._answer()

    def report(self, status: str) -> None:
        now = time.monotonic()
        missing = self._coordinator.waiting_for(now) if status == "running" else {}
        self._service.health.wait_for(" and ".join(missing.values()) or None)
        self._reporter.refresh(self._coordinator, missing, status, now)
        if self._keeps_status:
            with contextlib.suppress(OSError):  # a full disk is reported by the writes that matter
                write_json(
                    self._options.folder / "status.json", scrubbed(self._reporter.status), durable=False
                )

    def dismiss(self, finish: m.Finish, linger: float) -> None:
        """Tell every worker that the run is over, and for `linger` seconds also those that join late."""
        self._service.health.wait_for("nothing: the run is over")
        self._send_to_all(finish)
        until = time.monotonic() + linger
        while time.monotonic() < until:
            for event in self._service.inbox.receive():
                if isinstance(event, Stop):
                    return
                if isinstance(event, Received) and isinstance(event.message, m.ServerHello | m.ReplicaHello):
                    self._router.send(event.peer, finish)

    def _send_to_all(self, message: m.Message) -> None:
        for peer in self._coordinator.servers | self._coordinator.replicas:
            self._router.send(peer, message)

    def _guarded(self, work: Callable[..., T], *arguments: object) -> T | None:
        """Call `work`, and keep any exception for the training thread, which saves the run and ends it."""
        try:
            return work(*arguments)
        except Exception as error:
            self._failure = self._failure or error
            return None

    def _answer(self) -> None:
        question, result = self._question, None
        if question is not None and self._failure is None:
            result = self._guarded(question.attempt)
        self._guarded(self._flush)  # before the training thread goes on, and takes the GIL
        if question is None or (result is None and self._failure is None):
            return
        self._question = None
        if self._failure is None:
            question.answer.set_result(result)
        else:
            question.answer.set_exception(self._failure)

    def _handle(self, event: object) -> None:
        now = time.monotonic()
        if isinstance(event, Received):
            self._receive(event, now)
        elif isinstance(event, _Question):
            self._question = event
        elif isinstance(event, PeerLost):
            self._coordinator.lost(event.peer, now)
        elif isinstance(event, Tick) and now >= self._next_chores:
            self._chores(now)
        elif isinstance(event, Stop):
            log.info("stopping after a checkpoint")
            self.stop_status = 128 + event.signal

    def _receive(self, event: Received, now: float) -> None:
        try:
            if not self._coordinator.receive(event.peer, event.message, now):
                self._service.network.drop("stale")
            elif isinstance(event.message, m.ServerHello | m.ReplicaHello):
                self._router.follow(event.peer)
        except ProtocolError as error:
            self._service.network.drop("malformed", error)

    def _flush(self) -> None:
        outbox, self._coordinator.outbox = self._coordinator.outbox, []
        for peer, message in outbox:
            self._router.send(peer, message)
        while self._coordinator.faults and self._state is not None:
            self._keep_fault(self._state, self._coordinator.faults.pop(0))

    def _chores(self, now: float) -> None:
        interval = _CHORE_SECONDS + len(self._coordinator.servers) / 200
        self._next_chores = now + min(_MOST_CHORE_SECONDS, interval)
        self._router.probe()
        self._coordinator.tick(now)
        self.report("running")
        self._service.health.remind()
        if self._broadcaster and self._broadcaster.failure:
            raise self._broadcaster.failure
        if self.stop_status is not None:
            return
        if self._broadcaster and self._broadcaster.stop_signal:
            log.info("another learner was told to stop: stopping after a checkpoint")
            self.stop_status = 128 + self._broadcaster.stop_signal
        elif now > self._options.deadline:
            log.info("--max-time has passed: stopping after a checkpoint")
            self.stop_status = 0

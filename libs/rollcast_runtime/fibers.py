"""Fibers: ordinary functions that share one thread, and yield to each other while they wait for a future.

They let one piece of stepping code serve both kinds of env. It runs straight through for a fast env, and is
suspended inside `env.step` for one that waits. The futures belong to one asyncio loop per process. That loop
runs only inside `wait_for` and `Fibers.wait`, so code in a fiber never sees a running loop.
"""

import asyncio
import contextlib
import gc
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Hashable
from typing import Any

from greenlet import getcurrent, greenlet

from rollcast_runtime.event_loops import outside_event_loop

GRACE_SECONDS = 2.0
"""The time that cancelled work gets to clean up."""
_CHECK_SECONDS = 0.1
_OBJECTS_OF_A_JOB = 100
_LONGEST_TICK = 0.5
"""A longer gap between clock readings means that the process was paused, so timeouts ignore the excess."""

_loops: dict[int, asyncio.AbstractEventLoop] = {}
"""By process id. A forked child must not close the parent's loop, as that would alter their shared epoll."""
_running = threading.RLock()


class Cancelled(BaseException):
    """Raised in a fiber or a thread whose work is no longer wanted."""


class Errand:
    """A future that another thread completes. It is cheaper than asyncio's, as it seldom wakes the loop."""

    __slots__ = ("_callback", "error", "is_done", "value")

    def __init__(self) -> None:
        self.is_done = False

    def finish(self, value: Any, error: BaseException | None) -> None:
        self.value, self.error = value, error
        _finished.append(self)
        if _asleep:
            with contextlib.suppress(IndexError):  # another thread has just done this
                (loop := _asleep.pop()).call_soon_threadsafe(loop.stop)

    def done(self) -> bool:
        return self.is_done

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        self._callback = callback


Job = Callable[[Any], object]
Future = asyncio.Future[Any] | Errand

_finished: deque[Errand] = deque()
_asleep: list[asyncio.AbstractEventLoop] = []
"""Holds the loop while it is sleeping and no thread has woken it yet."""


def shared_loop() -> asyncio.AbstractEventLoop:
    if (loop := _loops.get(os.getpid())) is None:
        loop = _loops[os.getpid()] = asyncio.new_event_loop()
    return loop


def wait_for(future: Future, timeout: float | None = None) -> bool:
    """Wait for a future, and return whether it finished in time. In a fiber, other fibers run meanwhile.

    The default `timeout` is the fiber's own. Outside a fiber there is no default limit.
    """
    if isinstance(fiber := getcurrent(), Fiber):
        return fiber.park(future, fiber.timeout if timeout is None else timeout)
    deadline = time.monotonic() + (timeout or math.inf)
    future.add_done_callback(_stop_loop)
    while not future.done() and time.monotonic() < deadline:
        _run_loop(_CHECK_SECONDS)
    return future.done()


def _stop_loop(future: Future) -> None:
    if not isinstance(future, Errand):
        future.get_loop().stop()


def _run_loop(seconds: float) -> None:
    """Run the shared loop until an awaited future is done, or for `seconds`."""
    loop = shared_loop()
    with _running, outside_event_loop():
        _asleep.append(loop)
        timer = loop.call_later(0 if _finished else seconds, loop.stop)
        try:
            loop.run_forever()
        finally:
            _asleep.clear()
            timer.cancel()
    while _finished:
        errand = _finished.popleft()
        errand.is_done = True
        errand._callback(errand)


class Fiber(greenlet):  # type: ignore[misc]
    """A greenlet that runs one job after another, since creating a greenlet costs more than an env step."""

    key: Hashable = None
    future: Future | None = None  # the one that it is suspended on
    deadline = math.inf
    timeout = math.inf
    announce: Callable[[], object] = tuple

    def __init__(self, fibers: "Fibers") -> None:
        super().__init__(self._work)
        self._fibers = fibers

    def prepare(self, timeout: float, announce: Callable[[], object]) -> None:
        """Set the job's timeout, and a function to call whenever the job or one of its tasks resumes."""
        self.timeout = timeout
        self.announce = announce
        announce()

    def park(self, future: Future, timeout: float) -> bool:
        self.future = future
        self.deadline = self._fibers.clock + timeout
        future.add_done_callback(self._wake)
        try:
            self.parent.switch()
        finally:
            self.future = None
        self.announce()
        return future.done()

    def _wake(self, future: Future) -> None:
        self._fibers.ready.append((self, future))
        _stop_loop(future)

    def _work(self, job: Job, argument: Any) -> None:
        while True:
            try:  # noqa: SIM105  (which costs less)
                job(argument)
            except Cancelled:
                pass
            del job, argument  # which hold its envs
            job, argument = self.parent.switch()


class Fibers:
    """Runs jobs in fibers, each under its own key. Their errors surface in `start`, `wait` or `cancel`."""

    def __init__(self, most: int | None = None) -> None:
        """At most `most` jobs run at once. Further jobs are queued."""
        self.clock = 0.0
        self.ready: deque[tuple[Fiber, Future]] = deque()
        self._most = most or math.inf
        self._queued: dict[Hashable, tuple[Job, Any]] = {}
        self._busy: dict[Hashable, Fiber] = {}
        self._idle: list[Fiber] = []
        self._looked = time.monotonic()

    def __len__(self) -> int:
        return len(self._busy) + len(self._queued)

    def start(self, key: Hashable, job: Job, argument: Any) -> None:
        """Start or queue a job. Never call this from inside a job."""
        self._queued[key] = job, argument
        self._start_queued()

    def wait(self, seconds: float) -> None:
        """Run the loop until some jobs are ready, or for `seconds`, and then resume those jobs."""
        _run_loop(0 if self.ready else seconds)
        while self.ready:
            fiber, future = self.ready.popleft()
            if fiber.future is future:
                self._resume(fiber, fiber.switch)
        if (elapsed := time.monotonic() - self._looked) > _CHECK_SECONDS:
            self._looked += elapsed
            self.clock += min(elapsed, _LONGEST_TICK)
            for fiber in [own for own in self._busy.values() if own.deadline + _LONGEST_TICK < self.clock]:
                self._resume(fiber, fiber.switch)
        self._start_queued()

    def finish(self, keys: Collection[Hashable]) -> None:
        """Wait for the jobs of these keys."""
        for key in keys:
            while key in self._busy or key in self._queued:
                self.wait(_CHECK_SECONDS)

    def cancel(self, keys: Collection[Hashable]) -> None:
        """Raise `Cancelled` in the jobs of these keys, and wait for them."""
        for key in keys:
            self._queued.pop(key, None)
            if (fiber := self._busy.get(key)) is not None:
                self._resume(fiber, fiber.throw, Cancelled)
        self.finish(keys)

    def _start_queued(self) -> None:
        while self._queued and len(self._busy) < self._most:
            key = next(iter(self._queued))
            if not self._idle:
                self._idle.append(Fiber(self))
                # Suspended jobs keep many live objects, so frequent garbage collection is wasted.
                gc.set_threshold(max(gc.get_threshold()[0], _OBJECTS_OF_A_JOB * len(self._busy)))
            self._busy[key] = fiber = self._idle.pop()
            fiber.key = key
            self._resume(fiber, fiber.switch, *self._queued.pop(key))

    def _resume(self, fiber: Fiber, switch: Callable[..., object], *arguments: object) -> None:
        try:
            switch(*arguments)
        finally:
            if fiber.future is None:
                del self._busy[fiber.key]
                if not fiber.dead:
                    self._idle.append(fiber)

    def close(self) -> None:
        """End the idle fibers, which the garbage collector cannot."""
        while self._idle:
            self._idle.pop().throw()

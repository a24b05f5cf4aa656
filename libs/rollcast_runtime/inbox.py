"""The one queue that a service's loop reads: messages, lost peers, ticks and signals.

It blocks in a selector and uses no asyncio, so a user's code may run an event loop of its own.
"""

import contextlib
import math
import selectors
import socket
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rollcast_runtime import system

TICK_SECONDS = 0.2
_SETTLE_SECONDS = 0.02
_POLL_SECONDS = 0.002
"""All descriptors are polled at least this often, so that a steady flow on one starves no other."""

Reader = Callable[[list[Any]], bool]
"""Appends a bounded batch of events to the list, and says whether more may be waiting."""


@dataclass(frozen=True)
class Tick:
    pass


@dataclass(frozen=True)
class Stop:
    signal: int


class Inbox:
    """An event queue for one thread. Only `post` is safe from another thread or a signal handler."""

    def __init__(self) -> None:
        self._selector = system.Selector()
        self._posted: deque[Any] = deque()
        self._due: dict[Reader, None] = {}
        self._delayed: deque[tuple[float, Callable[[], None]]] = deque()
        self._next_tick = time.monotonic() + TICK_SECONDS
        self._polled = -math.inf
        self._woken, self._waker = socket.socketpair()
        self._woken.setblocking(False)
        self._waker.setblocking(False)
        self.watch(self._woken.fileno(), self._read_wake_ups)

    def watch(self, descriptor: int, reader: Reader) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, reader)
        self.mark(reader)

    def forget(self, descriptor: int, reader: Reader) -> None:
        self._selector.unregister(descriptor)
        self._due.pop(reader, None)

    def mark(self, reader: Reader) -> None:
        """Call `reader` before the next sleep. A send needs this, as it can consume ZeroMQ's edge trigger."""
        self._due[reader] = None

    def post(self, event: Any) -> None:
        self._posted.append(event)
        with contextlib.suppress(OSError):  # a wake-up is already waiting, or the inbox is closed
            self._waker.send(b"\0")

    def soon(self, action: Callable[[], None]) -> None:
        """Call `action` once libzmq has had a moment to settle."""
        self._delayed.append((time.monotonic() + _SETTLE_SECONDS, action))

    def receive(self, timeout: float = math.inf) -> list[Any]:
        """The pending events, or none after `timeout` seconds. A `Tick` comes every `TICK_SECONDS`."""
        events: list[Any] = []
        now = time.monotonic()
        deadline = now + timeout
        while True:
            wake_at = min(deadline, self._next_tick, self._delayed[0][0] if self._delayed else math.inf)
            if not self._due or now - self._polled > _POLL_SECONDS:
                for key, _ in self._selector.select(0 if self._due else max(0, wake_at - now)):
                    self._due[key.data] = None
                now = self._polled = time.monotonic()
            else:
                now = time.monotonic()
            self._collect(events, now)
            if events or now >= deadline:
                return events

    def close(self) -> None:
        self._selector.close()
        self._woken.close()
        self._waker.close()

    def _collect(self, events: list[Any], now: float) -> None:
        while self._delayed and self._delayed[0][0] <= now:
            self._delayed.popleft()[1]()
        due, self._due = self._due, {}
        for reader in due:
            if reader(events):
                self._due[reader] = None
        while self._posted:
            events.append(self._posted.popleft())
        if now >= self._next_tick:
            self._next_tick = now + TICK_SECONDS
            events.append(Tick())

    def _read_wake_ups(self, events: list[Any]) -> bool:
        with contextlib.suppress(BlockingIOError):
            self._woken.recv(4096)
        return False

"""The one queue that a service's loop reads: messages, lost peers, ticks and signals."""

import asyncio
import selectors
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rollcast_runtime import system

TICK_SECONDS = 0.2
_YIELD_SECONDS = 0.002
_SETTLE_SECONDS = 0.02

Reader = Callable[[list[Any]], bool]
"""Appends a bounded batch of events to the list, and says whether more may be waiting."""


@dataclass(frozen=True)
class Tick:
    pass


@dataclass(frozen=True)
class Stop:
    signal: int


class Mailbox(ABC):
    """What sockets deliver into."""

    def __init__(self) -> None:
        self._posted: list[Any] = []
        self._due: dict[Reader, None] = {}

    @abstractmethod
    def watch(self, descriptor: int, reader: Reader) -> None: ...

    @abstractmethod
    def forget(self, descriptor: int, reader: Reader) -> None: ...

    def mark(self, reader: Reader) -> None:
        """Call `reader` before the next sleep. A send needs this, as it can use up ZeroMQ's edge."""
        self._due[reader] = None
        self._wake()

    def post(self, event: Any) -> None:
        self._posted.append(event)
        self._wake()

    @abstractmethod
    def soon(self, action: Callable[[], None]) -> None:
        """Call `action` once libzmq has had a moment to settle."""

    @abstractmethod
    def _wake(self) -> None: ...

    def _collect(self) -> list[Any]:
        events = self._posted
        self._posted = []
        due = self._due
        self._due = {}
        for reader in due:
            if reader(events):
                self._due[reader] = None
        return events


class BlockingInbox(Mailbox):
    """For callers with no event loop of their own to give, such as `VectorEnv`."""

    def __init__(self) -> None:
        super().__init__()
        self._selector = system.Selector()
        self._actions: list[Callable[[], None]] = []

    def watch(self, descriptor: int, reader: Reader) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, reader)
        self.mark(reader)

    def forget(self, descriptor: int, reader: Reader) -> None:
        self._selector.unregister(descriptor)
        self._due.pop(reader, None)

    def soon(self, action: Callable[[], None]) -> None:
        self._actions.append(action)

    def receive(self, timeout: float) -> list[Any]:
        """Whatever has happened, or nothing once the sockets have been quiet for `timeout` seconds."""
        while not (events := self._collect()):
            if not (self._due or self._posted):
                ready = self._selector.select(_SETTLE_SECONDS if self._actions else timeout)
                if not (ready or self._actions):
                    break
                self._due |= dict.fromkeys(key.data for key, _ in ready)
                while self._actions and not ready:
                    self._actions.pop()()
        return events

    def _wake(self) -> None:
        pass  # only the thread that sleeps here ever posts


class Inbox(Mailbox):
    def __init__(self) -> None:
        super().__init__()
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self._yielded = time.monotonic()
        self._timer = self._loop.call_later(TICK_SECONDS, self._tick)

    def watch(self, descriptor: int, reader: Reader) -> None:
        self._loop.add_reader(descriptor, self.mark, reader)
        self.mark(reader)

    def forget(self, descriptor: int, reader: Reader) -> None:
        self._loop.remove_reader(descriptor)
        self._due.pop(reader, None)

    def soon(self, action: Callable[[], None]) -> None:
        self._loop.call_later(_SETTLE_SECONDS, action)

    async def receive(self, wait: bool = True) -> list[Any]:
        """Whatever has happened. With `wait`, that is at least one event."""
        if not wait or time.monotonic() - self._yielded > _YIELD_SECONDS:
            await asyncio.sleep(0)  # a steady flow on one socket must not starve the others, or timers
            self._yielded = time.monotonic()
        while True:
            events = self._collect()
            if events or not wait:
                return events
            if self._due or self._posted:
                await asyncio.sleep(0)
                continue
            self._waiter = self._loop.create_future()
            await self._waiter
            self._yielded = time.monotonic()

    def close(self) -> None:
        self._timer.cancel()

    def _wake(self) -> None:
        waiter = self._waiter
        self._waiter = None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)

    def _tick(self) -> None:
        self.post(Tick())
        self._timer = self._loop.call_later(TICK_SECONDS, self._tick)

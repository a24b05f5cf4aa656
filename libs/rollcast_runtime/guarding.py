"""Running an env in child processes, so that a hang or a crash does not take down the parent."""

import contextlib
import heapq
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from multiprocessing.connection import wait
from typing import Any

from rollcast_runtime.crashes import BUILD_SECONDS
from rollcast_runtime.pacing import Lap, Stopwatch
from rollcast_runtime.processes import Child, to_parent

Send = Callable[..., None]
"""Sends its arguments to the parent as results. With none, it only shows that the child is alive."""

_TICK_SECONDS = 0.1
_AHEAD = 8
"""How many results per child may be buffered while an earlier episode is unfinished."""


class EnvLost(Exception):
    """An env has hung, or ended its process."""

    @classmethod
    def hung(cls, seconds: float) -> "EnvLost":
        return cls(f"the env hung for more than {seconds:g} s: see env.step_timeout")


class _Guarded:
    """A child with a timeout: long enough to build an env at first, and `timeout` seconds after that.

    The timeout counts ticks instead of clock time, so that pausing both processes does not look like a hang.
    """

    def __init__(self, role: str, work: Callable[[Send], None], timeout: float, given: Iterable[str]) -> None:
        self.child = Child(role, partial(_send_results, work), "fork", given=given)
        self.is_done = False
        self.waits = False  # its env spends its time waiting
        self._timeout = timeout
        self._left = max(timeout, BUILD_SECONDS)

    def results(self, ticks: float) -> tuple[Any, ...]:
        """The results that have arrived. Raises EnvLost, or the error that the child ended with."""
        if not self.child.has_spoken():
            self._left -= _TICK_SECONDS * ticks
            if self._left < -_TICK_SECONDS:
                raise EnvLost.hung(self._timeout)
            return ()
        try:
            results, self.waits = self.child.connection.recv()
        except (EOFError, ConnectionError):
            self.child.poll(self._timeout)
            raise self.child.error() or EnvLost("the env ended its process") from None
        self._left = self._timeout
        self.is_done = results is None
        return results or ()


def guarded(
    role: str, work: Callable[[Send], None], timeout: float, given: Iterable[str] = ()
) -> Iterator[Any]:
    """Run `work` in a child process, and yield the results that it sends."""
    guard = _Guarded(role, work, timeout, given)
    with contextlib.closing(guard.child):
        while not guard.is_done:
            yield from guard.results(ticks=not guard.child.has_spoken(_TICK_SECONDS))


def _send_results(work: Callable[[Send], None]) -> None:
    last_sent, calls, stopwatch, total = float("-inf"), 0, None, Lap(0.0, 0.0)

    def send(*results: Any) -> None:
        nonlocal last_sent, calls, stopwatch, total
        calls += 1
        if results or time.monotonic() - last_sent > _TICK_SECONDS:
            last_sent = time.monotonic()
            lap = stopwatch.lap() if stopwatch else Lap(0.0, 0.0)
            stopwatch = stopwatch or Stopwatch()
            total = Lap(total.elapsed + lap.elapsed, total.computing + lap.computing)
            to_parent().send((results, total.waiting > _TICK_SECONDS and total.mostly_waits(calls)))

    work(send)
    to_parent().send((None, False))


Play = Callable[[Iterator[int], Callable[[], None]], Iterator[Any]]
"""Takes episode numbers and a function to call at each step, and yields each episode's result.

A result that is a string describes a fault, and must be the last.
"""


class GuardedEpisodes:
    """Rolls out episodes in one child, or in up to `most` children if the env turns out to wait."""

    def __init__(self, play: Play, episodes: int, most: int, timeout: float, given: Iterable[str]) -> None:
        self._start = partial(_Guarded, "player", partial(_play_assigned, play), timeout, given)
        self._episodes = episodes
        self._most = most
        self._waits = False
        self._unplayed = list(range(episodes))  # a heap
        self._playing: dict[_Guarded, int | None] = {}  # None while a child is idle
        self._leaving: list[_Guarded] = []
        self._unproven: set[_Guarded] = set()  # extra children that have not yet given a result
        self._results: dict[int, Any] = {}

    def __iter__(self) -> Iterator[Any]:
        """Each episode's result, in order. If the env hung or crashed, the result is a message."""
        try:
            for episode in range(self._episodes):
                while episode not in self._results:
                    self._hand_out(episode + _AHEAD * self._most)
                    self._listen()
                yield self._results.pop(episode)
            for guard in list(self._playing):
                self._dismiss(guard)
            while self._leaving:
                self._listen()
        finally:
            for guard in (*self._playing, *self._leaving):
                guard.child.close()

    def _hand_out(self, end: int) -> None:
        idle = [guard for guard, episode in self._playing.items() if episode is None]
        while self._unplayed and self._unplayed[0] < end:
            if not idle:
                if len(self._playing) + len(self._leaving) >= (self._most if self._waits else 1):
                    return
                idle.append(added := self._start())
                self._unproven |= {added} if self._playing else set()
            self._playing[guard := idle.pop()] = episode = heapq.heappop(self._unplayed)
            with contextlib.suppress(OSError):  # it has died, which `_listen` finds
                guard.child.connection.send(episode)

    def _listen(self) -> None:
        guards = [*self._playing, *self._leaving]
        began = time.monotonic()
        wait([guard.child.connection for guard in guards], _TICK_SECONDS)
        ticks = min(1.0, (time.monotonic() - began) / _TICK_SECONDS)
        for guard in guards:
            try:
                for result in guard.results(ticks * (self._playing.get(guard, 0) is not None)):
                    self._take(guard, result)
            except Exception as error:
                if not isinstance(error, EnvLost) and guard not in self._unproven:
                    raise
                guard.is_done = True
                self._take(guard, str(error))
            self._waits |= guard.waits
            if guard.is_done:
                guard.child.close()
                if (episode := self._playing.pop(guard, None)) is not None:  # its env could not be rebuilt
                    heapq.heappush(self._unplayed, episode)
                self._leaving = [other for other in self._leaving if other is not guard]

    def _take(self, guard: _Guarded, result: Any) -> None:
        episode, failed = self._playing.get(guard), isinstance(result, str)
        if episode is not None and failed and guard in self._unproven:  # the machine may not fit another env
            heapq.heappush(self._unplayed, episode)
            self._most = max(1, min(self._most, len(self._playing)) - 1)
        elif episode is not None:
            self._results[episode] = result
        if guard in self._playing:
            self._playing[guard] = None
            self._unproven -= set() if failed else {guard}
            if failed:
                self._dismiss(guard)

    def _dismiss(self, guard: _Guarded) -> None:
        del self._playing[guard]
        self._leaving.append(guard)
        with contextlib.suppress(OSError):
            guard.child.connection.send(None)


def _play_assigned(play: Play, send: Send) -> None:
    for result in play(iter(to_parent().recv, None), send):
        send(result)

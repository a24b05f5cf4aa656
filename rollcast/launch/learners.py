"""A run's learners, which live and die together."""

import signal
import time
from collections.abc import Sequence
from typing import Protocol

from rollcast.launch.children import Child
from rollcast_proto.errors import RollcastError

_LEAST_GRACE_SECONDS = 5.0


class Follower(Protocol):
    """A rank other than 0, as a child or on Ray."""

    def start(self) -> None: ...

    def poll(self) -> int | None: ...

    def error(self) -> RollcastError | None: ...

    def kill(self) -> None: ...


class Learners:
    """Rank 0 notices the loss of another, saves and ends. All then start again."""

    def __init__(self, leader: Child, followers: Sequence[Follower], peer_timeout: float) -> None:
        self._leader = leader
        self._followers = followers
        self._grace = max(_LEAST_GRACE_SECONDS, peer_timeout)
        self._deadline = float("inf")

    def keep_alive(self) -> None:
        """If one has ended with an error, raise that."""
        leader = self._leader
        if leader.poll() is None:
            return self._watch_followers()
        if not leader.done:
            for follower in self._followers:
                follower.kill()
        before = leader.pid
        leader.keep_alive()
        if leader.pid != before:
            self._deadline = float("inf")
            for follower in self._followers:
                follower.start()

    def _watch_followers(self) -> None:
        for follower in self._followers:
            if error := follower.error():  # it could not even start
                raise error
            if follower.poll():
                self._deadline = min(self._deadline, time.monotonic() + self._grace)
        if time.monotonic() > self._deadline:  # it is rank 0 that hangs
            self._leader.signal(signal.SIGKILL)

"""What goes into a forward pass. A state machine with no sockets and no clock."""

from collections.abc import Collection
from typing import NamedTuple

from rollcast_proto.messages import Request


class Waiting(NamedTuple):
    peer: bytes
    request: Request
    arrived: float


class Batcher:
    """Holds one request per group, so the queue is bounded. Group g always takes slot g mod slots."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._queues: dict[int, dict[int, Waiting]] = {}  # by version, then by group, oldest first
        self._versions: dict[int, int] = {}  # by group

    def __len__(self) -> int:
        return len(self._versions)

    def add(self, waiting: Waiting) -> bool:
        """False if a later request of the same group is waiting. An earlier one is replaced."""
        request = waiting.request
        if (version := self._versions.get(request.group)) is not None:
            held = self._queues[version][request.group].request
            if (held.lease, held.step) > (request.lease, request.step):
                return False
            self._remove(version, request.group)
        self._versions[request.group] = request.version
        self._queues.setdefault(request.version, {})[request.group] = waiting
        return True

    def take(self, loaded: Collection[int]) -> list[Waiting]:
        """Whatever fits one pass of the oldest `loaded` version with work. It never waits to fill up."""
        versions = [version for version in self._queues if version in loaded]
        if not versions:
            return []
        version = min(versions)
        batch: dict[int, Waiting] = {}
        for group, waiting in self._queues[version].items():
            batch.setdefault(group % self._slots, waiting)
            if len(batch) == self._slots:
                break
        for waiting in batch.values():
            self._remove(version, waiting.request.group)
        return list(batch.values())

    def cancel(self, group: int) -> None:
        if group in self._versions:
            self._remove(self._versions[group], group)

    def discard_before(self, version: int) -> None:
        """Older versions will never come back; only a holder of a dead lease can ask for one."""
        for old in [old for old in self._queues if old < version]:
            for group in self._queues.pop(old):
                del self._versions[group]

    def _remove(self, version: int, group: int) -> None:
        del self._versions[group], self._queues[version][group]
        if not self._queues[version]:
            del self._queues[version]

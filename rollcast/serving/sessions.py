"""The server's state between requests: sessions, and recent responses by id."""

import time
from collections import OrderedDict
from typing import Generic, NamedTuple, TypeVar

from rollcast_proto.spaces import Array

T = TypeVar("T")


class SessionState(NamedTuple):
    stacks: list[Array] | None  # for each part, the frames that the policy last saw
    state: Array | None  # the recurrent network's hidden state


class ExpiringCache(Generic[T]):
    """Holds up to `most` values, each for `seconds` after it was set. The oldest is evicted first."""

    def __init__(self, most: int, seconds: float) -> None:
        self._most, self._seconds = most, seconds
        self._values: OrderedDict[str, tuple[float, T]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._values)

    def get(self, key: str) -> T | None:
        found = self._values.get(key)
        return found[1] if found and found[0] > time.monotonic() else None

    def set(self, key: str, value: T) -> None:
        self._values[key] = time.monotonic() + self._seconds, value
        self._values.move_to_end(key)
        if len(self._values) > self._most:
            self._values.popitem(last=False)

    def forget(self, key: str) -> None:
        self._values.pop(key, None)

    def prune(self) -> None:
        while self._values and self.get(next(iter(self._values))) is None:
            self._values.popitem(last=False)

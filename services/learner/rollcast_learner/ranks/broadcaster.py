"""Rank 0's commands to the other ranks, and the heartbeat that detects a lost rank.

These use their own thread and channel, so the heartbeat continues while the learners wait for a horizon.
"""

import contextlib
import json
import queue
import threading
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import distributed

from rollcast_learner.ranks.group import RankGroup
from rollcast_proto.codec import Frame
from rollcast_proto.errors import RollcastError
from rollcast_runtime.system import block_signals

Order = Sequence[Frame]
"""A command from rank 0: its kind and details as JSON, followed by any data frames."""

_HEARTBEATS_PER_TIMEOUT = 10
_PIECE_BYTES = 1 << 22
"""Orders are sent in pieces of this size. The timeout applies per piece, so large orders do not hit it."""
_END = -1


class Broadcaster:
    """Sends or receives orders. A `RankGroup` collective follows each, so at most one is ever queued."""

    def __init__(
        self, group: RankGroup, on_end: Callable[[int | RollcastError], None] = lambda end: None
    ) -> None:
        """`on_end` is called from the thread, with rank 0's exit status or with what went wrong."""
        self.group = group
        self.stop_signal = 0
        """Set this on any rank to request a stop. The heartbeat copies it to all ranks."""
        self.failure: RollcastError | None = None
        """Set, from the thread, once a rank is gone."""
        self._on_end = on_end
        self._channel = group.new_channel("orders")
        self._orders: queue.SimpleQueue[Order | int] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="broadcaster", daemon=True)
        self._thread.start()

    def send(self, kind: str, details: Any, *data: Frame) -> None:
        self._orders.put([json.dumps([kind, details]).encode(), *data])

    def receive(self) -> tuple[str, Any, list[bytes]]:
        """The next order. This waits for as long as rank 0's heartbeat continues."""
        order = self._orders.get()
        assert isinstance(order, list)
        kind, details = json.loads(order[0])
        return kind, details, order[1:]

    def end(self, status: int) -> None:
        """Have the other ranks exit."""
        self._orders.put(status)
        self._thread.join(2 * self.group.timeout)

    def _run(self) -> None:
        block_signals()
        try:
            while (status := self._round()) is None:
                pass
        except RollcastError as error:
            self.failure = error
            return self._on_end(error)
        self._on_end(status)

    def _round(self) -> int | None:
        """Transmit one order, or just a heartbeat. Returns the exit status once there is one."""
        order: Order | int = ()
        if not self.group.rank:
            with contextlib.suppress(queue.Empty):
                order = self._orders.get(timeout=self.group.timeout / _HEARTBEATS_PER_TIMEOUT)
        count, status = (_END, order) if isinstance(order, int) else (len(order), 0)
        heads = self.group.gather_tensors(self._channel, torch.tensor([count, status, self.stop_signal]))
        if asked := int(heads[:, 2].max()):
            self.stop_signal = asked
        count, status, _ = heads[0].tolist()
        if count == _END:
            return int(status)
        if count and self.group.rank:
            self._orders.put(self._take(count))
        elif count:
            assert not isinstance(order, int)
            self._broadcast(np.array([len(frame) for frame in order]))
            self._broadcast(np.frombuffer(bytearray().join(order), np.uint8))
        return None

    def _take(self, count: int) -> list[bytes]:
        self._broadcast(sizes := np.empty(count, np.int64))
        self._broadcast(data := np.empty(sizes.sum(), np.uint8))
        return [data[first:end].tobytes() for first, end in pairwise([0, *sizes.cumsum()])]

    def _broadcast(self, array: np.typing.NDArray[np.generic]) -> None:
        with self.group.watching():
            for piece in torch.from_numpy(array).split(_PIECE_BYTES):
                self._channel.broadcast([piece], distributed.BroadcastOptions()).wait()

"""A ring of raw transitions. Rows are numbered from the start of the run, so any stretch can be saved."""

import math
from collections.abc import Mapping

import numpy as np
import structlog

from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import Array
from rollcast_runtime.machine import size_text, usable_memory

log = structlog.get_logger()

Layout = Mapping[str, tuple[tuple[int, ...], np.dtype[np.generic]]]

_MEMORY_SHARE = 0.8


class ReplayBuffer:
    def __init__(self, capacity: int, layout: Layout) -> None:
        row = sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values())
        room = int(usable_memory() * _MEMORY_SHARE)
        if capacity * row > room:
            raise UsageError(
                f"sac.buffer is {capacity:,} transitions, which need {size_text(capacity * row)} of memory, "
                f"but this machine can spare {size_text(room)}. Lower it to {room // row:,} or less."
            )
        log.info("replay buffer", transitions=capacity, memory=size_text(capacity * row))
        self.capacity, self.row_bytes = capacity, row
        self.written = 0
        self._columns = {name: np.zeros((capacity, *shape), dtype) for name, (shape, dtype) in layout.items()}

    def __len__(self) -> int:
        return min(self.written, self.capacity)

    def add(self, rows: Mapping[str, Array]) -> None:
        count = len(next(iter(rows.values())))
        places = np.arange(self.written, self.written + count) % self.capacity
        for name, column in self._columns.items():
            column[places] = rows[name]
        self.written += count

    def rows(self, numbers: Array) -> dict[str, Array]:
        """Copies of the rows with these numbers, which must still be in the ring."""
        return {name: column.take(numbers % self.capacity, 0) for name, column in self._columns.items()}

    def sample(self, random: np.random.Generator, count: int) -> dict[str, Array]:
        return self.rows(random.integers(len(self), size=count))

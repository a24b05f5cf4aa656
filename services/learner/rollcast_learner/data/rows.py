"""The rows of a replay buffer, which lie in a ring, and how they join into episodes."""

import numpy as np

from rollcast_learner.data.frames import Frames
from rollcast_proto.schema import INFOS
from rollcast_proto.spaces import Array


class Rows:
    """What a sampler and hindsight read of a `ReplayBuffer`.

    Rows are transitions, numbered from the run's start. Each frame is held once, and a row has the numbers
    of its frames. A row's `place` is its step's number times the number of envs, plus its env's, so the
    steps of an episode lie that far apart.
    """

    _frames: Frames

    def __init__(self, capacity: int, spare: int, envs: int) -> None:
        """The ring has `spare` rows beyond the `capacity`."""
        self.capacity = capacity
        self.written = 0
        self._size = capacity + spare
        self._envs = envs
        self._first_row = 0
        self._longest = 0  # no row's age is more
        self._columns: dict[str, Array] = {}

    def __len__(self) -> int:
        return min(self.written - self._first_row, self.capacity)

    @property
    def oldest(self) -> int:
        """The rows from this one up to `written` are here."""
        return self.written - len(self)

    def row_at(self, slots: Array) -> Array:
        """For numbers below the buffer's length, the rows that leave them when divided by that."""
        rows: Array = self.oldest + (slots - self.oldest) % len(self)
        return rows

    def column(self, name: str, rows: Array) -> Array:
        """`actions`, `rewards`, `terminated`, `age`, which counts an episode's steps, or one of your own."""
        return self._columns[name].take(rows % self._size, 0)

    def infos(self, rows: Array) -> dict[str, Array]:
        names = [name for name in self._columns if name.startswith(f"{INFOS}.")]
        return {name.partition(".")[2]: self.column(name, rows) for name in sorted(names)}

    def frames_of(self, side: str, part: int, rows: Array) -> Array:
        """One part's newest frames, in what the rows had `seen` or `reached`."""
        return self._frames.of_part(part, self.column(side, rows)[..., -1])

    def along(self, rows: Array, steps: Array | int) -> Array:
        """The rows that lie so many `steps` later in the same episodes, or earlier. -1 is none."""
        wanted, oldest = self.column("place", rows) + np.multiply(steps, self._envs), self.oldest
        places, first = self._columns["place"], oldest % self._size
        if places[(self.written - 1) % self._size] - places[first] == len(self) - 1:  # no step was left out
            found = oldest + wanted - places[first]
        else:
            older = places[first : first + len(self)]
            found = (
                oldest + older.searchsorted(wanted) + places[: len(self) - len(older)].searchsorted(wanted)
            )
        here = (oldest <= found) & (found < self.written) & (self.column("place", found) == wanted)
        return np.where(here & (self.column("age", found) == self.column("age", rows) + steps), found, -1)

    def steps_left(self, rows: Array) -> Array:
        """How many rows of its episode follow each of these."""
        steps = np.zeros(rows.shape, np.int64)
        for bit in reversed(range(self._longest.bit_length())):
            steps += (self.along(rows, steps + (1 << bit)) >= 0) << bit
        return steps

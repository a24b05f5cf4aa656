"""The rows of a replay buffer, and how they link into episodes."""

import numpy as np

from rollcast_learner.data.frames import Frames
from rollcast_proto.schema import INFOS
from rollcast_proto.spaces import Array


class Rows:
    """The part of a `ReplayBuffer` that samplers and hindsight read.

    Rows are transitions, numbered from the run's start. Each frame is stored once, and a row holds the
    numbers of its frames. A row's `place` is its step number times the number of envs, plus its env's index,
    so consecutive steps of an episode are that number of envs apart.
    """

    _frames: Frames

    def __init__(self, capacity: int, spare: int, envs: int) -> None:
        """The ring buffer has `spare` rows beyond its `capacity`."""
        self.capacity = capacity
        """The most transitions that the buffer holds."""
        self.written = 0
        """The number of transitions ever added, which is also the number of the next row."""
        self._size = capacity + spare
        self._envs = envs
        self._first_row = 0
        self._longest = 0  # an upper bound on every row's age
        self._columns: dict[str, Array] = {}

    def __len__(self) -> int:
        return min(self.written - self._first_row, self.capacity)

    @property
    def oldest(self) -> int:
        """The number of the oldest row. The buffer holds the rows from this one up to `written`."""
        return self.written - len(self)

    def row_at(self, slots: Array) -> Array:
        """Map `slots` in [0, len(buffer)) to the stored rows for which row % len(buffer) == slot."""
        rows: Array = self.oldest + (slots - self.oldest) % len(self)
        return rows

    def column(self, name: str, rows: Array) -> Array:
        """Return one column's values for these `rows`.

        `name` is `actions`, `rewards`, `terminated`, `age` (the step number within the episode), or a column
        that you have added.
        """
        return self._columns[name].take(rows % self._size, 0)

    def infos(self, rows: Array) -> dict[str, Array]:
        """Return the values of `env.step_keys` for these `rows`, by key."""
        names = [name for name in self._columns if name.startswith(f"{INFOS}.")]
        return {name.partition(".")[2]: self.column(name, rows) for name in sorted(names)}

    def frames_of(self, side: str, part: int, rows: Array) -> Array:
        """Return the newest frame of the observation's part with the index `part`, for these `rows`.

        `side` is `"seen"` for the observation before the step, or `"reached"` for the one after it.
        """
        return self._frames.of_part(part, self.column(side, rows)[..., -1])

    def along(self, rows: Array, steps: Array | int) -> Array:
        """Return the rows `steps` later in the same episodes, or -1 where the buffer has none.

        A negative `steps` goes back in time.
        """
        wanted, oldest = self.column("place", rows) + np.multiply(steps, self._envs), self.oldest
        places, first = self._columns["place"], oldest % self._size
        if places[(self.written - 1) % self._size] - places[first] == len(self) - 1:  # no step was left out
            found = oldest + wanted - places[first]
        else:
            older = places[first : first + len(self)]
            newer = places[: len(self) - len(older)]
            found = oldest + older.searchsorted(wanted) + newer.searchsorted(wanted)
        here = (oldest <= found) & (found < self.written) & (self.column("place", found) == wanted)
        return np.where(here & (self.column("age", found) == self.column("age", rows) + steps), found, -1)

    def steps_left(self, rows: Array) -> Array:
        """Return how many later steps of its episode the buffer holds, for each of these `rows`."""
        steps = np.zeros(rows.shape, np.int64)
        for bit in reversed(range(self._longest.bit_length())):
            steps += (self.along(rows, steps + (1 << bit)) >= 0) << bit
        return steps

"""The collective operations that an update needs. `ranks/group.py` implements them for several learners."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


class Ranks:
    """The operations for a single learner. With several, all must make the same calls in the same order."""

    rank = 0
    size = 1
    sent_bytes = 0
    """The bytes of gradients that this rank has sent."""

    def deal(self, flat: Tensor) -> Sequence[Tensor]:
        """All-to-all: split `flat` among the ranks, and return this rank's part from every rank, in order."""
        return [flat]

    def join(self, part: Tensor, flat: Tensor) -> None:
        """All-gather: fill `flat` with every rank's `part`."""
        flat.copy_(part)

    def confirm(self) -> None:
        """Raise unless every `deal` and `join` so far has succeeded. On a GPU they are asynchronous."""

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's `value`, which must be JSON-serialisable."""
        return [value]


ALONE = Ranks()

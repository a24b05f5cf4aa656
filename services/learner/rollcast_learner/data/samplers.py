"""Samplers, which choose the rows of a replay buffer that are trained on."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollcast_learner.data.rows import Rows
from rollcast_proto.spaces import Array

_BRANCHING = 16
_ERROR_FLOOR = 0.01
"""This fraction of the batch's mean error is added to every error, so that no priority is 0."""


class Sampler:
    """Chooses the rows of a `ReplayBuffer` to train on. This base class samples uniformly.

    Subclass it, and assign an instance to `self.buffer.sampler` in your algorithm's `setup`. Whatever it
    keeps on `self` is checkpointed.
    """

    def draw(self, buffer: Rows, random: np.random.Generator, count: int) -> tuple[Array, Array]:
        """Return `count` row numbers, and each row's weight in the loss, as two arrays.

        The rows must be from `buffer.oldest` up to `buffer.written`. Take all randomness from `random`.
        """
        return buffer.row_at(random.integers(len(buffer), size=count)), np.ones(count, np.float32)

    def set_errors(self, buffer: Rows, rows: Array, errors: Array) -> None:
        """Receive the TD errors of a batch's `rows`, before the next batch is sampled.

        `OffPolicy` calls this if the loss hands back `errors`, as the built-in losses do.
        """


class PrioritySampler(Sampler):
    """Prioritised replay (Schaul et al. 2016): a row's probability follows |TD error| ** `exponent`.

    A new row gets the highest recent priority. With an exponent of 0 no priorities are kept, and the newest
    row is exp(`recency`) times as likely as the oldest.
    """

    def __init__(self) -> None:
        self.exponent = 0.0
        self.recency = 0.0
        self.correction = 1.0
        """The exponent β of the importance weights. At 1, they remove all of the bias."""
        self._tree: SumTree | None = None
        self._known = 0  # the rows before this one have priorities
        self._highest = 0.0

    def draw(self, buffer: Rows, random: np.random.Generator, count: int) -> tuple[Array, Array]:
        if self.recency and not self.exponent:
            ages = np.log1p(random.random(count) * np.expm1(-self.recency)) / -self.recency
            newest_first = np.minimum(ages * len(buffer), len(buffer) - 1).astype(np.int64)
            return buffer.written - 1 - newest_first, np.ones(count, np.float32)
        if not (self.exponent and self._highest):
            return super().draw(buffer, random, count)
        tree = self._updated_tree(buffer)
        slots = tree.find(random.permutation((np.arange(count) + random.random(count)) / count))
        weights = tree.leaves[slots] ** -self.correction
        return buffer.row_at(slots), (weights / weights.mean()).astype(np.float32)

    def set_errors(self, buffer: Rows, rows: Array, errors: Array) -> None:
        sizes = np.abs(errors, dtype=np.float64)
        if self.exponent and 0 < sizes.mean() < np.inf:
            priorities = ((sizes + _ERROR_FLOOR * sizes.mean()) ** self.exponent).astype(np.float32)
            self._highest = float(np.float32(max(0.99 * self._highest, priorities.max())))
            slots, first = np.unique(rows % buffer.capacity, return_index=True)
            self._updated_tree(buffer).set(slots, priorities[first])

    def state_dict(self) -> dict[str, Any]:
        leaves = np.zeros(0) if self._tree is None else self._tree.leaves[: self._known]
        return {"priorities": leaves.astype(np.float32), "known": self._known, "highest": self._highest}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._known, self._highest = state["known"], state["highest"]
        self._tree = SumTree(state["priorities"]) if self._known else None

    def _updated_tree(self, buffer: Rows) -> "SumTree":
        if self._tree is None or self._known > buffer.written:  # as when damaged chunks have been left out
            self._tree, self._known = SumTree(np.zeros(1)), 0
        if len(self._tree.leaves) < len(buffer):
            room = min(2 * len(buffer), buffer.capacity)
            self._tree = SumTree(np.pad(self._tree.leaves, (0, room - len(self._tree.leaves))))
        if self._known < buffer.written:
            new = np.arange(max(self._known, buffer.oldest), buffer.written)
            self._tree.set(new % buffer.capacity, self._highest)
            self._known = buffer.written
        return self._tree


class SumTree:
    """A sum tree. Nodes are recomputed from their children, so their bits depend only on the leaves."""

    def __init__(self, leaves: Array) -> None:
        self._levels: list[Array] = []  # each [nodes of the level above, children], from the leaves up
        level = leaves.astype(np.float64)
        while len(level) > 1 or not self._levels:
            self._levels.append(np.pad(level, (0, -len(level) % _BRANCHING)).reshape(-1, _BRANCHING))
            level = self._levels[-1].cumsum(1)[:, -1]
        self.leaves = self._levels[0].reshape(-1)[: len(leaves)]

    def set(self, slots: Array, values: Array | float) -> None:
        for level in self._levels:
            level.reshape(-1)[slots] = values
            slots = slots // _BRANCHING
            values = level.take(slots, 0).cumsum(1)[:, -1]

    def find(self, shares: Array) -> Array:
        """The leaves at which the cumulative sum passes these fractions of the total. None is 0."""
        nodes, rows = np.zeros(len(shares), np.int64), np.arange(len(shares))
        left = shares * self._levels[-1].cumsum()[-1]
        for level in reversed(self._levels):
            sums = level.take(nodes, 0).cumsum(1)
            left = np.minimum(left, np.nextafter(sums[:, -1], 0))  # rounding may have carried it past them
            child = (sums <= left[:, None]).sum(1)
            left = left - np.where(child, sums[rows, child - 1], 0)
            nodes = nodes * _BRANCHING + child
        return nodes

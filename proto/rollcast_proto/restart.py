"""Restart points: the learner builds them from fragments, and env servers replay them."""

import zlib
from collections.abc import Iterable

import numpy as np

from rollcast_proto.mapping import joined_log
from rollcast_proto.messages import Fragment, RestartPoint
from rollcast_proto.spaces import Array

MAX_REPLAY_STEPS = 50_000
"""An env that has gone longer than this without a seed is not replayed."""


def checksum(frames: Iterable[Array]) -> int:
    value = 0
    for frame in frames:
        value = zlib.crc32(np.ascontiguousarray(frame).data, value)
    return value


def rows_of(point: RestartPoint, rows: slice) -> RestartPoint:
    """Cut a restart point down to some of its envs. The checksum is lost, as it covers the whole group."""
    first = len(point.ends) - int(point.ages[rows].max())
    return RestartPoint(
        seeds=point.seeds[rows],
        ages=point.ages[rows],
        actions=point.actions[first:, rows],
        rewards=point.rewards[first:, rows],
        ends=point.ends[first:, rows],
        checksum=0,
        state=None if point.state is None else point.state[rows],
    )


def advance(point: RestartPoint | None, fragment: Fragment) -> RestartPoint | None:
    """Advance a restart point to the end of `fragment`. Returns None if the envs cannot be replayed."""
    length = int(fragment.ages.max())
    earlier = length - len(fragment.columns["ends"])
    if length > MAX_REPLAY_STEPS or earlier > (len(point.ends) if point else 0):
        return None

    def log(name: str) -> Array:
        new = fragment.columns[name]
        if earlier <= 0:
            return new[-earlier:].copy()
        return joined_log(getattr(point, name)[-earlier:], new)

    return RestartPoint(
        seeds=fragment.seeds,
        ages=fragment.ages,
        actions=log("actions"),
        rewards=log("rewards"),
        ends=log("ends"),
        checksum=checksum(frames[-1] for frames in fragment.frames),
        state=fragment.last_state,
    )

"""The steps of a dataset as named columns, and the interface of each format's reader."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rollcast_learner.datasets.arrays import INFO, Arrays, DataError
from rollcast_learner.datasets.joins import episode_order, fingerprints, gaps_in, segment_starts
from rollcast_learner.datasets.spaces import require_declared
from rollcast_proto.columns import ColumnsConfig
from rollcast_proto.config import EnvConfig
from rollcast_proto.packing import widened_for
from rollcast_proto.padding import array_parts, item_counts, label
from rollcast_proto.spaces import Array, EnvSpec, Part
from rollcast_runtime.machine import size_text, usable_memory

MASKS = "masks"
PROBABILITY = "probability"
"""The extra that holds the probability with which each logged action was chosen."""


@dataclass
class Steps:
    """N steps, in E segments of consecutive rows. A segment is an episode, or a part of one between gaps.

    `observed` may have E more rows: the observation that follows each segment's last step.
    """

    observed: dict[str | int, Array]  # [N + E, ...]: each part's frames by its place, and any `masks`
    columns: dict[str, Array]  # [N, ...]: `actions`, `terminated`, and any `rewards`, infos and extras
    ends: Array  # [N]: the last step of each segment
    unclear_ends: str | None = None  # an error text, if the kinds of episode end are ambiguous
    unclear_order: str | None = None  # an error text, if the rows may be out of order
    following: Array | None = None  # [N]: the row of the next step or -1, where rows may be out of order
    unjoined: int = 0  # the number of steps in mid-episode whose `following` is -1
    partial: Array | None = None  # [N]: the rows of episodes that lack some of their steps

    @property
    def frames(self) -> list[Array]:
        return [array for name, array in self.observed.items() if name != MASKS]

    def sha256(self, parts: Sequence[Part] = ()) -> str:
        """The hash of the steps. It omits the padding of `parts`, so it is unchanged when a bound grows."""
        frames, columns = self.frames, dict(self.columns)
        for place, part in enumerate(parts):
            if part.padded:
                frames[place] = frames[place][:, : item_counts(part, frames[place]).max()]
        fixed = [columns.pop(name, None) for name in ("actions", "rewards", "terminated")]
        for name in [name for name in columns if name.startswith(INFO)]:
            if np.array_equal(single := columns[name].astype(np.float32), columns[name]):
                columns[name] = single
        digest = hashlib.sha256()
        for array in (*frames, self.observed.get(MASKS), *fixed, self.ends, *columns.values()):
            digest.update(b"none" if array is None else np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def reached(self) -> Array:
        """The index [N] of each step's next observation, or of its own if the next is unknown."""
        count = len(self.ends)
        frames, lasts = np.arange(1, count + 1, dtype=np.int32), np.flatnonzero(self.ends)
        frames[lasts] = count + np.arange(len(lasts)) if len(self.observed[0]) > count else lasts
        return frames

    def arranged(self, order: Array, ends: Array) -> "Steps":
        """A copy with the rows in this `order`, in segments with these `ends`."""
        frames = np.concatenate([order, self.reached()[order[ends]]])
        observed = {name: array[frames] for name, array in self.observed.items()}
        columns = {name: column[order] for name, column in self.columns.items()}
        return Steps(observed, columns, ends, partial=None if self.partial is None else self.partial[order])

    def in_episode_order(self) -> "Steps":
        if self.following is None or not (self.ends & (self.following >= 0)).any():
            return self
        order = episode_order(self.following)
        return self.arranged(order, gaps_in(self.following, order))

    def starts(self) -> Array:
        """The first row of each segment."""
        return segment_starts(self.ends)

    def lengths(self) -> Array:
        return np.diff(self.starts(), append=len(self.ends))

    def segment_hashes(self, parts: Sequence[Part]) -> Array:
        """A 64-bit hash of each segment's actions in order, and its first, middle and last observations.

        It is independent of the file. `parts` are the observation's.
        """
        starts, lengths = self.starts(), self.lengths()
        samples = [
            own[rows].astype(np.float32)
            for own, part in zip(self.frames, parts, strict=True)
            for rows in (starts, starts + lengths // 2, starts + lengths - 1)
            if not part.padded
        ]
        steps = (np.arange(len(self.ends)) - np.repeat(starts, lengths)).astype(np.int32)
        actions = fingerprints([self.columns["actions"], steps])
        actions ^= actions >> np.uint64(32)  # fingerprints are linear, so their plain sum has no order
        hashes: Array = np.add.reduceat(actions, starts)
        return hashes + fingerprints(samples) if samples else hashes


class Reader(ABC):
    """Reads one dataset format."""

    unread: dict[str, None]
    """After `steps`, the names of the arrays that the run has no use for."""

    @abstractmethod
    def spec(self, columns: ColumnsConfig, env: EnvConfig, earlier: EnvSpec | None) -> EnvSpec:
        """The spaces of a run that has no env. `earlier` are those of the run that it starts from."""

    @abstractmethod
    def pieces(self, spec: EnvSpec) -> Iterator[Arrays]:
        """The raw arrays, in one piece or in one for each episode."""

    @abstractmethod
    def steps(self, spec: EnvSpec, info_keys: Sequence[str]) -> Steps: ...

    def widened(self, spec: EnvSpec) -> EnvSpec:
        """`spec`, with each float32 Box widened to 64 bits if the data needs that precision."""
        first = next(self.pieces(spec))

        def values_of(part: Part) -> Array:
            names = first.present([label("observations", own) for own in array_parts(part)])
            return np.concatenate([np.zeros(0, np.float32), *(first.read(name).ravel() for name in names)])

        return widened_for(spec, values_of)

    def require_declared(self, spec: EnvSpec, columns: ColumnsConfig) -> None:
        require_declared(spec, columns)

    def require_understood(self) -> None:
        """After `steps`, refuse an unread array that may change what the others mean."""
        return None

    def as_in_format_3(self, steps: Steps, spec: EnvSpec) -> Steps:
        """A copy of the steps as run format 3 read them, to recognise the hash that it recorded."""
        return replace(steps, observed=dict(steps.observed))


def require_room(size: int) -> None:
    if size > (room := usable_memory()):
        raise DataError(
            f"it needs {size_text(size)} of memory, but there is {size_text(room)}. Use fewer episodes."
        )


def frame_bytes(spec: EnvSpec) -> int:
    return sum(part.size * part.wire_dtype.itemsize for part in spec.observation)

"""A baseline for each step of an episode, where episodes terminate at a fixed length that is not observed.

The return then depends on the steps that are left. The critic infers them from whatever drifts during an
episode, such as a store that fills. GAE then rewards actions that make an episode look nearly over, although
they end it no sooner. The baseline takes that part of the return off the critic.
"""

import numpy as np
import structlog

from rollcast_learner.data.horizon import Horizon
from rollcast_proto.spaces import Array

MIN_EPISODES, MIN_SHARE = 4, 0.75
"""A length is a deadline if this many episodes terminated there, and this share of those that reached it."""
REFUTING_EPISODES = 16
"""A length that fails that share over this many episodes never counts. A trained policy may always finish
in the same number of steps, but the untrained one has shown that the env does not end there."""
CLOCK_CORRELATION = 0.999
MAX_SPREAD = 1.1
"""The most that the baseline may vary over an episode, as a multiple of how much the returns do."""
PRIOR_STEPS = 8
"""A step's old baseline weighs as much as this many new samples."""

log = structlog.get_logger()


class DeadlineBaseline:
    def __init__(self) -> None:
        self.ages = np.zeros((1, 1), np.int64)  # [T + 1, N], in the latest horizon
        self.endings = np.zeros(
            (2, 1), np.int64
        )  # by length: the finished episodes, and those that terminated
        self.refuted = np.zeros(1, bool)  # by length
        self.observed = False
        self.table = np.zeros(0)  # by age, or empty with no deadline. Ages past the last one share an entry
        self.moments = np.zeros((3, 0))  # the weight, sum and sum of squares of each age's latest returns

    def watch(self, horizon: Horizon) -> None:
        """Follow the lengths of the episodes. Call this once for each horizon."""
        if self.observed:
            return
        self.ages = horizon.ages(self.ages[-1])
        lengths = self.ages[:-1] + 1
        deadline = self._last_deadline(horizon, lengths)
        if deadline and len(self.table) != deadline + 1:
            self.observed = _shows_a_clock(horizon, lengths[horizon.valid])
            if not self.observed:
                log.info("episodes terminate at a deadline that the observation does not show", step=deadline)
        size = deadline + 1 if deadline and not self.observed else 0
        self.table, self.moments = _resized(self.table, size), _resized(self.moments, size)

    def _last_deadline(self, horizon: Horizon, lengths: Array) -> int:
        """Count the episodes that end in `horizon`, and return the greatest deadline, or 0."""
        ended = horizon.valid & (horizon.terminated | horizon.truncated)
        size = max(len(self.refuted), lengths[ended].max(initial=0) + 1)
        new = [np.bincount(lengths[own], minlength=size) for own in (ended, ended & horizon.terminated)]
        finished, terminated = self.endings = _resized(self.endings, size) + new
        running = np.bincount(self.ages[-1].clip(max=size - 1), minlength=size)
        arrivals = (finished + running)[::-1].cumsum()[::-1]
        outlived = terminated < MIN_SHARE * arrivals
        self.refuted = _resized(self.refuted, size) | (outlived & (arrivals >= REFUTING_EPISODES))
        last = np.flatnonzero((terminated >= MIN_EPISODES) & ~outlived & ~self.refuted).max(initial=0)
        return int(last) if last > 1 else 0

    def values(self) -> tuple[Array, Array]:
        """The baseline [T, N] before each step of the latest horizon, and after it."""
        return self.table.take(self.ages[:-1], mode="clip"), self.table.take(self.ages[:-1] + 1, mode="clip")

    def fit(self, returns: Array, values: Array, weights: Array) -> None:
        """Move each age's baseline by the weighted mean of its errors. All arrays are [T, N]."""
        ages, returns = self.ages[:-1].clip(max=len(self.table) - 1), returns.astype(np.float64)
        errors = returns - values - self.table[ages]
        counts, sums, *moments = (
            np.bincount(ages.ravel(), (weights * own).ravel(), len(self.table))
            for own in (1, errors, returns, returns**2)
        )
        self.table += sums / (counts + PRIOR_STEPS)
        # The baseline and the critic can cancel each other, so an early blow-up would live on in both.
        self.moments[:, ages] = (np.array([counts, *moments]) / counts.clip(1))[:, ages]
        count, total, squares = self.moments.sum(1)
        spread = np.sqrt(max(squares / count - (total / count) ** 2, 0))
        self.table *= min(1.0, MAX_SPREAD * spread / (self.table[:-1].std() or 1.0))

    def centre(self) -> None:
        """Leave the mean to the critic, so that its values are those of an average step."""
        self.table -= self.table[:-1].mean()


def _resized(array: Array, size: int) -> Array:
    """Cut the last axis to `size`, or pad it with zeros."""
    resized = np.zeros((*array.shape[:-1], size), array.dtype)
    resized[..., : array.shape[-1]] = array[..., :size]
    return resized


def _shows_a_clock(horizon: Horizon, lengths: Array) -> bool:
    """Whether some number in the observation is linear in the episode's length so far, which is [B]."""
    clock = lengths - lengths.mean()
    for frames in horizon.frames:
        numbers = frames[horizon.seen[horizon.valid][:, -1]].reshape(len(clock), -1).astype(np.float64)
        numbers -= numbers.mean(0)
        sizes = np.linalg.norm(numbers, axis=0) * np.linalg.norm(clock)
        if (np.abs(clock @ numbers) > CLOCK_CORRELATION * sizes).any():
            return True
    return False

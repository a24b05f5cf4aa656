"""A baseline for each step of an episode, where episodes terminate at a fixed length that is not observed.

The return then depends on the steps that are left. The critic infers them from whatever drifts during an
episode, such as a store that fills. GAE then rewards actions that make an episode look nearly over, although
they end it no sooner. The baseline takes that part of the return off the critic.
"""

import numpy as np

from rollcast_learner.data.horizon import Horizon
from rollcast_proto.spaces import Array

MIN_EPISODES = 4
CLOCK_CORRELATION = 0.999
MAX_SPREAD = 1.1
"""The most that the baseline may vary over an episode, as a multiple of how much the returns do."""
PRIOR_STEPS = 8
"""A step's old baseline weighs as much as this many new samples."""


class DeadlineBaseline:
    def __init__(self) -> None:
        self.ages = np.zeros((1, 1), np.int64)  # [T + 1, N], in the latest horizon
        self.length = 0  # of the longest episode so far
        self.arrivals = self.terminations = 0  # the episodes that became so long, and those that ended there
        self.observed = False
        self.table = np.zeros(0)  # [length + 1] by age, or empty while there is no such deadline
        self.moments = np.zeros((3, 0))  # the weight, sum and sum of squares of each age's latest returns

    def watch(self, horizon: Horizon) -> None:
        """Follow the lengths of the episodes. Call this once for each horizon."""
        self.ages = horizon.ages(self.ages[-1])
        lengths = (self.ages[:-1] + 1) * horizon.valid
        if lengths.max() > self.length:
            self.length, self.arrivals, self.terminations = int(lengths.max()), 0, 0
        last = horizon.valid & (lengths == self.length)
        self.arrivals += int(last.sum())
        self.terminations += int(horizon.terminated[last].sum())
        if self.observed or self.length < 2 or not self.arrivals == self.terminations >= MIN_EPISODES:
            self.table = np.zeros(0)
        elif len(self.table) != self.length + 1:
            self.observed = _shows_a_clock(horizon, lengths[horizon.valid])
            self.table = np.zeros(0 if self.observed else self.length + 1)
            self.moments = np.zeros((3, len(self.table)))

    def values(self) -> tuple[Array, Array]:
        """The baseline [T, N] before each step of the latest horizon, and after it."""
        return self.table.take(self.ages[:-1], mode="clip"), self.table.take(self.ages[:-1] + 1, mode="clip")

    def fit(self, returns: Array, values: Array, weights: Array) -> None:
        """Move each age's baseline by the weighted mean of its errors. All arrays are [T, N]."""
        ages, returns = self.ages[:-1].clip(max=self.length), returns.astype(np.float64)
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

"""Detecting envs that mostly wait, and simulating how `env.count` and `rollout.lag` affect their speed."""

import time
from typing import NamedTuple

import numpy as np

from rollcast_proto.spaces import Array
from rollcast_runtime import system

LEAST_WAIT_SECONDS = 0.0005
"""With a shorter wait per step, overlapping the waits would cost about as much as it saves."""
LAGS = (0, 1, 2, 4, 8)
_ENOUGH = 0.93
"""A lag is recommended if it reaches this fraction of the speed of the highest lag."""
_SIMULATED_HORIZONS = 40
_MOST_SIMULATED_ENVS = 4096


class Lap(NamedTuple):
    elapsed: float
    computing: float
    """Windows counts this in ticks of 16 ms, so only the sum of consecutive laps is meaningful."""

    @property
    def waiting(self) -> float:
        return self.elapsed - self.computing

    def mostly_waits(self, steps: int) -> bool:
        return self.waiting > max(self.computing, steps * LEAST_WAIT_SECONDS)


class Stopwatch:
    """Splits elapsed time into waiting and computing. Time spent queued for a busy core counts as neither."""

    def __init__(self) -> None:
        self._computed, self._began = time.process_time(), self._now()

    def lap(self) -> Lap:
        """The time since the last lap, less that of reading the CPU clock, which may itself wait."""
        elapsed, before = self._now() - self._began, self._computed
        self._computed, self._began = time.process_time(), self._now()
        return Lap(elapsed, self._computed - before)

    def _now(self) -> float:
        return time.perf_counter() - system.queued_seconds()


def busy_share(horizon_seconds: Array, count: int, lag: int, training_seconds: float = 0.0) -> float:
    """The share of the time that envs are in a step, by simulation.

    Each env's time for each horizon is drawn from `horizon_seconds`.
    """
    times = np.random.default_rng(0).choice(
        horizon_seconds, (_SIMULATED_HORIZONS, min(count, _MOST_SIMULATED_ENVS))
    )
    finished, published, means = np.zeros(times.shape[1]), [0.0], []
    for horizon, own in enumerate(times):
        finished = np.maximum(finished, published[max(0, horizon - lag)]) + own
        published.append(max(published[-1], finished.max()) + training_seconds)
        means.append(finished.mean())
    settled = LAGS[-1] + 2  # the warm-up, in which the lag still gives the envs a head start
    return min(1.0, float(times[settled + 1 :].mean(1).sum() / max(means[-1] - means[settled], 1e-9)))


def pacing_advice(horizon_seconds: Array, count: int, lag: int, training_seconds: float = 0.0) -> str:
    """Which `rollout.lag` and `env.count` would give more steps a second, for envs that overlap."""

    def best(envs: int) -> tuple[int, float]:
        shares = {
            own: busy_share(horizon_seconds, envs, own, training_seconds * envs / count) for own in LAGS
        }
        return next(pair for pair in shares.items() if pair[1] >= _ENOUGH * shares[LAGS[-1]])

    now = max(busy_share(horizon_seconds, count, lag, training_seconds), 1e-9)
    (same_lag, same), (more_lag, more) = best(count), best(4 * count)
    texts = []
    if same_lag > lag and same > now / _ENOUGH:
        texts.append(f"rollout.lag={same_lag} would keep them about {same:.0%} busy")
    if (gain := 4 * more / now) > 1.5:
        texts.append(f"env.count={4 * count} at lag {more_lag} would give up to {gain:.1f} times the steps")
    return ", and ".join(texts) or "no other count or lag would help"

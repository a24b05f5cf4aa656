"""Timing of overlapping envs: how busy they are, which are stragglers, and what would help."""

from collections import deque
from typing import Any

import numpy as np

from rollcast_proto.config import Config
from rollcast_proto.spaces import Array
from rollcast_runtime.pacing import pacing_advice

_KEPT_HORIZONS = 8
_LEAST_HORIZONS = 3
_SLOWER = 1.5
"""A straggler has been this many times slower than the median in each of the last few horizons."""
_MOST_NAMED = 5


class EnvTimes:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._seconds: deque[Array] = deque(maxlen=_KEPT_HORIZONS)
        self._fields: dict[str, Any] | None = None

    def add(self, seconds: Array) -> None:
        """[N]: the time that each env spent in the steps of a horizon."""
        self._seconds.append(seconds)
        self._fields = None

    def fields(self, steps_per_second: float | None, training_seconds: float) -> dict[str, Any] | None:
        """The value of `waits` in status.json."""
        if not (self._seconds and steps_per_second):
            return None
        config, seconds = self._config, np.array(self._seconds)
        if self._fields is None:
            slowness = seconds / np.median(seconds, 1, keepdims=True).clip(1e-9)
            recent = slowness[-_LEAST_HORIZONS:]
            always = (recent.min(0) > _SLOWER) & (len(recent) == _LEAST_HORIZONS)
            order = np.argsort(-recent.mean(0))
            self._fields = {
                "step_seconds": float(seconds.mean() / config.rollout.horizon),
                "slowest": {"env": int(slowness[-1].argmax()), "times_median": float(slowness[-1].max())},
                "stragglers": [
                    {"env": int(env), "times_median": float(recent[:, env].mean())}
                    for env in order[always[order]][:_MOST_NAMED]
                ],
                "advice": pacing_advice(
                    seconds.ravel(), config.env.count, config.rollout.lag, training_seconds
                ),
            }
        busy = min(1.0, float(seconds.mean()) * steps_per_second / config.horizon_steps)
        return self._fields | {"busy": busy}

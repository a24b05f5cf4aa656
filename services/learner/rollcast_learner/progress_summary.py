"""A summary of a live run: the return's trend, the success rate, and the algorithm's headline metrics."""

import statistics
from collections.abc import Mapping
from typing import Any

from rollcast_config.algorithms import algorithm_class
from rollcast_proto.config import Config
from rollcast_proto.messages import SUCCESS
from rollcast_runtime.csv_files import REWARD_PER_STEP

TREND_POINTS = 12
_MOST_KEPT = 40 * TREND_POINTS


class ProgressSummary:
    def __init__(self, config: Config) -> None:
        algorithm: Any = algorithm_class(config.algo)
        self._names = algorithm.headline or algorithm.columns[:3]
        self._row: Mapping[str, Any] = {}
        self._returns: list[float] = []  # of every `_stride`th update
        self._stride = 1

    def add(self, row: Mapping[str, Any]) -> None:
        if self._row.get("mean_return") is None and row["mean_return"] is not None:
            self._returns = []  # until an episode had ended, it was the reward of a step
        self._row = row
        value = row.get(REWARD_PER_STEP) if row["mean_return"] is None else row["mean_return"]
        if isinstance(value, float) and row["update"] % self._stride == 0:
            self._returns.append(value)
        if len(self._returns) > _MOST_KEPT:
            self._returns, self._stride = self._returns[::2], 2 * self._stride

    def fields(self) -> dict[str, Any]:
        """The fields for status.json. The trend is the mean return over equal spans since start-up."""
        count, points = len(self._returns), min(len(self._returns), TREND_POINTS)
        shares = [self._returns[n * count // points : (n + 1) * count // points] for n in range(points)]
        return {
            "trend": [statistics.fmean(share) for share in shares],
            "success_rate": self._row.get(SUCCESS),
            "headline": {name: self._row[name] for name in self._names if name in self._row},
        }

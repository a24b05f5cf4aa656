"""95% confidence intervals, and the verdicts that follow from them."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from rollcast_proto.spaces import Array

Interval = tuple[float, float]
RESAMPLES = 10_000


def mean_interval(scores: Sequence[float]) -> Interval | None:
    """Student's t interval for the mean of the scores."""
    if len(scores) < 2:
        return None
    # With t = √ν·tan θ, the density of θ is proportional to cos^(ν − 1) θ.
    freedom, angles = len(scores) - 1, np.linspace(0, math.pi / 2, 100_001)
    mass = np.cumsum(np.cos(angles) ** (freedom - 1))
    quantile = math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, angles))
    mean, margin = statistics.fmean(scores), quantile * statistics.stdev(scores) / math.sqrt(len(scores))
    return mean - margin, mean + margin


def interquartile_mean(scores: Array) -> Array:
    """Along the last axis, the mean without the lowest and the highest quarter (Agarwal et al. 2021)."""
    cut = scores.shape[-1] // 4
    means: Array = np.sort(scores)[..., cut : scores.shape[-1] - cut].mean(-1)
    return means


def bootstrap_interval(scores: Sequence[float]) -> Interval | None:
    """The percentile bootstrap interval for the interquartile mean of the scores."""
    if len(scores) < 2:
        return None
    resamples = np.random.default_rng(0).choice(sorted(scores), (RESAMPLES, len(scores)))
    low, high = np.quantile(interquartile_mean(resamples), [0.025, 0.975]).tolist()
    return low, high


def verdict_of(gain: Interval | None) -> str:
    if gain is None or gain[0] <= 0 <= gain[1]:
        return "unclear"
    return "better" if gain[0] > 0 else "worse"


def limit_verdict(cost: Interval | None, limit: float) -> str:
    if cost is None or cost[0] <= limit < cost[1]:
        return "unclear"
    return "kept" if cost[1] <= limit else "exceeded"

"""Returns and advantages, as pure NumPy functions."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def discounted_sum(terms: NDArray[Any], carry: NDArray[Any]) -> NDArray[Any]:
    """Sum `terms` [T, ...] backwards in time. `carry[t]` is the discount from step t + 1 to step t."""
    sums = terms.copy()
    for t in range(len(sums) - 2, -1, -1):
        sums[t] += carry[t] * sums[t + 1]
    return sums


def gae(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: float = 0.99,
    lam: float = 0.95,
) -> NDArray[Any]:
    """Return generalised advantage estimates (Schulman et al. 2016), as a NumPy array [T, N].

    The five arrays are all [T, N], for T steps of N envs. `gamma` is the discount factor, and `lam` is λ.
    `next_values[t]` is the value of the observation that step t led to, which at a truncation is the true
    final observation. It is ignored where `terminated` is true. Either flag stops the sum at that step.
    """
    arrays = [np.asarray(array) for array in (rewards, values, next_values, terminated, truncated)]
    if len({array.shape for array in arrays}) > 1 or not arrays[0].ndim:
        raise ValueError(f"gae needs five arrays of one shape [T, N], not {[a.shape for a in arrays]}.")
    dtype = np.result_type(*arrays[:3], np.float32)
    reward, value, next_value = (array.astype(np.float64) for array in arrays[:3])
    terminal, cut = (array.astype(bool) for array in arrays[3:])
    errors = reward + gamma * np.where(terminal, 0.0, next_value) - value
    return discounted_sum(errors, gamma * lam * ~(terminal | cut)).astype(dtype)

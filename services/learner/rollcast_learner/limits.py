"""Constrained RL for `limits`: each cost has a price that rises while its limit is exceeded.

The prices are Lagrange multipliers under PI control (Stooke et al. 2020). They move on a logarithmic scale,
relative to the magnitudes of the rewards and the costs, so that no hyperparameter depends on the env's units.
"""

import math
from collections.abc import Mapping

import numpy as np

from rollcast_learner.data.horizon import Horizon
from rollcast_proto.config import LIMIT_TOLERANCE, Config
from rollcast_proto.messages import End
from rollcast_proto.spaces import Array

FIRST_PRICE, LEAST_PRICE, MOST_PRICE = 0.3, 0.01, 1000.0
"""As multiples of the price at which a typical cost outweighs a typical difference between rewards."""
INTEGRAL_GAIN, MOST_EXCESS = 20.0, 0.3
"""Over a run, a log price moves by INTEGRAL_GAIN times the relative excess, clipped to ±MOST_EXCESS."""
PROPORTIONAL_GAIN = 1.5
TREND_GAIN = 2.0
"""How far a cost's trend is extrapolated, in multiples of the gap between its short and long averages."""
MARGIN = 0.03
"""Training aims this share below each limit."""
WINDOW = 0.02
"""The share of the run over which the costs of episodes are averaged."""
MOST_RUN_STEPS = 3_000_000
"""In a longer run, the prices move as quickly as in one of this length."""
JUDGED_WINDOWS = 4
"""A warning averages over this many windows, so that chance seldom raises it."""


class Limits:
    """The controller of the prices. The last axis of each array has one entry per limit."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._limits = np.array(list(config.limits.values()))
        zeros = np.zeros(len(self._limits))
        self._running = np.zeros((config.env.count, len(zeros)))  # the costs of the episodes in progress
        self._recent = np.zeros((2, 1 + len(zeros)))  # for two windows, the episodes and their summed costs
        self._largest = zeros  # the size of a window's mean cost, which scales a limit of 0
        self._sizes = np.zeros(2 + len(zeros))  # the steps, and the summed squares of rewards and costs
        self._varied = np.array(False)  # whether any horizon's rewards have differed
        self._log_prices = zeros + math.log(FIRST_PRICE)
        self.prices: dict[str, float] = dict.fromkeys(config.limits, 0.0)
        """The penalty in reward per unit of each cost, by info key."""

    def update(self, horizon: Horizon) -> dict[str, float]:
        """Set the prices for training on this horizon, and return the metrics to log."""
        config, valid = self._config, horizon.valid
        costs = np.stack([horizon.infos[key] * valid for key in config.limits], -1)
        run_steps = min(config.planned_steps(horizon.number), MOST_RUN_STEPS)
        share = min(config.horizon_steps / run_steps, WINDOW)
        if valid.any():
            rewards = horizon.rewards[valid]
            # Once rewards have differed, a greedy policy's constant reward must not inflate their scale.
            self._varied = np.array(self._varied or np.ptp(rewards) > 0)
            squares = [rewards.var() if self._varied else np.square(rewards).mean()]
            self._sizes = self._sizes + valid.sum() * np.array([1, *squares, *(costs[valid] ** 2).mean(0)])
        fading = np.exp(-share / WINDOW / np.array([[1], [JUDGED_WINDOWS]]))
        self._recent = fading * self._recent + self._ended_episodes(horizon, costs)
        if not self._recent[0, 0]:
            return {}
        means, earlier = self._recent[:, 1:] / self._recent[:, :1]
        self._largest = np.maximum(self._largest, np.abs(means))
        excess = np.clip((means - self._limits) / self._scales + MARGIN, -1, 1)
        bounds = math.log(LEAST_PRICE), math.log(MOST_PRICE)
        # If the trend will soon take a cost to its limit, moving the price further would overshoot.
        forecast = excess + TREND_GAIN * (means - earlier) / self._scales
        error = np.clip(forecast, *np.sort([0 * excess, excess], 0)).clip(-MOST_EXCESS, MOST_EXCESS)
        self._log_prices = np.clip(self._log_prices + INTEGRAL_GAIN * share * error, *bounds)
        _, reward_size, *cost_sizes = np.sqrt(self._sizes)
        units = [(reward_size or math.sqrt(self._sizes[0])) / size if size else 0.0 for size in cost_sizes]
        prices = units * np.maximum(np.exp(self._log_prices + PROPORTIONAL_GAIN * excess) - LEAST_PRICE, 0)
        self.prices = dict(zip(config.limits, prices.tolist(), strict=True))
        return {f"price.{key}": price for key, price in self.prices.items()}

    def warnings(self, late: bool) -> dict[str, str]:
        """Warnings about unmet limits, by kind. There are none until it is `late` in the run."""
        (episodes, *sums), found = self._recent[1], {}
        for place, (key, limit) in enumerate(self._config.limits.items() if late else ()):
            if not episodes:
                text = "no episode has ended, so nothing has been limited. Set env.max_episode_steps"
            elif not self._sizes[2 + place]:
                text = f"no step has had an info {key!r} other than 0. Check the key's spelling"
            elif (mean := sums[place] / episodes) > limit + LIMIT_TOLERANCE * self._scales[place]:
                text = (
                    f"it is not met: recent episodes have a mean {key} of {mean:.4g}. Train for longer, or "
                    "check that some policy can keep this limit together with any others"
                )
            else:
                continue
            found[f"limit.{key}"] = f"limits.{key} is {limit:g}, but {text}"
        return found

    def state(self) -> dict[str, Array]:
        return {name: getattr(self, f"_{name}").copy() for name in _STATE}

    def restore(self, state: Mapping[str, Array]) -> None:
        vars(self).update({f"_{name}": state[name].copy() for name in _STATE})

    @property
    def _scales(self) -> Array:
        scales: Array = np.where(self._limits, np.abs(self._limits), 0.01 * self._largest + 1e-30)
        return scales

    def _ended_episodes(self, horizon: Horizon, costs: Array) -> Array:
        """The number of episodes that ended, then their summed costs, without those cut by a fault."""
        running, ended = self._running * ~horizon.fresh[:, None], np.zeros(self._recent.shape[1])
        for step_costs, ends in zip(costs, horizon.ends, strict=True):
            running += step_costs
            if ends.any():
                whole = (ends == End.TERMINATED) | (ends == End.TRUNCATED)
                ended += [whole.sum(), *running[whole].sum(0)]
                running[ends >= End.TERMINATED] = 0
        self._running = running
        return ended


_STATE = "running", "recent", "largest", "sizes", "varied", "log_prices"

"""Keeps value targets near 1, by normalising the rewards, or with `policy.robust_scaling` the returns."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollcast.algorithms.ppo.deadline import DeadlineBaseline
from rollcast_learner.data.horizon import Horizon
from rollcast_policy.networks.layers import Dense
from rollcast_policy.networks.normaliser import CLIP, RunningMoments
from rollcast_proto.spaces import Array

RECENT_UPDATES = 8
OUTGROWN = 100
"""Old rewards are forgotten if their mean magnitude in an update was this many times the recent range.
That is true of a state that diverged, and not of a rare large cost, which is one step among thousands."""
MIN_RELEVANCE = 0.1
"""States with a lower weight than this do not count towards the scale of the values."""
MAX_SPREAD = 3.0
BASELINE_FITS = 4
"""A `DeadlineBaseline` must take its part of the return before the critic does, or they share it for long."""
MAX_NORM = 5.0
_MIN_STD = 1e-4  # of the mean, since values are float32


class Critic(NamedTuple):
    """The critic's output layer, and its values for a horizon."""

    head: Any
    values: Array  # [T, N]
    next_values: Array
    gamma: float


Estimator = Callable[[Array, Array], tuple[Array, Array]]
"""From values and next values to advantages and returns, all [T, N]."""


class RewardScaler:
    """Divides rewards by the running standard deviation of the discounted return."""

    def __init__(self) -> None:
        self.returns = np.zeros(1)  # [N], from the first horizon on
        self.moments = RunningMoments()

    def scale(self, horizon: Horizon, gamma: float) -> Array:
        returns = horizon.rewards.copy()
        carry = gamma * ~horizon.cleared
        returns[0] += self.returns * ~horizon.fresh
        for t in range(1, len(returns)):
            returns[t] += carry[t - 1] * returns[t - 1]
        self.returns = carry[-1] * returns[-1]
        self.moments.add(returns[horizon.active])
        scaled: Array = np.clip(horizon.rewards / self.moments.deviation, -CLIP, CLIP)
        return scaled

    def watch(self, horizon: Horizon) -> None:
        pass

    def estimate(
        self,
        horizon: Horizon,
        critic: Critic,
        estimator: Estimator,
        relevance: Callable[[], Array],
        first: bool,
    ) -> tuple[dict[str, Array], Array]:
        """The minibatches' columns, and the returns. The `first` call of an update may refit the scale."""
        advantages, returns = estimator(critic.values, critic.next_values)
        return {"advantages": advantages, "targets": returns}, returns


class ValueHead(Dense):
    """A critic's output layer that predicts standardised values, as in PopArt (van Hasselt et al. 2016)."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, inputs: int) -> None:
        super().__init__(inputs, 1, gain=0.0)  # any other first value would depend on the rewards' units
        self.register_buffer("mean", torch.zeros(1))
        self.register_buffer("deviation", torch.ones(1))

    @torch.no_grad()
    def rescale(self, mean: float, deviation: float, values: Array, level: float) -> None:
        """Adopt a new scale. The predicted `values` [B] keep their differences, and get the mean `level`.

        The differences shrink if they are far too large for the scale, as after a state has stopped
        diverging, or if the weights would grow so large that they amplified every change in the layers below.
        """
        old_mean, old_deviation = self.mean.item(), self.deviation.item()
        self.mean.fill_(mean)
        self.deviation.fill_(max(deviation, _MIN_STD * abs(mean), 1e-30) if deviation or mean else 1)
        mean, deviation = self.mean.item(), self.deviation.item()
        norm = self.weight.norm().item() * old_deviation
        divisor = max(deviation, values.std(dtype=np.float64) / MAX_SPREAD, norm / MAX_NORM)
        shift = (old_mean - values.mean(dtype=np.float64)) / divisor + (level - mean) / deviation
        self.weight.mul_(old_deviation / divisor)
        self.bias.mul_(old_deviation / divisor).add_(shift)


class ReturnScaler:
    """Leaves the rewards as they are, and standardises the value targets by their recent statistics."""

    def __init__(self, deadline_baseline: bool = False) -> None:
        self.baselines = [DeadlineBaseline()] if deadline_baseline else []
        self.limits = np.zeros(2)  # the lowest and the highest possible value
        self.heaviest = 0.0  # the largest mean magnitude in an update, since rewards were last forgotten
        # A row for each recent update:
        self.recent_limits = np.zeros((0, 2))
        self.target_moments = np.zeros((0, 2))  # the mean and the standard deviation

    def scale(self, horizon: Horizon, gamma: float) -> Array:
        return horizon.rewards

    def watch(self, horizon: Horizon) -> None:
        for baseline in self.baselines:
            baseline.watch(horizon)

    def estimate(
        self,
        horizon: Horizon,
        critic: Critic,
        estimator: Estimator,
        relevance: Callable[[], Array],
        first: bool,
    ) -> tuple[dict[str, Array], Array]:
        (head, values, next_values, gamma), valid, weights = critic, horizon.valid, relevance()
        near = valid & (weights > MIN_RELEVANCE)
        if first:
            self.add_rewards(horizon.rewards[valid], values[valid], gamma)

        def estimated(before: Array | float = 0.0, after: Array | float = 0.0) -> tuple[Array, Array]:
            return estimator(*self.corrected(horizon, values + before, next_values + after, gamma))

        if baseline := next((own for own in self.baselines if len(own.table)), None):
            for _ in range(BASELINE_FITS * first):
                baseline.fit(estimated(*baseline.values())[1], values, near * weights**2)
            advantages, returns = estimated(*baseline.values())
            baseline.centre()
            returns = returns - baseline.values()[0]
        else:
            advantages, returns = estimated()
        if first:
            self.fit(head, returns[near], values[near])
        targets = (returns - head.mean.item()) / head.deviation.item()
        advantages = weighed_and_standardised(advantages, weights, valid)
        return {"advantages": advantages, "targets": targets, "relevance": weights}, returns

    def add_rewards(self, rewards: Array, values: Array, gamma: float) -> None:
        """Bound the values by the worst and the best reward, as if paid for ever. Both arrays are [B]."""
        reach = rewards / max(1 - gamma, 1e-6)
        if not len(self.recent_limits):  # a critic from --init-from knows of more rewards than these
            reach = np.concatenate([reach, values])
        self.recent_limits = np.vstack([self.recent_limits, _span(reach)])[-RECENT_UPDATES:]
        recent = _span(self.recent_limits)
        if self.heaviest > OUTGROWN * np.ptp(recent) > 0:
            self.limits, self.heaviest = recent, 0.0
        self.limits = _span(np.append(self.limits, recent))
        self.heaviest = max(self.heaviest, float(np.abs(reach).mean()))

    def limited(self, values: Array) -> Array:
        """Clip values to the limits, or in a diverging state each bootstrap would feed a larger one."""
        return np.clip(values.astype(np.float64), *self.limits)

    def corrected(
        self, horizon: Horizon, values: Array, next_values: Array, gamma: float
    ) -> tuple[Array, Array]:
        """Clip both to the limits, and remove a constant offset if it dominates their TD errors.

        Such an offset decays by only 1 − γ a step, and until then it drowns the advantages.
        """
        values, next_values = self.limited(values), self.limited(next_values)
        discounts = gamma * ~horizon.terminated
        errors = (horizon.rewards + discounts * next_values - values)[horizon.valid]
        fading = 1 - discounts[horizon.valid].mean()
        shift = errors.mean() / fading if abs(errors.mean()) > errors.std() and fading > 1e-4 else 0.0
        return self.limited(values + shift), self.limited(next_values + shift)

    def fit(self, head: ValueHead, targets: Array, values: Array) -> None:
        """Rescale the head to a new horizon's targets [B], dropping statistics that lie past the limits."""
        (least, most), (means, deviations) = self.limits, self.target_moments.T
        possible = (least <= means) & (means <= most) & (deviations <= most - least)
        latest = [targets.mean(), targets.std()]
        self.target_moments = np.vstack([self.target_moments[possible], latest])[-RECENT_UPDATES:]
        means, deviations = self.target_moments.T
        deviation = math.sqrt(means.var() + np.square(deviations).mean())
        head.rescale(means.mean(), deviation, values, level=targets.mean())


def weighed_and_standardised(advantages: Array, weights: Array, valid: Array) -> Array:
    """Standardise advantages [T, N] by the horizon, since by a minibatch a rare large one would shrink."""
    weighed = weights * (advantages - np.average(advantages[valid], weights=weights[valid] ** 2))
    standard: Array = weighed / (math.sqrt(np.square(weighed[valid]).mean()) or 1.0)
    return standard


def _span(values: Array) -> Array:
    """The minimum and the maximum, widened to include 0, which is the value of a terminal state."""
    return np.array([values.min(initial=0), values.max(initial=0)])

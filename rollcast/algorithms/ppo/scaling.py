"""How PPO keeps its numbers near 1: by scaling the rewards, or with `policy.robust_scaling` the returns."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollcast_learner.data.horizon import Horizon
from rollcast_policy.networks.layers import Dense
from rollcast_policy.networks.normaliser import CLIP, RunningMoments
from rollcast_proto.spaces import Array

RECENT_UPDATES = 8
OUTGROWN = 100
"""Rewards are forgotten once their mean size in an update was so many times the range of all recent ones.
A blow-up has that, and a rare large cost, which is one step among thousands, does not."""
LEAST_RELEVANCE = 0.1
"""States of less weight than this have no say in the scale of the values."""
MOST_SPREAD = 3.0
MOST_NORM = 5.0
_LEAST_DEVIATION = 1e-4  # of the mean, since values are float32


class Critic(NamedTuple):
    """What the critic makes of a horizon."""

    head: Any
    values: Array  # [T, N]
    next_values: Array
    gamma: float


Estimator = Callable[[Array, Array], tuple[Array, Array]]
"""From values and next values to advantages and returns, all [T, N]."""


class RewardScaler:
    """Divides rewards by the running deviation of the discounted return."""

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

    def estimate(
        self,
        horizon: Horizon,
        critic: Critic,
        estimator: Estimator,
        relevance: Callable[[], Array],
        first: bool,
    ) -> tuple[dict[str, Array], Array]:
        """The columns for the minibatches, and the returns. An update's `first` may fit the scale."""
        advantages, returns = estimator(critic.values, critic.next_values)
        return {"advantages": advantages, "targets": returns}, returns


class ValueHead(Dense):
    """Its output is a standardised value, as in PopArt (van Hasselt et al. 2016)."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, inputs: int) -> None:
        super().__init__(inputs, 1, gain=0.0)  # any other first value would depend on the rewards' units
        self.register_buffer("mean", torch.zeros(1))
        self.register_buffer("deviation", torch.ones(1))

    @torch.no_grad()
    def rescale(self, mean: float, deviation: float, values: Array, level: float) -> None:
        """Take this scale. The `values` [B] that it gives keep their differences, and get the mean `level`.

        The differences shrink if they are far too large for the scale, as after a blow-up has been cured,
        or if the weights would grow so large that any step of the layers below would throw them about.
        """
        old_mean, old_deviation = self.mean.item(), self.deviation.item()
        self.mean.fill_(mean)
        self.deviation.fill_(max(deviation, _LEAST_DEVIATION * abs(mean), 1e-30) if deviation or mean else 1)
        mean, deviation = self.mean.item(), self.deviation.item()
        norm = self.weight.norm().item() * old_deviation
        divisor = max(deviation, values.std(dtype=np.float64) / MOST_SPREAD, norm / MOST_NORM)
        shift = (old_mean - values.mean(dtype=np.float64)) / divisor + (level - mean) / deviation
        self.weight.mul_(old_deviation / divisor)
        self.bias.mul_(old_deviation / divisor).add_(shift)


class ReturnScaler:
    """Leaves the rewards as they are, and standardises the targets by their recent sizes."""

    def __init__(self) -> None:
        self.limits = np.zeros(2)  # the least and the most that a value can be
        self.heaviest = 0.0  # the largest mean size in an update, since rewards were last forgotten
        # A row for each recent update:
        self.recent_limits = np.zeros((0, 2))
        self.target_moments = np.zeros((0, 2))  # the mean and the deviation

    def scale(self, horizon: Horizon, gamma: float) -> Array:
        return horizon.rewards

    def estimate(
        self,
        horizon: Horizon,
        critic: Critic,
        estimator: Estimator,
        relevance: Callable[[], Array],
        first: bool,
    ) -> tuple[dict[str, Array], Array]:
        (head, values, next_values, gamma), valid, weights = critic, horizon.valid, relevance()
        if first:
            self.add_rewards(horizon.rewards[valid], values[valid], gamma)
        advantages, returns = estimator(*self.corrected(horizon, values, next_values, gamma))
        if first:
            near = valid & (weights > LEAST_RELEVANCE)
            self.fit(head, returns[near], values[near])
        targets = (returns - head.mean.item()) / head.deviation.item()
        advantages = weighed_and_standardised(advantages, weights, valid)
        return {"advantages": advantages, "targets": targets, "relevance": weights}, returns

    def add_rewards(self, rewards: Array, values: Array, gamma: float) -> None:
        """No value lies past that of the worst or the best reward, paid for ever. Both arrays are [B]."""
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
        """Where a state runs away, each guess at a time limit would feed a wilder one."""
        return np.clip(values.astype(np.float64), *self.limits)

    def corrected(
        self, horizon: Horizon, values: Array, next_values: Array, gamma: float
    ) -> tuple[Array, Array]:
        """Both within the limits. If their errors are mostly one constant, that is taken out.

        Such an error fades by only 1 − γ a step, and until then it drowns the advantages.
        """
        values, next_values = self.limited(values), self.limited(next_values)
        discounts = gamma * ~horizon.terminated
        errors = (horizon.rewards + discounts * next_values - values)[horizon.valid]
        fading = 1 - discounts[horizon.valid].mean()
        shift = errors.mean() / fading if abs(errors.mean()) > errors.std() and fading > 1e-4 else 0.0
        return self.limited(values + shift), self.limited(next_values + shift)

    def fit(self, head: ValueHead, targets: Array, values: Array) -> None:
        """Both are [B], for a new horizon. Statistics that the limits have made impossible are dropped."""
        (least, most), (means, deviations) = self.limits, self.target_moments.T
        possible = (least <= means) & (means <= most) & (deviations <= most - least)
        latest = [targets.mean(), targets.std()]
        self.target_moments = np.vstack([self.target_moments[possible], latest])[-RECENT_UPDATES:]
        means, deviations = self.target_moments.T
        deviation = math.sqrt(means.var() + np.square(deviations).mean())
        head.rescale(means.mean(), deviation, values, level=targets.mean())


def weighed_and_standardised(advantages: Array, weights: Array, valid: Array) -> Array:
    """All are [T, N]. By the whole horizon, as a minibatch's deviation would shrink a rare large one."""
    weighed = weights * (advantages - np.average(advantages[valid], weights=weights[valid] ** 2))
    standard: Array = weighed / (math.sqrt(np.square(weighed[valid]).mean()) or 1.0)
    return standard


def _span(values: Array) -> Array:
    """The least and the most, which take in 0, the value of an episode that has ended."""
    return np.array([values.min(initial=0), values.max(initial=0)])

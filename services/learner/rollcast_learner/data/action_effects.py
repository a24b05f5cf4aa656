"""Statistics of single steps, which show whether a policy beats random actions, and whether it is idle."""

import math
from collections.abc import Mapping

import numpy as np

from rollcast_learner.data.horizon import Horizon
from rollcast_learner.data.returns import discounted_sum
from rollcast_proto.spaces import Array, EnvSpec

SAMPLE = np.s_[:64, :128]
"""The steps and envs of a horizon whose actions are read."""
ENOUGH_STEPS, LATER_SPACING = 50_000, 8
"""Once `StepGain` has read these steps, it reads only one horizon in eight."""
DISCOUNTS = np.array([0.0, 0.9])
"""An action is credited with its own reward, and separately with the mean of about the next ten."""
MIN_STANDARD_ERRORS = 3.5
MIN_EFFECT = 0.1
"""A gain must exceed this many standard errors, and this fraction of the rewards' standard deviation."""

SMOOTHED_STEPS = 1000
SETTLED_NATS = 0.3
"""A policy has settled once its actions' entropy is this far below that of the untrained policy."""
MIN_INFORMATION = 0.05
MIN_INFORMATION_SHARE = 0.15
"""Box actions ignore the observations if their mutual information is under this many nats. For discrete
actions the threshold is this fraction of their entropy, since a rare but well-timed action carries few nats.
"""
MIN_INCOME_SHARE = 0.1
"""A policy has given up its income below this fraction of the untrained policy's positive rewards."""


class StepGain:
    """An importance-sampling estimate, over the run, of the reward gained over uniformly random actions.

    With w = uniform(a) / policy(a | s), the gain is the mean of (1 - w) × reward. The mean of 1 - w is 0 in
    every state, so noise that no action affects adds no bias, and a baseline removes most of its variance.
    """

    def __init__(self, spec: EnvSpec) -> None:
        self._spec = spec
        self._sums = np.zeros((6, len(DISCOUNTS)))

    def add(self, horizon: Horizon) -> None:
        if self._sums[-1, 0] > ENOUGH_STEPS and horizon.number % LATER_SPACING:
            return
        used = horizon.valid[SAMPLE].copy()
        if horizon.cleared[SAMPLE].mean() < 0.5 and len(used) > 1:  # first steps have no previous reward
            used[0] = False
            used[1:] &= ~horizon.cleared[SAMPLE][:-1]
        if not horizon.log_probs[SAMPLE][used].any():  # the warm-up, or a policy without log-probabilities
            return
        with np.errstate(all="ignore"):
            rewards, spans = _residual_rewards(horizon, used)
            contrasts = 1 - self._importance_weights(horizon, used)
            gains = contrasts * rewards  # [discounts, steps]
            weighted = gains / (1 + np.square(contrasts).mean())  # a few huge weights would drown the test
            terms = weighted, weighted**2, gains, rewards**2, spans, np.ones_like(gains)
            sums = np.array([term.sum(1) for term in terms])
        if np.isfinite(sums).all():
            self._sums += sums

    def estimate(self) -> float:
        """The gain per step, or 0 if it is negligible or not statistically significant."""
        weighted, variance, gains, squares, spans, count = self._sums
        significant = weighted > MIN_STANDARD_ERRORS * np.sqrt(variance)
        significant &= gains > MIN_EFFECT * np.sqrt(squares * count)
        return float((gains * spans)[significant].max() / count[0] ** 2) if significant.any() else 0.0

    def state(self) -> dict[str, Array]:
        return {"step_gain": self._sums.copy()}

    def restore(self, state: Mapping[str, Array]) -> None:
        self._sums = state.get("step_gain", self._sums).copy()

    def _importance_weights(self, horizon: Horizon, used: Array) -> Array:
        """The weights are self-normalised, so the units of a Box's density do not matter."""
        spec = self._spec
        logs = -horizon.log_probs[SAMPLE][used].astype(float)
        if horizon.masks is not None:
            logs -= np.log(allowed_counts(spec, horizon.masks[SAMPLE][used])).sum(1)
        inside = (np.abs(_unit_actions(spec, horizon.actions[SAMPLE][used])) <= 1).all(1)
        weights = inside * np.exp(logs - logs.max())
        normalised: Array = weights / weights.mean()
        return normalised


class Idleness:
    """Detects a policy that has learned to do nothing, by comparing recent steps with the first horizon."""

    def __init__(self, spec: EnvSpec) -> None:
        self._spec = spec
        self._measures = np.zeros((0, 4))  # of the first horizon, and smoothed over the latest

    def add(self, horizon: Horizon) -> None:
        valid, rewards = horizon.valid[SAMPLE], horizon.raw_rewards[horizon.valid]
        if not valid.any():
            return
        log_probs = horizon.log_probs[SAMPLE][valid]
        entropy = _pooled_entropy(self._spec, horizon.actions[SAMPLE][valid])
        information = entropy + log_probs.mean(dtype=float) if log_probs.any() else 1.0
        now = np.array([entropy, information, np.maximum(rewards, 0).mean(), rewards.mean()])
        first, smoothed = self._measures if self._measures.size else (now, now)
        share = min(1.0, len(rewards) / SMOOTHED_STEPS)
        self._measures = np.array([first, (1 - share) * smoothed + share * now])

    def is_idle(self) -> bool:
        """Whether the policy has cut its losses by giving up its income, or ignores its observations.

        The first covers different actions that all do nothing, such as holding and selling an empty stock.
        """
        if not self._measures.size:
            return False
        (first_entropy, _, first_income, first_mean), (entropy, information, income, mean) = self._measures
        if income < MIN_INCOME_SHARE * first_income and first_mean < min(mean, 0):
            return True
        if entropy > first_entropy - SETTLED_NATS:
            return False
        if self._spec.continuous:  # a number far below 0 comes from a density in other units
            return bool(abs(information) < MIN_INFORMATION)
        return bool(information <= MIN_INFORMATION_SHARE * entropy)

    def state(self) -> dict[str, Array]:
        return {"idleness": self._measures}

    def restore(self, state: Mapping[str, Array]) -> None:
        self._measures = state.get("idleness", self._measures)


def allowed_counts(spec: EnvSpec, masks: Array) -> Array:
    """Count the actions [B, discrete elements] that `masks` [B, discrete choices] allow."""
    return np.add.reduceat(masks, np.cumsum([0, *spec.choices[:-1]]), axis=1, dtype=np.int64)


def _pooled_entropy(spec: EnvSpec, actions: Array) -> float:
    """The marginal entropy of actions [B, width], with a Gaussian fitted to each Box element.

    Minus the policy's own entropy, this bounds the mutual information of observation and action.
    """
    variances = _unit_actions(spec, actions).var(0, dtype=float)
    entropy = np.log(2 * math.pi * math.e * (variances + 1e-12)).sum() / 2
    for column in actions[:, spec.continuous :].T:
        shares = np.bincount(column.astype(int)) / len(column)
        entropy -= (shares * np.log(shares + 1e-12)).sum()
    return float(entropy)


def _unit_actions(spec: EnvSpec, actions: Array) -> Array:
    """The Box elements whose bounds differ, scaled to [-1, 1]."""
    if not spec.continuous:
        return actions[:, :0]
    centre, reach = spec.action_span()
    units: Array = (actions[:, : spec.continuous] - centre)[:, reach > 0] / reach[reach > 0]
    return units


def _residual_rewards(horizon: Horizon, used: Array) -> tuple[Array, Array]:
    """[discounts, used steps]: the mean reward from each step on, less a baseline, and that mean's length.

    The baseline is fitted to what was known before the action: the previous reward and the critic's value.
    """
    rewards, goes_on = horizon.raw_rewards[SAMPLE], ~horizon.cleared[SAMPLE]
    totals = np.stack([rewards, np.ones_like(rewards)], 1)[:, :, None].repeat(len(DISCOUNTS), 2)
    carried = goes_on[:, None, None] * DISCOUNTS[:, None]
    sums, spans = discounted_sum(totals, carried).transpose(1, 2, 0, 3)[:, :, used]
    previous = np.vstack([np.zeros_like(rewards[:1]), (rewards * goes_on)[:-1]])
    known = used, previous, horizon.values[SAMPLE]
    rows = np.vstack([*(column[used] for column in known), sums / spans])
    for _ in known:  # Gram-Schmidt, since the bits of a least-squares solver depend on its threads
        first, rows = rows[0], rows[1:]
        rows -= (rows * first).sum(1, keepdims=True) / ((first * first).sum() + 1e-30) * first
    return rows, spans

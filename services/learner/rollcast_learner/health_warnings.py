"""Warnings that a run is not learning, each with its likely fix. They never change the training."""

import math
from collections.abc import Mapping

import numpy as np

from rollcast_learner.data.action_effects import Idleness, StepGain, allowed_counts
from rollcast_learner.data.episodes import EpisodeTally
from rollcast_learner.data.horizon import Horizon
from rollcast_proto.config import Config
from rollcast_proto.spaces import Array, EnvSpec

WARNINGS = {
    "no_reward": (
        "no reward has been seen in {steps:,} steps: every step has paid the same. Check the env with "
        "`rollcast check`. If its reward is just rare, add a shaped one or a curriculum, or for Box actions "
        "raise policy.noise_hold"
    ),
    "actions_at_bound": (
        "the actions have been stuck at a bound for {steps:,} steps. Check that the action space has the "
        "bounds that the env needs, and that the reward does not simply pay for pushing harder. Otherwise "
        "lower the learning rate"
    ),
    "entropy_collapsed": (
        "the policy's entropy has collapsed, and it has tried almost nothing new for {steps:,} steps. "
        "Unless the task is solved, raise ppo.entropy_coef, or lower the learning rate"
    ),
    "critic_explains_nothing": (
        "the critic explains nothing of the returns after {steps:,} steps. The observation may lack what the "
        "reward depends on: add that, or try policy.recurrent=lstm. Otherwise lower ppo.gamma, or check "
        "that policy.normalize_obs and ppo.normalize_reward are on"
    ),
    "idle_policy": (
        "the policy has settled on doing nothing, or on one action whatever it observes, for {steps:,} "
        "steps. That is a common trap where acting costs at once and pays later. Unless one action is best, "
        "train PPO for over 50k steps, so that it explores first, raise the discount (gamma), or start "
        "episodes where acting already pays"
    ),
}

_AMBIGUOUS_WARNINGS = ("entropy_collapsed", "critic_explains_nothing")
"""A solved or a noisy task shows these signs too, so they are dropped once the returns have risen."""
MIN_EPISODES = 8
LEAST_ERRORS = 2.5
"""A lead of fewer standard errors than this may be chance."""

LEAST_PATIENCE = 5_000
MOST_PATIENCE = 50_000
"""A sign must last a quarter of the run, clipped to this range of steps, and `LEAST_UPDATES` updates."""
LEAST_UPDATES = 10

BOUND_MARGIN = 0.01
"""An action is at a bound if it is beyond it, or within this fraction of its range."""
STUCK_SHARE = 0.9
MIN_ENTROPY_SHARE = 0.01
"""Discrete entropy has collapsed below this fraction of a uniform choice among the allowed actions."""
MIN_STD = 0.01
"""A Box element's entropy has collapsed below that of a Gaussian with this standard deviation."""
MIN_EXPLAINED_VARIANCE = 0.1
SMOOTHING = 0.1


def is_better(scores: Array, others: Array) -> bool:
    """Whether `scores` are significantly higher, by their mean or, in case of outliers, by their ranks."""
    error = _standard_error(scores, others)
    ordered = np.sort(others)
    beaten = (np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")) / 2
    chance = math.sqrt((len(scores) + len(others) + 1) / (12 * len(scores) * len(others)))  # Mann-Whitney U
    gain = scores.mean() - others.mean()
    if scores.min() >= others.max():  # a few lucky first episodes must not put a perfect score out of reach
        error = min(error, np.append(scores, others).std() * math.sqrt(1 / len(scores) + 1 / len(others)))
    return bool(
        gain > LEAST_ERRORS * error or (gain > -error and beaten.mean() / len(others) - 0.5 > 3 * chance)
    )


def _standard_error(scores: Array, others: Array) -> float:
    return math.sqrt(scores.var() / len(scores) + others.var() / len(others))


def judged_by_scores(
    warnings: dict[str, str], tally: EpisodeTally, step_gain: float, late: bool
) -> dict[str, str]:
    """Revise the `warnings` of a run that began untrained, given its returns. `late` is past its middle.

    A `StepGain` counts as an improvement if the returns are too noisy to rule it out. So does a higher reward
    per step if the returns have not fallen, since episodes of varying length make them noisy.
    """
    first, latest = tally.first_scores, tally.latest_scores
    if len(first) < MIN_EPISODES or tally.count < len(first) + len(latest):
        return warnings
    most_gain = latest.mean() - first.mean() + LEAST_ERRORS * _standard_error(latest, first)
    earns_faster = len(tally.first_rates) >= MIN_EPISODES and is_better(tally.latest_rates, tally.first_rates)
    if (
        is_better(latest, first)
        or 0 < step_gain * (tally.means()[1] or 0) < most_gain
        or (earns_faster and latest.mean() >= first.mean())
    ):
        return {kind: text for kind, text in warnings.items() if kind not in _AMBIGUOUS_WARNINGS}
    if not late or "no_reward" in warnings:
        return warnings
    return warnings | {
        "no_better_than_random": f"the policy is no better than random play: its last {len(latest)} episodes "
        f"have a mean return of {latest.mean():.4g}, and those that it began untrained had "
        f"{first.mean():.4g}. To see why, run `rollcast diagnose` on the run's folder"
    }


class HealthWarnings:
    """Watches one policy's horizons, and its algorithm's logged `entropy` and `explained_variance`."""

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        self.step_gain = StepGain(spec)
        self._idleness = Idleness(spec)
        self._spec = spec
        self._horizon_steps = config.horizon_steps
        patience = min(max(config.steps // 4, LEAST_PATIENCE), MOST_PATIENCE)
        self._patience = max(math.ceil(patience / config.horizon_steps), LEAST_UPDATES)
        self._streaks = dict.fromkeys(WARNINGS, 0)  # the updates in a row that showed each sign
        self._least_reward = math.inf
        self._most_reward = -math.inf
        self._terminated = bool(config.init_from)  # a policy that begins good may never fail
        self._explained = 0.0  # smoothed, until it first reaches MIN_EXPLAINED_VARIANCE

    def add(self, horizon: Horizon, metrics: Mapping[str, float]) -> None:
        if not horizon.valid.any():
            return
        if not horizon.padded:  # in a game, an action's reward depends on the opponent
            self.step_gain.add(horizon)
            self._idleness.add(horizon)
        no_reward = self._no_reward(horizon)
        signs = {
            "no_reward": no_reward,
            "actions_at_bound": self._at_bound(horizon),
            "entropy_collapsed": "entropy" in metrics
            and metrics["entropy"] < self._entropy_threshold(horizon),
            "critic_explains_nothing": self._explains_nothing(metrics) and not no_reward,
            "idle_policy": self._idleness.is_idle() and not no_reward,
        }
        self._streaks = {kind: self._streaks[kind] + 1 if shown else 0 for kind, shown in signs.items()}

    def current(self) -> dict[str, str]:
        """The text of each warning that holds now."""
        held = {kind: updates for kind, updates in self._streaks.items() if updates >= self._patience}
        if "actions_at_bound" in held:  # the same symptom, with a more specific cause
            held.pop("idle_policy", None)
        return {
            kind: WARNINGS[kind].format(steps=count * self._horizon_steps) for kind, count in held.items()
        }

    def state(self) -> dict[str, Array]:
        seen = [self._least_reward, self._most_reward, self._terminated, self._explained]
        own = {"streaks": np.array([*self._streaks.values()]), "seen": np.array(seen, np.float64)}
        return own | self._idleness.state() | self.step_gain.state()

    def restore(self, state: Mapping[str, Array]) -> None:
        if state:  # a checkpoint of format 1 has none
            self._streaks |= zip(WARNINGS, state["streaks"].tolist(), strict=False)
            self._idleness.restore(state)
            self.step_gain.restore(state)
            self._least_reward, self._most_reward, self._terminated, self._explained = state["seen"].tolist()

    def _no_reward(self, horizon: Horizon) -> bool:
        """Whether the reward is constant. A nonzero constant is still a signal if episodes terminate."""
        rewards = horizon.raw_rewards[horizon.valid]
        self._least_reward = min(self._least_reward, float(rewards.min()))
        self._most_reward = max(self._most_reward, float(rewards.max()))
        self._terminated = self._terminated or bool(horizon.terminated.any())
        return self._least_reward == self._most_reward and not (self._most_reward and self._terminated)

    def _at_bound(self, horizon: Horizon) -> bool:
        """Whether at least half of the Box elements each stay at one bound.

        A good policy may swing between the bounds, or hold one joint of several against its limit.
        """
        if not self._spec.continuous:
            return False
        low, high = self._spec.action_bounds()
        margin = BOUND_MARGIN * np.nan_to_num(high - low, posinf=0.0)
        actions = horizon.actions[horizon.valid][:, : self._spec.continuous]
        shares = np.maximum((actions <= low + margin).mean(0), (actions >= high - margin).mean(0))[low < high]
        return bool(shares.size and (shares >= STUCK_SHARE).mean() >= 0.5)

    def _entropy_threshold(self, horizon: Horizon) -> float:
        options: Array = np.array([self._spec.choices])
        if horizon.masks is not None:
            options = allowed_counts(self._spec, horizon.masks[horizon.valid])
        uniform = float(np.log(np.maximum(options, 1)).sum(1).mean())
        narrow = math.log(MIN_STD * math.sqrt(2 * math.pi * math.e))
        return MIN_ENTROPY_SHARE * uniform + self._spec.continuous * narrow

    def _explains_nothing(self, metrics: Mapping[str, float]) -> bool:
        """Whether the explained variance has always been low. A solved task may lower it again."""
        if "explained_variance" not in metrics:
            return False
        if self._explained < MIN_EXPLAINED_VARIANCE:
            self._explained += SMOOTHING * (max(metrics["explained_variance"], 0.0) - self._explained)
        return self._explained < MIN_EXPLAINED_VARIANCE

"""Checking a goal env's reward and termination rules, so that hindsight never relabels steps wrongly."""

from collections.abc import Callable
from copy import copy
from typing import Any

import gymnasium as gym
import numpy as np

from rollcast.algorithms.off_policy.goal_env import GoalEnv, Trial
from rollcast.algorithms.off_policy.goal_rule import Rule
from rollcast_learner.data.hindsight import GoalSteps, ends_episode
from rollcast_learner.data.horizon import Horizon
from rollcast_learner.data.replay import ReplayBuffer
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import Array, EnvSpec

_CHANGES_REWARDS = (
    gym.RewardWrapper,
    gym.wrappers.NormalizeReward,
    gym.vector.VectorRewardWrapper,
    gym.wrappers.vector.NormalizeReward,
)
SHORT_TRIAL = 200, 20
LONG_TRIAL = 600, 100
"""A trial's total steps, and its episode length. The long one runs only for an unexplained reward."""
TRIAL_SPACING = 1.25
"""After env attributes change, a new trial waits until the run has grown by this factor since the last."""
TOLERANCE = 1e-3
"""The tolerance on rewards, as a fraction of the typical gain from reaching the goal."""
EXTRA_MARGIN = 3
"""A trained policy's extras may be this many times a trial's largest, as with actions at their bounds."""
COMPARED_ROWS = 32
MAX_DATA_ROWS = 100_000

_REWARD_FIX = (
    "Let compute_reward give the whole reward from the goals as they are observed: a wrapper that changes "
    "goals or rewards needs a compute_reward of its own. Any other number that it needs, such as a radius "
    "or a cost, goes into the info and env.step_keys, provided that it does not depend on the goal"
)
_END_FIX = "Give the env a compute_terminated(achieved, desired, info) that says when a goal ends an episode"


def require_goals(config: Config, spec: EnvSpec, key: str) -> None:
    if not spec.goal_parts:
        why = "the observation has no achieved_goal and desired_goal that are arrays of one shape"
    elif config.env.exclusive:
        why = "the learner would have to make the exclusive env a second time"
    else:
        return
    raise UsageError(f"{key} cannot work here, since {why}. Set it to 0.")


class CheckedRules:
    """A goal env's rules, checked against what the env really does.

    A step's *extra* is its reward minus `compute_reward`. Relabelling keeps the extra, so it must not depend
    on the goal. Nothing here is checkpointed, since this state can only cause an error.
    """

    def __init__(self, config: Config, spec: EnvSpec, key: str, data: ReplayBuffer | None) -> None:
        """`key` is the setting that turns hindsight on, and `data` holds any demonstrations."""
        require_goals(config, spec, key)
        assert spec.goal_parts
        self._key = key
        self._parts = spec.goal_parts
        self._env = env = GoalEnv(config, spec, key)
        for layer in env.layers[: env.layers.index(env.owner)]:
            if isinstance(layer, _CHANGES_REWARDS):
                raise self._refusal(f"{type(layer).__name__} changes the rewards that compute_reward gives")

        self._first_trial = trial = env.trial(*SHORT_TRIAL)
        self._probes = _with_other_goals(trial.played)
        env.reset(0)
        part = spec.observation[self._parts[0]]
        self.reward = Rule(env.owner.compute_reward, part, key, self._probes)
        self.terminated = self._find_end_rule(lambda method: Rule(method, part, key, self._probes))
        self._probe_results = self._evaluate_probes()
        if not (gains := self._probe_results[0]).any():
            raise self._refusal("compute_reward gives the same whichever goal it is given")
        self._usual_gain = float(np.abs(gains[gains != 0]).mean())
        self._tolerance = TOLERANCE * self._usual_gain
        self._attributes: dict[str, Any] = {}
        for seed in (1, 2, 3):
            self._reset(seed)
        with env.fast_forwarded():
            self._require_stateless("many episodes")
        env.reset(0)
        if env.leaks_goal:
            raise self._refusal(
                "another part of the observation than desired_goal changes with the goal",
                "Take what follows from the goal, such as the offset to it, out of the observation",
            )

        self._extras = np.zeros((2, 2))
        """The lowest and highest extra that trials have shown to be goal-independent, by `terminated`."""
        self._trial_rewards = np.full(2, -np.inf)  # as `Hindsight.best_rewards`
        self._record_trial(trial, self._trial_rewards)
        self._check_trial(trial, self._trial_rewards)
        self._tried = {SHORT_TRIAL: self._attributes}
        self._next_trial = 0.0
        if data is not None:
            rows = np.arange(0, len(data), -(-len(data) // MAX_DATA_ROWS))
            # Skip steps whose true final observation is missing from the file.
            rows = rows[data.column("seen", rows)[:, -1] != data.column("reached", rows)[:, -1]]
            if len(rows):
                steps = GoalSteps.of_rows(data, self._parts, rows)
                fix = "Save the data with the goals and the rewards that this env gives"
                self._require_explained(steps, self._trial_rewards, "a step of --data has the reward", fix)

    def check(self, horizon: Horizon, best_rewards: Array) -> None:
        if horizon.env_attributes != self._attributes:
            self._attributes = horizon.env_attributes
            self._reset(0)
        np.maximum(best_rewards, self._trial_rewards, out=best_rewards)
        if not horizon.valid.any():
            return
        steps = GoalSteps.of_horizon(horizon, self._parts)
        self._require_same_in_batches(steps, horizon.number)
        self._record_steps(steps, best_rewards)
        self._require_explained(steps, best_rewards, "a step paid")
        if horizon.number >= self._next_trial:
            self._next_trial = TRIAL_SPACING * horizon.number
            self._run_trial(SHORT_TRIAL, best_rewards)
            self._require_ends(self._first_trial, best_rewards)

    def require_additive(self, horizon: Horizon, rewards: Callable[[Horizon], Array], name: str) -> None:
        """Raise unless an algorithm's `rewards` only adds to the env's, by trying it on reached goals."""
        steps, reached = GoalSteps.of_horizon(horizon, self._parts), copy(horizon)
        gains = self.reward(steps.achieved, steps.achieved, steps.infos) - steps.goal_rewards(self.reward)
        reached.env_rewards = reached.raw_rewards = horizon.env_rewards.copy()
        reached.env_rewards[horizon.valid] += gains
        differences = (rewards(reached) - rewards(copy(horizon)))[horizon.valid]
        if not np.allclose(differences, gains, rtol=TOLERANCE, atol=self._tolerance):
            raise self._refusal(
                f"{name} scales, clips or replaces the env's rewards",
                "Let it only add to them, and do the rest in the env's compute_reward",
            )

    def _find_end_rule(self, make: Callable[[Any], Rule]) -> Rule | None:
        for layer in self._env.layers:
            try:
                if hasattr(layer, "compute_terminated"):
                    return make(layer.compute_terminated)
            except UsageError as error:  # gymnasium-robotics' GoalEnv has one that only raises
                if not isinstance(error.__cause__, NotImplementedError):
                    raise
        return None

    def _evaluate_probes(self) -> Array:
        """For each probe step: the gain from reaching the goal, and whether the goal ends the episode."""
        achieved, desired, _, infos, *_ = self._probes
        gains = self.reward(achieved, achieved, infos) - self.reward(achieved, desired, infos)
        if not np.isfinite(gains).all():
            raise self._refusal("compute_reward gives a NaN or an infinity for a goal that was reached")
        return np.array([gains, self.terminated(achieved, desired, infos) if self.terminated else 0 * gains])

    def _reset(self, seed: int) -> None:
        self._env.reset(seed, self._attributes)
        self._require_stateless(
            f"the change to {', '.join(self._attributes)}" if self._attributes else "a reset"
        )

    def _require_stateless(self, since: str) -> None:
        """The buffer mixes many episodes, so the same goals must always give the same result."""
        gains, ends = self._evaluate_probes() - self._probe_results
        if (differs := np.abs(gains).max() > self._tolerance) or ends.any():
            name = "compute_reward" if differs else "compute_terminated"
            raise self._refusal(
                f"{name} reads the env's state: after {since}, it gives other answers for the same goals"
            )

    def _require_same_in_batches(self, steps: GoalSteps, number: int) -> None:
        rows = np.random.default_rng(number).permutation(len(steps.rewards))[:COMPARED_ROWS]
        sample = _with_other_goals(steps).take(rows)
        for rule in (self.reward, self.terminated):
            if rule is not None and rule.takes_batches and not rule.agrees_on(sample):
                raise self._refusal(
                    f"{rule.name} gives other numbers for a batch of goals than for each alone",
                    "Fix its indexing, or let it raise an error for a batch",
                )

    def _record_trial(self, trial: Trial, best_rewards: Array) -> None:
        for steps in (trial.played, trial.moved):
            if len(steps.rewards):
                self._record_steps(steps, best_rewards)

    def _record_steps(self, steps: GoalSteps, best_rewards: Array) -> None:
        """Check the steps' terminations, and update `best_rewards` from them."""
        if self.terminated is not None and (going_on := steps.take(~steps.terminated)).rewards.size:
            said = self.terminated(going_on.achieved, going_on.desired, going_on.infos) > 0
            if going_on.take(said).bounds(self.terminated)[0].any():
                raise self._refusal(
                    "compute_terminated is true for a step after which the env went on", _END_FIX
                )
        given = steps.goal_rewards(self.reward)
        best_rewards[0] = given[~steps.terminated].max(initial=best_rewards[0])
        unexplained = steps.terminated & ~steps.ended_by(self.terminated)
        unexplained &= ~self._crashes(steps, given, best_rewards)
        best_rewards[1] = given[unexplained].max(initial=best_rewards[1])

    def _crashes(self, steps: GoalSteps, given: Array, best_rewards: Array) -> Array:
        """The terminations with a penalty, whose reward is below that of a step that continues."""
        most = np.minimum(given, best_rewards[0]) - self._tolerance
        crashes: Array = steps.terminated & (steps.rewards < most)
        return crashes

    def _require_explained(
        self, steps: GoalSteps, best_rewards: Array, what: str, fix: str = _REWARD_FIX
    ) -> None:
        given = steps.goal_rewards(self.reward)
        if self._has_known_extra(steps, given).all():
            return
        # Random actions may never meet a penalty, so it is accepted unless a long trial contradicts it.
        accepted = self._crashes(steps, given, best_rewards) | self._rare_penalties(steps, given)
        if LONG_TRIAL not in self._tried or not (accepted | self._has_known_extra(steps, given)).all():
            self._run_trial(LONG_TRIAL, self._trial_rewards)
        for row in np.flatnonzero(~(accepted | self._has_known_extra(steps, given)))[:1]:
            raise self._refusal(
                f"{what} {steps.rewards[row]:.6g}, but compute_reward gives {given[row]:.6g} for its goals, "
                "and the difference may depend on the goal",
                fix,
            )

    def _has_known_extra(self, steps: GoalSteps, given: Array) -> Array:
        """Whether each step's extra is in the trials' range. `given` is from `compute_reward`."""
        least, most = EXTRA_MARGIN * self._extras[:, steps.terminated.astype(int)]
        nearest = steps.rewards.clip(given + least, given + most)
        known: Array = np.isclose(steps.rewards, nearest, rtol=1e-6, atol=self._tolerance)
        return known

    def _rare_penalties(self, steps: GoalSteps, given: Array) -> Array:
        """The steps with a rare cost, in an env whose ordinary steps a trial has relabelled correctly.

        A step that reached the goal but was rewarded as a miss does not count.
        """
        penalties: Array = (steps.rewards < given) & ~self._has_known_extra(steps, given)
        at_goal = given >= self.reward(steps.achieved, steps.achieved, steps.infos) - self._tolerance
        penalties &= ~(at_goal & self._has_known_extra(steps, given - self._usual_gain))
        penalties &= penalties.mean() < 0.5 and len(self._first_trial.moved.rewards) > 0
        return penalties

    def _run_trial(self, size: tuple[int, int], best_rewards: Array) -> None:
        """Run a trial, unless one has already run with the current env attributes."""
        if self._tried.get(size) != self._attributes:
            self._tried[size] = self._attributes
            trial, noted = self._env.trial(*size), best_rewards.copy()
            self._reset(0)
            self._record_trial(trial, noted)
            self._check_trial(trial, noted)

    def _check_trial(self, trial: Trial, best_rewards: Array) -> None:
        """Check that relabelling matches the env's replay with other goals, and then trust its extras."""
        _, real, moved = trial
        if not len(real.rewards):
            return
        extras = real.rewards - real.goal_rewards(self.reward)
        expected = moved._replace(rewards=moved.rewards - extras).goal_rewards(self.reward) + extras
        for row in np.flatnonzero(~np.isclose(moved.rewards, expected, rtol=1e-6, atol=self._tolerance))[:1]:
            raise self._refusal(
                f"with its goal moved, the env paid {moved.rewards[row]:.6g} for a step to which "
                f"compute_reward would have given {expected[row]:.6g} in hindsight"
            )
        self._require_ends(trial, best_rewards)
        np.minimum.at(self._extras[0], real.terminated.astype(int), extras)
        np.maximum.at(self._extras[1], real.terminated.astype(int), extras)

    def _require_ends(self, trial: Trial, best_rewards: Array) -> None:
        _, real, moved = trial
        (_, may_have_ended), (must_end, may_end) = (self._ends(s, best_rewards) for s in (real, moved))
        must_end |= real.terminated & ~may_have_ended
        if np.where(moved.terminated, ~(may_end | real.terminated), must_end).any():
            raise self._refusal(
                "the env's episodes end by their goal, in a way that its rules do not predict", _END_FIX
            )

    def _ends(self, steps: GoalSteps, best_rewards: Array) -> list[Array]:
        """Whether the goal certainly ends each step's episode, and whether it possibly does."""
        ends = [ends_episode(bound, best_rewards) for bound in steps.bounds(self.reward)]
        if self.terminated is None:
            return ends
        return [own | (said > 0) for own, said in zip(ends, steps.bounds(self.terminated), strict=True)]

    def _refusal(self, cause: str, fix: str = _REWARD_FIX) -> UsageError:
        return UsageError(
            f"hindsight would relabel this env's steps wrongly, since {cause}. {fix}. Or set {self._key} to "
            f"0. In a run that has begun, use --change {self._key}=0."
        )


def _with_other_goals(steps: GoalSteps) -> GoalSteps:
    """Give two steps in three a goal that was achieved nearby, which may be a hit or a near miss."""
    rows = np.arange(count := len(steps.rewards))
    desired = steps.achieved[(rows + rows % 11) % count]
    desired[::3] = steps.desired[::3]
    return steps._replace(desired=desired, next_desired=desired)

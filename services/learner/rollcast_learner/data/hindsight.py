"""Hindsight replay (Andrychowicz et al. 2017): a step is relabelled with a goal that was reached later."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from rollcast_learner.data.horizon import Horizon
from rollcast_learner.data.rows import Rows
from rollcast_policy.cuda import to_tensor
from rollcast_proto.spaces import Array

Rule = Callable[[Array, Array, Mapping[str, Array]], Array]
"""Maps achieved and desired goals [B, ...] in wire format, and the steps' infos, to one number each."""


class GoalSteps(NamedTuple):
    """Steps [B, ...] of a goal env, with the goals in wire format."""

    achieved: Array  # after the step
    desired: Array  # before it
    next_desired: Array
    infos: Mapping[str, Array]
    rewards: Array
    terminated: Array

    @classmethod
    def of_horizon(cls, horizon: Horizon, parts: tuple[int, int]) -> "GoalSteps":
        """The horizon's valid steps, with the env's own rewards."""
        valid = horizon.valid
        achieved, desired = (horizon.frames[part] for part in parts)
        seen, reached = horizon.seen[valid][:, -1], horizon.reached[valid][:, -1]
        infos = {key: column[valid] for key, column in horizon.infos.items()}
        outcomes = horizon.env_rewards[valid], horizon.terminated[valid]
        return cls(achieved[reached], desired[seen], desired[reached], infos, *outcomes)

    @classmethod
    def of_rows(cls, buffer: Rows, parts: tuple[int, int], rows: Array) -> "GoalSteps":
        achieved, desired = parts
        return cls(
            buffer.frames_of("reached", achieved, rows),
            buffer.frames_of("seen", desired, rows),
            buffer.frames_of("reached", desired, rows),
            buffer.infos(rows),
            buffer.column("rewards", rows),
            buffer.column("terminated", rows),
        )

    def take(self, rows: Array) -> "GoalSteps":
        infos = {key: column[rows] for key, column in self.infos.items()}
        goals = self.achieved[rows], self.desired[rows], self.next_desired[rows]
        return GoalSteps(*goals, infos, self.rewards[rows], self.terminated[rows])

    def bounds(self, rule: Rule) -> tuple[Array, Array]:
        """The lowest and the highest value [B] that `rule` can have returned inside the env.

        If the goal changed in a step, the env may have used either goal. It may also compute with more
        precision than its observations have, which can tip a threshold.
        """
        if not len(self.rewards):
            return np.zeros(0), np.zeros(0)
        achieved, answers = self.achieved, []
        for desired in (self.desired, self.next_desired)[: 1 + (self.desired != self.next_desired).any()]:
            answers.append(rule(achieved, desired, self.infos))
            if achieved.dtype.kind == "f":
                rounding = _rounding(achieved) + _rounding(desired)
                away = np.where(achieved < desired, -rounding, rounding)
                answers += [
                    rule(nudged, desired, self.infos) for nudged in (achieved + away, achieved - away)
                ]
        return np.fmin.reduce(answers), np.fmax.reduce(answers)

    def goal_rewards(self, rule: Rule) -> Array:
        """[B]: the part of each reward that the rule accounts for."""
        given = rule(self.achieved, self.desired, self.infos)
        if (differs := np.abs(given - self.rewards) > 1e-6 * (1 + np.abs(given))).any():
            given[differs] = self.rewards[differs].clip(*self.take(differs).bounds(rule))
        return given

    def ended_by(self, rule: Rule | None) -> Array:
        """[B]: the terminations that the rule accounts for."""
        ended = np.zeros(len(self.terminated), bool)
        if rule is not None:
            ended[self.terminated] = self.take(self.terminated).bounds(rule)[1] > 0
        return ended


def _rounding(goals: Array) -> Array:
    """Bound each goal's rounding error. Round numbers, as on a grid, are taken to be exact.

    A double that float32 can represent is assumed to have been computed in float32.
    """
    own, single = (2 * np.finfo(dtype).eps * np.abs(goals) for dtype in (goals.dtype, np.float32))
    error = np.where(goals.astype(np.float32) == goals, single, own)
    return np.where((goals % 0.25 == 0) & (own < 1e-3), 0, error)


class GoalRules(Protocol):
    @property
    def reward(self) -> Rule: ...

    @property
    def terminated(self) -> Rule | None: ...

    def check(self, horizon: Horizon, best_rewards: Array) -> None:
        """Raise unless the rules explain the horizon's rewards, and update `best_rewards`."""


def ends_episode(goal_rewards: Array, best_rewards: Array) -> Array:
    """Whether each reward exceeds that of any non-terminal step, if such rewards have ended episodes."""
    going_on, ending = best_rewards
    ends: Array = (goal_rewards > going_on) & (ending > going_on > -np.inf)
    return ends


class Hindsight:
    """Relabels only what depends on the goal. Other reward terms and other terminations are kept."""

    def __init__(self, parts: tuple[int, int], load_rules: Callable[[], GoalRules]) -> None:
        """`parts` holds the indices of the achieved and the desired goal in the observation."""
        self.share = 0.0
        self.best_rewards = np.full(2, -np.inf)
        """The highest goal rewards in a non-terminal step, and in a termination that no rule explains."""
        self._parts = parts
        self._achieved, self._desired = parts
        self._load_rules = load_rules

    @cached_property
    def rules(self) -> GoalRules:
        return self._load_rules()

    def choose(self, buffer: Rows, random: np.random.Generator, rows: Array) -> "Goals":
        chosen = np.flatnonzero(random.random(len(rows)) < self.share)
        relabelled = rows[chosen]
        later = buffer.along(relabelled, random.integers(buffer.steps_left(relabelled) + 1))
        return Goals(chosen, buffer.frames_of("reached", self._achieved, np.maximum(later, relabelled)))

    def relabel(self, buffer: Rows, goals: "Goals", steps: Array, rewards: Array, terminated: Array) -> None:
        """Relabel `rewards` and `terminated` [B, n] in place, for the rows `steps`. -1 marks no row."""
        among, step = np.nonzero(steps[goals.chosen] >= 0)
        if not len(among):
            return
        rules, place = self.rules, (goals.chosen[among], step)
        real = GoalSteps.of_rows(buffer, self._parts, steps[place])
        relabelled = real.achieved, goals.frames[among], real.infos
        old_rewards, new_rewards = real.goal_rewards(rules.reward), rules.reward(*relabelled)
        rewards[place] += new_rewards - old_rewards
        ended = real.ended_by(rules.terminated) | ends_episode(old_rewards, self.best_rewards)
        ends = ends_episode(new_rewards, self.best_rewards)
        if rules.terminated is not None:
            ends |= rules.terminated(*relabelled) > 0
        terminated[place] = (real.terminated & ~ended) | ends

    def insert_goals(self, goals: "Goals", observations: list[Any]) -> None:
        """Write the new goals into the observations, in every frame of a stack."""
        part = observations[self._desired]
        stacked = np.concatenate([goals.frames] * (part.shape[1] // goals.frames.shape[1]), 1)
        if isinstance(part, np.ndarray):
            part[goals.chosen] = stacked
        else:
            part.index_copy_(0, to_tensor(goals.chosen, part.device), to_tensor(stacked, part.device))


class Goals(NamedTuple):
    chosen: Array  # [M]: the indices in a batch that are relabelled
    frames: Array  # [M, ...]: their new goals

    def spread(self, owners: Array) -> "Goals":
        """The goals of a longer batch, whose row i takes the goal of this batch's row `owners[i]`."""
        chosen = np.flatnonzero(np.isin(owners, self.chosen))
        return Goals(chosen, self.frames[self.chosen.searchsorted(owners[chosen])])

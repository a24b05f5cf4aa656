"""The scale by which an off-policy algorithm divides rewards, under `policy.robust_scaling`."""

import math

import numpy as np
import torch

from rollcast_learner.data.horizon import Horizon
from rollcast_learner.data.replay import ReplayBuffer
from rollcast_policy.cuda import on_device
from rollcast_policy.policy import Policy
from rollcast_proto.spaces import Array

MAX_SCALED_REWARD = 30
"""No scaled reward is larger than this, though the first of a sparse kind would otherwise be."""
INHERITED_STEPS = 10_000
OUTGROWN = 100
"""Steps are forgotten if their mean reward was this many times the largest in a later stretch. That is true
of a state that diverged, and not of a rare large cost, which is one step among thousands."""
STRETCH_STEPS = 1000, 10_000
"""A stretch's shortest and longest length. Between them, it ends once it has an episode for each env."""


class _Sizes:
    def __init__(self, steps: float = 0.0, unit: float = 0.0) -> None:
        self.steps = steps
        self.squares = steps * unit**2
        self.largest = 0.0

    def add(self, rewards: Array, weights: Array) -> None:
        sizes = weights * np.abs(rewards)
        self.steps += float(np.square(weights).sum())
        self.squares += float(np.square(sizes).sum())
        self.largest = max(self.largest, float(sizes.max()))


class _Stretch:
    def __init__(self, first_row: int) -> None:
        self.first_row = first_row
        self.sizes = _Sizes()
        self.episodes = 0
        self.total = 0.0  # of the rewards' sizes, with no weights
        self.largest = 0.0


class RewardSize:
    """Keeps the policy's buffer `reward_unit` at the root mean square of the rewards so far.

    A diverging state has the same low weight here as in the losses. Once the policy no longer lets the state
    diverge, those steps are forgotten, or they would set the critics' scale for good.
    """

    def __init__(self, policy: Policy, data: ReplayBuffer | None = None) -> None:
        unit = policy.get_buffer("reward_unit").item()
        self.first_kept = 0
        """The replay buffer's rows before this one are forgotten."""
        self._sizes = _Sizes(INHERITED_STEPS * (unit != 1), unit)  # a critic from --init-from has its unit
        self._stretch = _Stretch(0)
        self._heaviest = 0.0  # the largest mean size in a stretch that is not forgotten
        if data is not None:
            self._sizes.add(data.column("rewards", np.arange(len(data))), np.ones(len(data)))
            self._show(policy)

    @torch.no_grad()
    def add(self, horizon: Horizon, policy: Policy, first_row: int) -> None:
        """`first_row` is the number that the horizon's first step gets in the buffer."""
        valid, stretch = horizon.valid, self._stretch
        if not len(rewards := horizon.rewards[valid]):
            return
        weights = np.ones(len(rewards))
        if policy.inputs.can_run_away:
            seen = on_device([part[valid] for part in horizon.observations], policy.action_centre.device)
            weights = policy.inputs.relevance(policy.inputs(seen)).cpu().double().numpy()
        self._sizes.add(rewards, weights)
        stretch.sizes.add(rewards, weights)
        stretch.episodes += int(np.count_nonzero(horizon.terminated | horizon.truncated))
        stretch.total += float(np.abs(rewards).sum())
        stretch.largest = max(stretch.largest, float(np.abs(rewards).max()))
        steps = first_row + len(rewards) - stretch.first_row
        if steps >= STRETCH_STEPS[stretch.episodes < valid.shape[1]]:
            if self._heaviest > OUTGROWN * stretch.largest > 0:
                self._sizes, self._heaviest, self.first_kept = stretch.sizes, 0.0, stretch.first_row
            self._heaviest = max(self._heaviest, stretch.total / steps)
            self._stretch = _Stretch(stretch.first_row + steps)
        self._show(policy)

    def _show(self, policy: Policy) -> None:
        if (sizes := self._sizes).squares:
            unit = max(math.sqrt(sizes.squares / sizes.steps), sizes.largest / MAX_SCALED_REWARD, 1e-30)
            policy.get_buffer("reward_unit").fill_(unit)

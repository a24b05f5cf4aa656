"""The unit in which an off-policy algorithm counts rewards, under `policy.robust_scaling`."""

import math

import numpy as np
import torch

from rollcast_learner.data.horizon import Horizon
from rollcast_learner.data.replay import ReplayBuffer
from rollcast_policy.cuda import on_device
from rollcast_policy.policy import Policy
from rollcast_proto.spaces import Array

MOST_UNITS = 30
"""No reward is larger, as the first of a sparse kind would otherwise be."""
INHERITED_STEPS = 10_000


class RewardSize:
    """Keeps the policy's buffer `reward_unit` at the root mean square of all the rewards so far.

    A state that has run away counts for as little here as it does in the losses.
    """

    def __init__(self, policy: Policy, data: ReplayBuffer | None = None) -> None:
        unit = policy.get_buffer("reward_unit").item()
        self.steps = float(INHERITED_STEPS if unit != 1 else 0)  # a critic from --init-from has its unit
        self.squares = self.steps * unit**2
        self.largest = 0.0
        if data is not None:
            self._count(np.abs(data.column("rewards", np.arange(len(data)))), np.ones(len(data)), policy)

    @torch.no_grad()
    def add(self, horizon: Horizon, policy: Policy) -> None:
        unit, valid = policy.get_buffer("reward_unit"), horizon.valid
        if not valid.any():
            return
        weights = np.ones(np.count_nonzero(valid))
        if policy.inputs.can_run_away:
            seen = on_device([part[valid] for part in horizon.observations], unit.device)
            weights = policy.inputs.relevance(policy.inputs(seen)).cpu().double().numpy()
        self._count(weights * np.abs(horizon.rewards[valid]), weights, policy)

    def _count(self, sizes: Array, weights: Array, policy: Policy) -> None:
        self.steps += float(np.square(weights).sum())
        self.squares += float(np.square(sizes, dtype=np.float64).sum())
        self.largest = max(self.largest, float(sizes.max()))
        if self.squares:
            size = max(math.sqrt(self.squares / self.steps), self.largest / MOST_UNITS, 1e-30)
            policy.get_buffer("reward_unit").fill_(size)

"""A bonus for rarely seen observations, which keeps an untrained policy from settling for doing nothing.

It has advantages of its own, which are added to the reward's. So it needs no unit, and the critic never
learns it. The bonus is the elliptical one of Henaff et al. 2022, on random Fourier features.
"""

import math

import numpy as np
import torch
from torch import Tensor

from rollcast.algorithms.ppo.scaling import weighed_and_standardised
from rollcast_learner.data.horizon import Horizon
from rollcast_learner.data.returns import gae
from rollcast_policy.cuda import on_device
from rollcast_policy.policy import Policy
from rollcast_proto.spaces import Array

FEATURES = 96
GAMMA, GAE_LAMBDA = 0.95, 0.9
_RIDGE = 1e-3


def counted_parts(policy: Policy) -> list[int]:
    """The places of the observation's low-dimensional vector parts that the actor sees."""
    settings = policy.config.policy
    return [
        place
        for place, part in enumerate(policy.spec.observation)
        if not (part.padded or part.kind == "image" or settings.convolves(part) or settings.hides(part))
        and not (settings.embeds(part) or settings.leaves_raw(part))
    ]


def _pays_for_surviving(horizon: Horizon) -> bool:
    rewards = horizon.raw_rewards[horizon.valid & ~horizon.terminated]
    return bool(horizon.terminated.any() and rewards.size and 0 < rewards.min() == rewards.max())


class Novelty:
    def __init__(self, policy: Policy) -> None:
        places, frames = counted_parts(policy), policy.config.env.frame_stack
        width = sum(math.prod(policy.inputs.shapes[place]) for place in places)
        numbers = frames * sum(policy.spec.observation[place].size for place in places)
        self.frequencies = torch.randn(width, FEATURES) / math.sqrt(numbers)
        self.phases = 2 * math.pi * torch.rand(FEATURES)
        self.has_use = True
        self.visits = np.eye(FEATURES)
        """The sum of φφᵀ over every step so far, so that φᵀ·visits⁻¹·φ is about one over a count."""

    def is_of_use(self, horizon: Horizon) -> bool:
        """False if every step pays the same until a failure, since the bonus would then reward failing."""
        self.has_use = self.has_use if horizon.number else not _pays_for_surviving(horizon)
        return self.has_use

    @torch.no_grad()
    def advantages(self, horizon: Horizon, policy: Policy, relevance: Array) -> Array:
        """The bonus's standardised advantages [T, N]. Call this once for each horizon."""
        seen, reached = (
            self._features(own, policy) for own in (horizon.observations, horizon.next_observations)
        )
        valid, shape = torch.from_numpy(horizon.valid.reshape(-1, 1)), horizon.valid.shape
        counted = seen * valid
        self.visits = self.visits + (counted.T @ counted).double().numpy()
        inverse = torch.linalg.inv(torch.from_numpy(self.visits))
        bonuses = ((reached.double() @ inverse) * reached).sum(1).clamp(min=1e-30).log().float()
        bonuses -= bonuses[valid[:, 0]].mean()
        # Its values are linear in the features, and fitted anew to each horizon by LSTD.
        discounts = torch.from_numpy(np.float32(GAMMA) * ~horizon.terminated.reshape(-1, 1))
        system = (counted.T @ (seen - discounts * reached)).double() + _RIDGE * len(seen) * torch.eye(
            FEATURES
        )
        weights = torch.linalg.solve(system, (counted.T @ bonuses).double()).float()
        rewards, values, next_values = (
            own.numpy().reshape(shape) for own in (bonuses, seen @ weights, reached @ weights)
        )
        rewards, terminated = np.where(horizon.valid, rewards, values), horizon.terminated | ~horizon.valid
        advantages = gae(rewards, values, next_values, terminated, horizon.truncated, GAMMA, GAE_LAMBDA)
        return weighed_and_standardised(advantages, relevance, horizon.valid)

    def _features(self, observations: list[Array], policy: Policy) -> Tensor:
        """The random Fourier features [T × N, FEATURES]."""
        flat = [part.reshape(-1, *part.shape[2:]) for part in observations]
        inputs = policy.inputs(on_device(flat, policy.action_centre.device))
        numbers = torch.cat([inputs[place].flatten(1).float() for place in counted_parts(policy)], 1)
        return torch.addmm(self.phases.cpu(), numbers.cpu(), self.frequencies.cpu()).cos()

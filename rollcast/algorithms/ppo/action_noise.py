"""How PPO sets the randomness of its actions outside the gradient steps."""

import math

import torch
from torch import Tensor

from rollcast_learner.data.batch import Batch
from rollcast_policy.networks.distributions import ActionDistribution
from rollcast_proto.config import Config

NARROWING_SHARE, LAST_STD_SHARE = 0.6, 0.04
MAX_DOUBLINGS = 12
MIN_START_ENTROPY = 0.1  # as a share of the uniform distribution's


def clamp_log_std(log_std: Tensor, config: Config, horizon: int) -> None:
    """Sticky noise needs a wide Gaussian. Limits need a narrow one at the end, as the mean must keep them."""
    steps, first = (horizon + 1) * config.horizon_steps, config.policy.initial_std
    if steps < config.rollout.sticky_steps:
        log_std.data.clamp_(min=math.log(first * (1 - steps / config.rollout.sticky_steps)))
    elif config.limits and (left := config.remaining_share(horizon)) < NARROWING_SHARE:
        log_std.data.clamp_(max=math.log(first * LAST_STD_SHARE ** (1 - left / NARROWING_SHARE)))


@torch.no_grad()
def logit_scale(distribution: ActionDistribution, batch: Batch, max_entropy: float) -> float:
    """The factor for the logits of an evaluated batch that brings their entropy into a usable range.

    A cloned policy is so confident that it would never explore, and Q-values as logits would act at random.
    """

    def entropy(factor: float) -> Tensor:
        return distribution.evaluate(factor * batch.heads, batch.masks, batch.actions)[1].mean()

    lowest, highest = (share * entropy(1e-6) for share in (MIN_START_ENTROPY, max_entropy))
    factor = 1.0
    for _ in range(MAX_DOUBLINGS):
        now = entropy(factor)
        factor *= 0.5 if now < lowest else 2 if now > highest * 1.001 else 1
    return factor

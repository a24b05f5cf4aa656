"""The `sac` table."""

from typing import Literal

from pydantic import Field

from rollcast_config.algorithms import Linear, OffPolicySettings
from rollcast_proto.config_types import NonNegative


class SacSettings(OffPolicySettings):
    lr: float = Field(3e-4, ge=0)
    """Adam's learning rate for the actor, the critics and the temperature."""
    tau: float = Field(0.005, ge=0, le=1)
    """The Polyak averaging rate of the target networks, per gradient step."""
    alpha: NonNegative | Literal["auto"] = "auto"
    """The entropy temperature, or `auto` to learn it."""
    initial_alpha: float = Field(1.0, gt=0)
    """The initial value of a learned temperature."""
    target_entropy: float | Literal["auto"] = "auto"
    """The target entropy in nats, or `auto` to use the next two keys. In a mixed action it applies to the
    Box."""
    entropy_per_element: float = -1.0
    """The target entropy per Box element, in nats."""
    entropy_share: float = Field(Linear(0.5, 0.1), ge=0, lt=1)
    """The target entropy of the discrete elements, as a share of the maximum."""
    entropy_bonus: bool = True
    """Include the entropy term in the critics' targets."""
    pessimism: float = Field(1.0, ge=0, le=1)
    """How targets combine the twin critics: 1 takes their minimum, and 0 their mean."""
    relative_values: bool = False
    """Scale down the losses in [states with large negative values](built-in.md#sac-and-oac)."""
    reward_scale: float = Field(1.0, gt=0)
    """A factor that multiplies the rewards, after any normalisation."""
    critic_warmup: int = Field(0, ge=0)
    """The number of initial env steps in which only the critics train."""
    anchor: float = Field(0.0, ge=0)
    """The weight of the distance from the starting policy's actions, in mean TD errors."""

"""The `sac` table."""

from typing import Literal

from pydantic import Field

from rollcast_config.algorithms import Linear, OffPolicySettings
from rollcast_proto.config_types import NonNegative


class SacSettings(OffPolicySettings):
    lr: float = Field(
        3e-4, ge=0, description="Adam's learning rate, for the actor, the critics and the temperature."
    )
    tau: float = Field(
        0.005, ge=0, le=1, description="How far the targets move towards the critics at each gradient step."
    )
    alpha: NonNegative | Literal["auto"] = Field(
        "auto", description="The temperature, or `auto` to learn it."
    )
    initial_alpha: float = Field(1.0, gt=0, description="What a learned temperature starts at.")
    target_entropy: float | Literal["auto"] = Field(
        "auto",
        description="`auto` follows the next two keys. If the action has a Box, a number is the Box's.",
    )
    entropy_per_element: float = Field(-1.0, description="The target entropy for each Box element.")
    entropy_share: float = Field(
        Linear(0.5, 0.1),
        ge=0,
        lt=1,
        description="The target entropy of the discrete elements, as a share of a uniform choice's.",
    )
    entropy_bonus: bool = Field(True, description="Whether the critics' targets count later steps' entropy.")
    pessimism: float = Field(
        1.0, ge=0, le=1, description="A target takes the lower twin's value at 1, and the twins' mean at 0."
    )
    relative_values: bool = Field(
        False, description="Whether the losses divide each state's part by the size of a negative value."
    )
    reward_scale: float = Field(
        1.0, gt=0, description="Rewards are multiplied by this, once they are scaled."
    )
    critic_warmup: int = Field(0, ge=0, description="The first steps, in which the critics train alone.")
    anchor: float = Field(
        0.0,
        ge=0,
        description="The weight of the distance from the starting policy's actions, in mean TD errors.",
    )

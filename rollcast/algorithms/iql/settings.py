"""The `iql` table."""

from pydantic import Field

from rollcast_config.algorithms import OfflineSettings


class IqlSettings(OfflineSettings):
    gamma: float = Field(0.99, ge=0, le=1, description="The discount.")
    n_step: int = Field(3, ge=1, le=10_000, description="Rewards that are summed before a target bootstraps.")
    sequence: int = Field(
        32,
        ge=1,
        le=10_000,
        description="Sequence length for recurrent training. The burn-in is equally long.",
    )
    expectile: float = Field(
        0.7, gt=0, lt=1, description="Of the actions' values, which a state's follows. 0.5 is their mean."
    )
    sharpness: float = Field(
        4.0,
        ge=0,
        description="An action weighs e to this power for each deviation of its advantage; 0 is cloning.",
    )
    tau: float = Field(
        0.02, ge=0, le=1, description="How far the targets move towards the critics at each gradient step."
    )

"""The `crossq` table. It has SAC's keys too."""

from pydantic import Field

from rollcast.algorithms.sac.settings import SacSettings
from rollcast_config.algorithms import Linear


class CrossqSettings(SacSettings):
    lr: float = Field(
        Linear(1e-3, 1e-4),
        ge=0,
        description="Adam's learning rate, for the actor, the critics and the temperature.",
    )
    tau: float = Field(
        0.02, ge=0, le=1, description="How far the targets move towards the critics at each gradient step."
    )
    actor_every: int = Field(3, ge=1, description="Steps of the critics for each one of the actor.")
    prediction: float = Field(
        100.0, ge=0, description="The most weight of the critics' loss for predicting a step's effects."
    )

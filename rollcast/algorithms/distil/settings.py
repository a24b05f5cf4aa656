"""The `distil` table."""

from pydantic import Field

from rollcast_config.algorithms import AlgorithmSettings, Linear


class DistilSettings(AlgorithmSettings):
    teacher: str | None = Field(None, description="The run or the policy file whose actions are learned.")
    epochs: int = Field(4, ge=1, description="Passes over each horizon.")
    minibatch: int = Field(
        256, ge=1, description="Steps per gradient step; with memory, rounded down to whole sequences."
    )
    lr: float = Field(Linear(2e-3, 0.0), ge=0, description="Adam's learning rate.")
    max_grad_norm: float = Field(1.0, gt=0, description="The gradient is scaled down to this norm.")

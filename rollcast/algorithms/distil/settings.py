"""The `distil` table."""

from pydantic import Field

from rollcast_config.algorithms import AlgorithmSettings, Linear


class DistilSettings(AlgorithmSettings):
    teacher: str | None = None
    """The run or policy file whose actions the student learns."""
    epochs: int = Field(4, ge=1)
    """The number of passes over each horizon."""
    minibatch: int = Field(256, ge=1)
    """The minibatch size in steps. For a recurrent policy, it is rounded down to whole sequences."""
    lr: float = Field(Linear(2e-3, 0.0), ge=0)
    """Adam's learning rate."""
    max_grad_norm: float = Field(1.0, gt=0)
    """The norm to which gradients are clipped."""

"""The `iql` table."""

from pydantic import Field

from rollcast_config.algorithms import OfflineSettings


class IqlSettings(OfflineSettings):
    gamma: float = Field(0.99, ge=0, le=1)
    """The discount factor."""
    n_step: int = Field(3, ge=1, le=10_000)
    """The number of rewards in an n-step return."""
    sequence: int = Field(32, ge=1, le=10_000)
    """The sequence length for recurrent training, in steps. The burn-in is equally long."""
    expectile: float = Field(0.7, gt=0, lt=1)
    """The expectile of the Q-values to which the state value is fitted. 0.5 is their mean."""
    sharpness: float = Field(4.0, ge=0)
    """The inverse temperature of the advantage weights, for normalised advantages. 0 is plain cloning."""
    tau: float = Field(0.02, ge=0, le=1)
    """The Polyak averaging rate of the target networks, per gradient step."""

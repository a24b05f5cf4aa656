"""The `crossq` table. It has SAC's keys too."""

from pydantic import Field

from rollcast.algorithms.sac.settings import SacSettings
from rollcast_config.algorithms import Linear


class CrossqSettings(SacSettings):
    lr: float = Field(Linear(1e-3, 1e-4), ge=0)
    tau: float = Field(0.02, ge=0, le=1)
    actor_every: int = Field(3, ge=1)
    """The number of critic updates per actor update."""
    prediction: float = Field(100.0, ge=0)
    """The maximum weight of the critics' auxiliary loss, which predicts the reward and the next features."""

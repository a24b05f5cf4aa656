"""The `oac` table. OAC reads the `sac` table too."""

from pydantic import Field

from rollcast_config.algorithms import AlgorithmSettings


class OacSettings(AlgorithmSettings):
    beta_ub: float = Field(4.66, ge=0)
    """β, the weight of the critics' disagreement in the upper confidence bound."""
    delta: float = Field(23.53, ge=0)
    """δ, the KL divergence between the exploration policy and the trained policy."""

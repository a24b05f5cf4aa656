"""Optimistic actor-critic (Ciosek et al. 2019)."""

from rollcast.algorithms.oac.policy import OptimisticActor
from rollcast.algorithms.oac.settings import OacSettings
from rollcast.algorithms.sac.algorithm import SAC
from rollcast_policy.policy import Policy
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import EnvSpec


class OAC(SAC):
    """Optimistic actor-critic: SAC, with exploration shifted towards the critics' upper confidence bound.

    It trains exactly as `SAC` does, and needs a Box action. Its hyperparameters are in the config table
    `oac`.
    """

    Settings = OacSettings  # type: ignore[assignment]

    @classmethod
    def make_policy(cls, config: Config, spec: EnvSpec) -> Policy:
        return OptimisticActor(config, spec)

    @classmethod
    def check(cls, config: Config, spec: EnvSpec) -> None:
        if not spec.continuous or config.policy.head:
            raise UsageError(
                f"{config.algo} explores by shifting the mean of a Box action, before anything is chosen. "
                "With no Box, or with policy.head, use --algo sac."
            )
        super().check(config, spec)

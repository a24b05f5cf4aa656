"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018)."""

from typing import ClassVar

from rollcast.algorithms.sac.base import SoftActorCritic
from rollcast.algorithms.sac.policy import SoftActor
from rollcast.algorithms.sac.settings import SacSettings
from rollcast_learner.algorithms.base import Presets
from rollcast_learner.data.batch import Batch
from rollcast_policy.policy import Policy
from rollcast_proto.config import Config
from rollcast_proto.spaces import EnvSpec


class SAC(SoftActorCritic):
    """Soft actor-critic, with twin critics and a learned temperature, for any kind of action.

    Its hyperparameters are in the config table `sac`. Override `loss` to change the critics' loss,
    `actor_loss` to change the actor's, or `evaluate` to edit a batch before the networks see it.
    """

    Settings = SacSettings
    presets: ClassVar[Presets] = {
        "low_dimensional": {
            "policy": {"hidden": [128, 128]},
            "sac": {
                "lr": {"start": 1e-3, "end": 1e-4},
                "initial_alpha": 0.1,
                "batch": 128,
                "n_step": 3,
                "entropy_bonus": False,
                "relative_values": True,
            },
        },
        "high_dimensional": {"sac": {"warmup_steps": 5000}},
    }

    @classmethod
    def make_policy(cls, config: Config, spec: EnvSpec) -> Policy:
        return SoftActor(config, spec)

    def train(self, batch: Batch) -> None:
        """Update the critics, then the actor and the temperature, and then the target networks."""
        self.train_critics(batch)
        self.train_actor(batch)
        self.move_targets()

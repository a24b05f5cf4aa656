"""Behaviour cloning."""

from typing import ClassVar

import numpy as np
from torch import Tensor

from rollcast.algorithms.bc.settings import BcSettings
from rollcast.algorithms.offline import Offline
from rollcast.algorithms.ppo.cloning import DemonstrationSampler, cloning_errors
from rollcast.algorithms.ppo.policy import ActorCritic
from rollcast_learner.algorithms.base import Presets, compiled
from rollcast_learner.algorithms.optimiser import Optimiser
from rollcast_learner.data.batch import Batch
from rollcast_learner.data.replay import ReplayBuffer
from rollcast_policy.policy import Policy
from rollcast_proto.config import Config
from rollcast_proto.spaces import EnvSpec


class BC(Offline):
    """Behaviour cloning: trains PPO's actor to imitate a dataset's actions, by maximum likelihood.

    Its hyperparameters are in the config table `bc`.
    """

    Settings = BcSettings
    presets: ClassVar[Presets] = {"high_dimensional": {"policy": {"hidden": [256, 256]}}}
    columns = ("imitation_loss",)
    needs_rewards = False
    policy: ActorCritic

    @classmethod
    def make_policy(cls, config: Config, spec: EnvSpec) -> Policy:
        return ActorCritic(config, spec)

    def setup(self) -> None:
        super().setup()
        self.optimiser = Optimiser(*self.policy.actors_own(), adopts=True)
        self.lessons = DemonstrationSampler()

    def train(self) -> None:
        batch = self.lessons.draw(self.dataset, self.policy, self.random, self.config.bc.batch)
        self.gradient_step(self.optimiser, self.loss, batch, self.config.bc.lr)

    def held_out_loss(self, data: ReplayBuffer, random: np.random.Generator, rows: int) -> Tensor:
        """Return the imitation loss on about `rows` rows of the held-out data."""
        batch = DemonstrationSampler().draw(data, self.policy, random, rows).slices(1)[0].to(self.device)
        return cloning_errors(self.policy, batch, batch.actions).mean()

    @compiled
    def loss(self, batch: Batch) -> Tensor:
        """Return the imitation loss: the negative log-likelihood of the batch's actions."""
        loss = cloning_errors(self.policy, batch, batch.actions).mean()
        self.log("imitation_loss", loss)
        return loss

"""Random network distillation (Burda et al. 2018): PPO, with an intrinsic reward for novel observations.

rollcast train MountainCarContinuous-v0 --algo examples/algorithms/rnd.py:RND
"""

import torch
from torch import nn

import rollcast


def network(inputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32))


class RND(rollcast.PPO):
    class Settings(rollcast.AlgorithmSettings):
        weight: float = 0.3  # the weight of the bonus: --set rnd.weight=0.1

    def setup(self):
        super().setup()
        inputs = sum(torch.Size(shape).numel() for shape in self.policy.inputs.shapes)
        self.target = network(inputs).requires_grad_(False)
        self.predictor = network(inputs)

    def surprise(self, observations):
        """The predictor's error [B] against the fixed, random target network."""
        x = torch.cat([part.flatten(1) for part in self.policy.inputs(observations)], 1)
        return (self.predictor(x) - self.target(x)).square().mean(1)

    @torch.no_grad()
    def rewards(self, horizon):
        reached = [part.flatten(0, 1) for part in self.tensors(horizon.next_observations)]
        surprise = self.surprise(reached).cpu().numpy().reshape(horizon.valid.shape)
        bonus = surprise / surprise[horizon.valid].mean()
        return super().rewards(horizon) + self.config.rnd.weight * bonus

    @rollcast.compiled
    def loss(self, batch):
        surprise = self.surprise(batch.observations).mean()
        self.log("surprise", surprise)
        return super().loss(batch) + surprise

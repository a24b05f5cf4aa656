"""PPO-Lagrangian (Ray et al. 2019): maximise the return, while the mean episode cost stays within a limit.

rollcast train examples/algorithms/delivery.py:Delivery --algo examples/algorithms/lagrangian.py:Lagrangian
"""

import numpy as np
import torch

import rollcast


class Lagrangian(rollcast.PPO):
    class Settings(rollcast.AlgorithmSettings):
        limit: float = 10.0
        margin: float = 0.1  # aim this share below the limit, since the cost oscillates around its target
        gain: float = 0.5  # the proportional gain of the Lagrange multiplier, `price`
        lr: float = 0.05  # its integral gain, per update

    presets = {"any": {"env": {"step_keys": ["cost"], "info_keys": ["cost:sum"]}}}

    def setup(self):
        super().setup()
        encoder = self.policy.make_encoder(critic=True)
        self.cost_critic = torch.nn.Sequential(encoder, self.policy.make_layers(encoder.width, 1))
        self.running_costs = np.zeros(self.config.env.count)
        self.price = self.lasting_price = 0.0

    def cost_values(self, observations):
        return self.cost_critic(self.policy.inputs(observations)).squeeze(1)

    def update(self, horizon):
        own, episode_costs = self.config.lagrangian, []
        self.running_costs *= ~horizon.fresh
        for costs, over in zip(horizon.infos["cost"] * horizon.valid, horizon.cleared, strict=True):
            self.running_costs += costs
            episode_costs += self.running_costs[over].tolist()
            self.running_costs *= ~over
        if episode_costs:
            excess = np.clip(np.mean(episode_costs) / own.limit - 1 + own.margin, -1, 1)
            self.lasting_price = max(0.0, self.lasting_price + own.lr * excess)
            self.price = max(0.0, self.lasting_price + own.gain * excess)
        self.log("price", self.price)
        super().update(horizon)

    @torch.no_grad()
    def batch_columns(self, horizon):
        shape = horizon.valid.shape
        values, next_values = (
            self.cost_values([x.flatten(0, 1) for x in self.tensors(parts)]).cpu().numpy().reshape(shape)
            for parts in (horizon.observations, horizon.next_observations)
        )
        costs = horizon.infos["cost"] / self.config.lagrangian.limit
        self.cost_advantages, targets = super().advantages_and_targets(horizon, costs, values, next_values)
        self.cost_advantages /= np.abs(costs).mean() + 1e-8
        return {"cost_targets": targets}

    def advantages_and_targets(self, horizon, rewards, values, next_values):
        advantages, targets = super().advantages_and_targets(horizon, rewards, values, next_values)
        return advantages - self.price * np.abs(rewards).mean() * self.cost_advantages, targets

    @rollcast.compiled
    def loss(self, batch):
        cost_loss = (self.cost_values(batch.observations) - batch.cost_targets).square().mean()
        return super().loss(batch) + 0.5 * cost_loss

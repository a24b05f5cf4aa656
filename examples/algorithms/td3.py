"""TD3 (Fujimoto et al. 2018), written from scratch on `rollcast.Algorithm`.

rollcast train Pendulum-v1 --algo examples/algorithms/td3.py:TD3 --steps 20k

It keeps its own replay buffer, to show that whatever is on `self` is checkpointed. A subclass of
`rollcast.OffPolicy` would get a leaner one, and the warm-up, for free.
"""

import copy
from typing import ClassVar

import numpy as np
import torch
from torch import nn

import rollcast


class Actor(nn.Module):
    def __init__(self, policy):
        super().__init__()
        self.encoder = policy.make_encoder()
        self.layers = policy.make_layers(self.encoder.width, policy.spec.action_width)

    def forward(self, inputs):
        """Actions between -1 and 1."""
        return self.layers(self.encoder(inputs)).tanh()


class Critics(nn.Module):
    def __init__(self, policy):
        super().__init__()
        self.encoder = policy.make_encoder(critic=True)
        width = self.encoder.width + policy.spec.action_width
        self.twins = nn.ModuleList(policy.make_layers(width, 1) for _ in range(2))

    def forward(self, inputs, actions):
        x = torch.cat([self.encoder(inputs), actions], 1)
        return [twin(x).squeeze(1) for twin in self.twins]


class NoisyPolicy(rollcast.Policy):
    """The policy that the inference replicas run. The critics stay in the learner."""

    def __init__(self, config, spec):
        super().__init__(config, spec)
        self.actor = Actor(self)

    def greedy(self, observations, masks, state):
        return rollcast.Decision(self.from_unit(self.actor(self.inputs(observations))))

    def sample(self, observations, masks, state, noise):
        actions = self.actor(self.inputs(observations)) + self.config.td3.exploration * noise
        return rollcast.Decision(self.from_unit(actions.clamp(-1, 1)))


class TD3(rollcast.Algorithm):
    class Settings(rollcast.AlgorithmSettings):
        lr: float = 1e-3
        gamma: float = 0.99
        tau: float = 0.005
        batch: int = 256
        buffer: int = 200_000
        warmup_steps: int = 1000
        exploration: float = 0.1
        smoothing: float = 0.2

    presets: ClassVar = {
        "any": {
            "env": {"count": 4},
            "rollout": {"horizon": 16},
            "policy": {"hidden": [256, 256], "normalize_obs": False},
        }
    }

    @classmethod
    def make_policy(cls, config, spec):
        return NoisyPolicy(config, spec)

    @classmethod
    def check(cls, config, spec):
        if spec.choices or len(spec.observation) > 1:
            raise rollcast.UsageError("this TD3 needs one Box of observations, and Box actions.")

    @classmethod
    def warmup_steps(cls, config):
        return config.td3.warmup_steps

    def setup(self):
        self.critics = Critics(self.policy)
        self.target_actor = copy.deepcopy(self.policy.actor)
        self.target_critics = copy.deepcopy(self.critics)
        self.actor_optimiser = rollcast.Optimiser(self.policy.actor)
        self.critic_optimiser = rollcast.Optimiser(self.critics)
        self.memory = {}
        self.steps_taken = 0

    def update(self, horizon):
        td3 = self.config.td3
        new = {
            "seen": horizon.observations[0],
            "actions": horizon.actions,
            "rewards": horizon.rewards,
            "terminated": horizon.terminated,
            "reached": horizon.next_observations[0],
        }
        for name, column in new.items():
            rows = column[horizon.valid]
            self.memory[name] = np.concatenate([self.memory.get(name, rows[:0]), rows])[-td3.buffer :]
        if (horizon.number + 1) * self.config.horizon_steps <= td3.warmup_steps:
            return
        for _ in range(self.config.horizon_steps):
            rows = self.random.integers(len(self.memory["rewards"]), size=td3.batch)
            batch = rollcast.Batch(**{name: column[rows] for name, column in self.memory.items()})
            self.gradient_step(self.critic_optimiser, self.critic_loss, batch, td3.lr)
            self.steps_taken += 1
            if self.steps_taken % 2 == 0:
                self.gradient_step(self.actor_optimiser, self.actor_loss, batch, td3.lr)
                self.move_towards(self.target_actor, self.policy.actor, td3.tau)
                self.move_towards(self.target_critics, self.critics, td3.tau)

    def critic_loss(self, batch):
        td3, policy = self.config.td3, self.policy
        with torch.no_grad():
            reached = policy.inputs([batch.reached])
            noise = (td3.smoothing * torch.randn_like(batch.actions)).clamp(-0.5, 0.5)
            next_actions = (self.target_actor(reached) + noise).clamp(-1, 1)
            next_q = torch.minimum(*self.target_critics(reached, next_actions))
            target = batch.rewards + td3.gamma * next_q * ~batch.terminated
        values = self.critics(policy.inputs([batch.seen]), policy.to_unit(batch.actions))
        loss = sum((q - target).square().mean() for q in values)
        self.log("critic_loss", loss)
        return loss

    @rollcast.compiled
    def actor_loss(self, batch):
        seen = self.policy.inputs([batch.seen])
        mean_q = self.critics(seen, self.policy.actor(seen))[0].mean()
        self.log("mean_q", mean_q)
        return -mean_q

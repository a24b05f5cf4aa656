"""Optimistic collection with `PathCollector`, and a remote evaluator.

python optimistic_paths.py [EPOCHS]
"""

import copy
import sys

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import rollcast

ALPHA, GAMMA, LENGTH = 0.1, 0.98, 200


def layers(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


class Policy(nn.Module):
    def __init__(self, deterministic=False):
        super().__init__()
        self.net, self.deterministic = layers(3, 2), deterministic

    @property
    def stochastic_policy(self):
        return self

    def forward(self, observation):
        mean, log_std = self.net(observation).chunk(2, -1)
        normal = torch.distributions.Normal(mean, log_std.clamp(-5, 1).exp())
        raw = normal.rsample()
        log_prob = normal.log_prob(raw) - torch.log(1 - raw.tanh() ** 2 + 1e-6)
        return raw.tanh(), mean, log_std, log_prob, normal.scale, raw

    def reset(self):
        pass

    def get_action(self, observation):
        action, mean, *_ = self(torch.as_tensor(observation))
        return (mean.tanh() if self.deterministic else action).detach().numpy(), {}


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = layers(4, 1)

    def forward(self, observation, action):
        return self.net(torch.cat([observation, action], 1))


def descend(optimiser, loss):
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


torch.manual_seed(0)
torch.set_num_threads(1)
policy, critics = Policy(), nn.ModuleList([Critic(), Critic()])
targets = copy.deepcopy(critics).requires_grad_(False)
for_policy, for_critics = (torch.optim.Adam(module.parameters(), 2e-3) for module in (policy, critics))
optimism = {"policy": policy, "qfs": critics, "hyper_params": {"beta_UB": 4.66, "delta": 0.5}}
env = gym.make("Pendulum-v1")
env.reset(seed=0)
collector, paths = rollcast.PathCollector(env), []

with rollcast.RemotePathCollector("Pendulum-v1", seed=1, policy_producer=Policy) as evaluator:
    for epoch in range(int(sys.argv[1]) if len(sys.argv) > 1 else 40):
        evaluation = evaluator.async_collect_new_paths(LENGTH, 3 * LENGTH, True, True, policy.state_dict())
        paths += collector.collect_new_paths(policy, LENGTH, LENGTH, False, True, optimism)
        keys = ("observations", "actions", "rewards", "next_observations")
        data = [torch.tensor(np.concatenate([path[key] for path in paths])).float() for key in keys]
        for rows in torch.randint(len(data[0]), (LENGTH, 128)):  # soft actor-critic
            seen, actions, rewards, reached = (column[rows] for column in data)
            with torch.no_grad():
                next_actions, _, _, log_probs, *_ = policy(reached)
                goal = rewards + GAMMA * (
                    torch.min(*(q(reached, next_actions) for q in targets)) - ALPHA * log_probs
                )
            descend(for_critics, sum(((q(seen, actions) - goal) ** 2).mean() for q in critics))
            actions, _, _, log_probs, *_ = policy(seen)
            descend(for_policy, (ALPHA * log_probs - torch.min(*(q(seen, actions) for q in critics))).mean())
            for target, source in zip(targets.parameters(), critics.parameters(), strict=True):
                target.lerp_(source.detach(), 0.01)
        print(f"mean return {np.mean([path['rewards'].sum() for path in evaluation.result()]):.1f}")
        collector.end_epoch(epoch)
        evaluator.end_epoch(epoch)

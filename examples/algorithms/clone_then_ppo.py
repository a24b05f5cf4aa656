"""Behaviour cloning, and then PPO from the cloned weights.

python examples/algorithms/clone_then_ppo.py
"""

import gymnasium as gym
import numpy as np
import torch

import rollcast

ENV = "MountainCar-v0"


def teacher(observation):
    """Push the way that the car is rolling. It reaches the flag, though not by the quickest way."""
    return 2 if observation[1] > 0 else 0


def play(choose, episodes):
    """Roll out a policy, and return its observations, its actions and its mean return."""
    env = gym.make(ENV)
    observations, actions, total = [], [], 0.0
    for episode in range(episodes):
        observation, _ = env.reset(seed=episode)
        over = False
        while not over:
            observations.append(observation)
            actions.append(choose(observation))
            observation, reward, terminated, truncated, _ = env.step(actions[-1])
            total += reward
            over = terminated or truncated
    return np.array(observations), np.array(actions), total / episodes


observations, actions, score = play(teacher, 20)
print(f"the teacher scores {score:.0f}")

agent = rollcast.Agent.new(ENV)
agent.observe(observations)  # fits the observation statistics
inputs = agent.tensors(observations)
targets = torch.tensor(actions, dtype=torch.float32)[:, None]
optimiser = torch.optim.Adam(agent.module.parameters(), 1e-3)
for _ in range(100):
    optimiser.zero_grad()
    (-agent.module.log_prob(inputs, targets).mean()).backward()
    optimiser.step()
agent.save("cloned.safetensors")
print(f"its clone agrees with {np.mean(agent.act_batch(observations)[0] == actions):.0%} of its actions")

run = rollcast.train(ENV, init_from="cloned.safetensors", steps="100k")
trained = rollcast.load(run.path)
print(f"after PPO it scores {play(lambda observation: trained.act(observation)[0], 20)[2]:.0f}")

"""A2C with `rollcast.make_vec_envs`.    python a2c.py [UPDATES]"""

import sys

import torch
from torch import nn

import rollcast

ENVS, STEPS, GAMMA = 16, 8, 0.99

torch.manual_seed(0)
torch.set_num_threads(1)
envs = rollcast.make_vec_envs("CartPole-v1", seed=0, num_processes=ENVS, gamma=GAMMA)
actor, critic = (nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, outputs)) for outputs in (2, 1))
optimiser = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 3e-3)
observations, scores = envs.reset(), []

for _ in range(int(sys.argv[1]) if len(sys.argv) > 1 else 400):
    steps = []
    for _ in range(STEPS):
        policy, values = torch.distributions.Categorical(logits=actor(observations)), critic(observations)
        actions = policy.sample()
        observations, rewards, done, infos = envs.step(actions)
        for env, info in enumerate(infos):
            if info["TimeLimit.truncated"]:  # bootstrap, since the episode did not terminate
                rewards[env] += GAMMA * critic(info["terminal_observation"]).detach()
        scores += [info["episode"]["r"] for info in infos if "episode" in info]
        steps.append((policy.log_prob(actions)[:, None], values, rewards, torch.tensor(~done)[:, None]))
    returns, loss = critic(observations).detach(), 0
    for log_probs, values, rewards, going_on in reversed(steps):
        returns = rewards + GAMMA * going_on * returns
        loss += (-(returns - values).detach() * log_probs + 0.5 * (returns - values) ** 2).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()

envs.close()
print(f"mean return {sum(scores[-20:]) / len(scores[-20:]):.1f}")

"""A recurrent actor-critic with `rollcast.EnvPool`.    python recurrent_pool.py [UPDATES]"""

import sys

import numpy as np
import torch
from torch import nn

import rollcast

GAMES, STEPS, GAMMA, HIDDEN_SIZE = 16, 11, 0.95, 32


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell, self.heads = nn.GRUCell(4, HIDDEN_SIZE), nn.Linear(HIDDEN_SIZE, 3)

    def get_initial_state(self, batch_size):
        return [torch.zeros(batch_size, HIDDEN_SIZE)]

    def step(self, state, observations):
        hidden = self.cell(3 * torch.as_tensor(observations), state[0])
        outputs = self.heads(hidden)
        return [hidden], (torch.distributions.Categorical(logits=outputs[:, :2]), outputs[:, 2])

    def sample_actions(self, readout):
        return readout[0].sample()


torch.manual_seed(0)
torch.set_num_threads(1)
agent = Agent()
pool, optimiser = rollcast.EnvPool(agent, "CartPole-v1", GAMES), torch.optim.Adam(agent.parameters(), 5e-3)

for _ in range(int(sys.argv[1]) if len(sys.argv) > 1 else 600):
    state = pool.prev_memory_states
    observations, actions, rewards, alive = (torch.as_tensor(array) for array in pool.interact(STEPS))
    readouts = []
    for t in range(STEPS):  # unroll again with gradients, resetting the hidden state at episode ends
        state, readout = agent.step(state, observations[:, t])
        state = [state[0] * alive[:, t, None]]
        readouts.append(readout)
    returns, loss = readouts[-1][1].detach() * torch.tensor(np.logical_not(pool.just_ended)), 0
    for t in reversed(range(STEPS - 1)):
        policy, values = readouts[t]
        returns = alive[:, t] * (0.1 * rewards[:, t] + GAMMA * returns)
        errors = alive[:, t] * (returns - values)
        loss += (-errors.detach() * policy.log_prob(actions[:, t]) + errors**2).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()

print(f"mean return {np.mean(pool.evaluate(10)):.1f}")

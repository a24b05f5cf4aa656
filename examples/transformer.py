"""A recurrent core that attends to a window of its latest inputs.

rollcast train YOUR_ENV --set policy.recurrent=examples/transformer.py:Transformer
"""

import torch
from torch import nn

import rollcast

WINDOW = 8


class Transformer(rollcast.RecurrentCore):
    """The hidden state is the window: for each recent step, a validity flag and that step's input."""

    def __init__(self, inputs, size):
        super().__init__(inputs, size)
        self.state_size = WINDOW * (1 + inputs)
        self.embed = nn.Linear(inputs, size)
        self.positions = nn.Parameter(0.5 * torch.randn(WINDOW, size))
        self.query, self.key, self.value = (nn.Linear(size, size) for _ in range(3))
        self.mlp = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, size), nn.ReLU(), nn.Linear(size, size))

    def forward(self, x, state):
        newest = torch.cat([torch.ones_like(x[:, :1]), x], 1)
        state = torch.cat([state[:, newest.shape[1] :], newest], 1)
        window = state.unflatten(1, (WINDOW, -1))
        tokens = self.embed(window[..., 1:]) + self.positions
        scores = (self.key(tokens) * self.query(tokens[:, -1:])).sum(2) / self.width**0.5
        weights = (scores - 1e9 * (1 - window[..., 0])).softmax(1)  # no weight before the episode's start
        y = tokens[:, -1] + (weights.unsqueeze(2) * self.value(tokens)).sum(1)
        return y + self.mlp(y), state

"""CrossQ's policy: SAC's actor, and twin critics whose hidden layers are batch-normalised."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from rollcast.algorithms.sac.policy import SoftActor
from rollcast_policy.networks.layers import ACTIVATIONS, Dense
from rollcast_policy.policy import Policy
from rollcast_proto.config import Activation

EPSILON = 1e-5
BIAS_GAIN = 100
"""Scales the output bias, which would otherwise take the whole run to reach a typical Q-value."""


def centre(rows: Tensor, row_weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the centred `rows` [B, N], their mean and their variance. `row_weights` [1, B] sum to 1."""
    with torch.autocast(rows.device.type, enabled=False):
        mean = row_weights @ rows.float()
        centred = rows - mean
        return centred, mean.squeeze(0), (row_weights @ (centred * centred)).squeeze(0)


class BatchNormCritic(nn.Module):
    """A batch-normalised MLP. The algorithm updates `moments`, so that a forward pass can be compiled."""

    moments: Tensor
    """[2, all hidden units]: the running means and variances, which the actor's loss uses."""

    def __init__(self, policy: Policy, inputs: int, outputs: int) -> None:
        super().__init__()
        settings = policy.config.policy
        self._widths = widths = settings.critic_hidden or settings.hidden
        self._activation: Activation = "relu" if settings.critic_hidden else settings.activation or "relu"
        self.layers = nn.ModuleList(nn.Linear(*pair, bias=False) for pair in pairwise([inputs, *widths]))
        self.gains = nn.ParameterList(torch.ones(width) for width in widths)
        self.shifts = nn.ParameterList(torch.zeros(width) for width in widths)
        self.head = Dense(widths[-1], outputs)
        self.level = nn.Parameter(torch.zeros(1))
        first = torch.stack([torch.zeros(sum(widths)), torch.ones(sum(widths))])
        self.register_buffer("moments", first)
        self.normalise_weights()

    @torch.no_grad()
    def normalise_weights(self) -> None:
        """Rescale each row to unit norm. The norms change no output, but their growth slows learning."""
        for weight in self.layers.parameters():
            if weight.requires_grad:
                weight.div_(weight.norm(dim=1, keepdim=True))

    def forward(self, x: Tensor) -> Tensor:
        """Return the values [B, outputs], normalising with the running statistics."""
        first = 0
        for place, width in enumerate(self._widths):
            mean, variance = (self.moments[row, first : first + width] for row in range(2))
            x = self._activated(place, self.layers[place](x) - mean, variance)
            first += width
        return self.output(x)

    def output(self, hidden: Tensor) -> Tensor:
        values: Tensor = self.head(hidden) + BIAS_GAIN * self.level
        return values

    def measure(self, x: Tensor, row_weights: Tensor, half: int) -> tuple[Tensor, Tensor]:
        """Return the last hidden layer for one `half` of the rows, and the statistics of all rows."""
        means, variances = [], []
        for place, layer in enumerate(self.layers):
            centred, mean, variance = centre(layer(x), row_weights)
            means.append(mean)
            variances.append(variance)
            if place == len(self.layers) - 1:
                centred = centred[half * len(x) // 2 : (half + 1) * len(x) // 2]
            x = self._activated(place, centred, variance)
        return x, torch.stack([torch.cat(means), torch.cat(variances)])

    def _activated(self, place: int, centred: Tensor, variance: Tensor) -> Tensor:
        scale = self.gains[place] * (variance + EPSILON).rsqrt()
        return ACTIVATIONS[self._activation](centred * scale + self.shifts[place])


class CrossActor(SoftActor):
    @staticmethod
    def make_twin(policy: Policy, inputs: int, outputs: int) -> nn.Module:
        return BatchNormCritic(policy, inputs, outputs)

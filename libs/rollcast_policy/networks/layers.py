"""Dense layers with their normalisation and activation built in."""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from rollcast_proto.config import Activation, PolicyConfig

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh_,
    "relu": torch.relu_,
    "leaky_relu": functional.leaky_relu,
    "elu": functional.elu,
    "silu": functional.silu,
    "gelu": functional.gelu,
}


class Dense(nn.Module):
    """A linear layer, initialised like `nn.Linear`. `gain` is for PPO's orthogonal initialisation."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        activation: Activation | None = None,
        layer_norm: bool = False,
        gain: float = math.sqrt(2),
    ) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight = nn.Parameter(torch.empty(outputs, inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(outputs).uniform_(-bound, bound))
        self.norm = nn.LayerNorm(outputs) if layer_norm else None
        self.activation = activation
        self.gain = gain

    def forward(self, x: Tensor) -> Tensor:
        if self.activation is None and torch.is_autocast_enabled(x.device.type):
            with torch.autocast(x.device.type, enabled=False):  # values and logits need full precision
                return self.forward(x.float())
        y = functional.linear(x, self.weight, self.bias)
        if self.norm is not None:
            y = self.norm(y)
        return y if self.activation is None else ACTIVATIONS[self.activation](y)


def hidden_layers(settings: PolicyConfig, inputs: int, usual: Activation) -> nn.Sequential:
    """Build the MLP of `policy.hidden`. `usual` is the activation if `policy.activation` is unset."""
    widths = pairwise([inputs, *settings.hidden])
    return nn.Sequential(
        *(Dense(*pair, settings.activation or usual, settings.layer_norm) for pair in widths)
    )

"""Dense layers with their activation built in."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

Activation = Literal["tanh", "relu", "none"]


class Dense(nn.Module):
    """`gain` scales the orthogonal weights that PPO starts it with."""

    def __init__(self, inputs: int, outputs: int, activation: Activation, gain: float = math.sqrt(2)) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.activation = activation
        self.gain = gain

    def forward(self, x: Tensor) -> Tensor:
        y = functional.linear(x, self.weight, self.bias)
        if self.activation == "none":
            return y
        return y.tanh_() if self.activation == "tanh" else y.relu_()


def mlp(widths: Sequence[int], activation: Activation) -> nn.Sequential:
    return nn.Sequential(*(Dense(inputs, outputs, activation) for inputs, outputs in pairwise(widths)))

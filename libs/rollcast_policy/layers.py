"""Dense layers with their activation built in."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rollcast_policy.kernels import Activation, Towers, tower_forward


def _parameters(layers: Sequence["Dense"]) -> list[Tensor]:
    return [tensor for layer in layers for tensor in (layer.weight, layer.bias)]


def bind_layers(layers: Sequence["Dense"]) -> Callable[[Tensor], list[Tensor]]:
    """Layers on the CPU as a bare function, without gradients. It shares their weights' memory."""
    activations = [layer.activation for layer in layers]
    parameters = [tensor.detach() for tensor in _parameters(layers)]
    return lambda x: tower_forward(activations, x, *parameters)


def run_towers(towers: Sequence[Sequence["Dense"]], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Each of `inputs` [B, width] through the layers of its own tower."""
    pairs = list(zip(towers, inputs, strict=True))
    if all(towers) and type(inputs[0]) is Tensor and inputs[0].is_cpu:  # not on a GPU, and not being exported
        activations = [[layer.activation for layer in tower] for tower in towers]
        tensors = [tensor for tower, x in pairs for tensor in (x, *_parameters(tower))]
        if len(towers) == 1 and not torch.is_grad_enabled():
            return tower_forward(activations[0], *tensors)[-1:]
        return Towers.apply(activations, *tensors)  # type: ignore[no-any-return, no-untyped-call]
    return [_run_plainly(*pair) for pair in pairs]


def _run_plainly(layers: Sequence["Dense"], x: Tensor) -> Tensor:
    for layer in layers:
        x = functional.linear(x, layer.weight, layer.bias)
        x = x if layer.activation == "none" else x.tanh() if layer.activation == "tanh" else x.relu()
    return x


class Dense(nn.Module):
    """`gain` scales the orthogonal weights that PPO starts it with."""

    def __init__(self, inputs: int, outputs: int, activation: Activation, gain: float = math.sqrt(2)) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.activation: Activation = activation
        self.gain = gain

    def forward(self, x: Tensor) -> Tensor:
        return run_towers([[self]], [x])[0]


class Layers(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        layers: list[Any] = list(self)
        return run_towers([layers], [input])[0]


def mlp(widths: Sequence[int], activation: Activation) -> Layers:
    return Layers(*(Dense(inputs, outputs, activation) for inputs, outputs in pairwise(widths)))

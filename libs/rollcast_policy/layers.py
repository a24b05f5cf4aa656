"""Dense layers with their activation built in."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

Activation = Literal["tanh", "relu", "none"]


def _tanh_in_place(x: Tensor) -> Tensor:
    # On a CPU, NumPy's tanh is about ten times faster than torch's, which took half of a small update.
    array = x.numpy()
    np.tanh(array, out=array)
    return x


class _Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        _tanh_in_place(x.detach())
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return torch.ops.aten.tanh_backward(gradient, ctx.saved_tensors[0])


class Dense(nn.Module):
    """`gain` scales the orthogonal weights that `Policy.initialise` gives it."""

    def __init__(self, inputs: int, outputs: int, activation: Activation, gain: float = math.sqrt(2)) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.activation, self.gain = activation, gain

    def forward(self, x: Tensor) -> Tensor:
        y = functional.linear(x, self.weight, self.bias)
        if self.activation != "tanh":
            return y.relu_() if self.activation == "relu" else y
        if type(y) is not Tensor or not y.is_cpu:  # being traced for export, or on a GPU
            return y.tanh()
        return _Tanh.apply(y) if y.requires_grad else _tanh_in_place(y)  # type: ignore[no-any-return]


def mlp(widths: Sequence[int], activation: Activation) -> nn.Sequential:
    return nn.Sequential(*(Dense(inputs, outputs, activation) for inputs, outputs in pairwise(widths)))

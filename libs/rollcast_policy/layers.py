"""Dense layers with their activation built in, and quick kernels for them on a CPU."""

import math
import platform
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

Activation = Literal["tanh", "relu", "none"]

_HAS_ONEDNN = platform.machine() == "x86_64" and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_ONEDNN_WORK = 1 << 19


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # On AMD cores oneDNN multiplies twice as fast as torch's default, once the work outweighs its set-up.
    if _HAS_ONEDNN and x.shape[0] * weight.numel() >= _ONEDNN_WORK:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")  # type: ignore[no-any-return]
    return functional.linear(x, weight, bias)


def _dense(x: Tensor, weight: Tensor, bias: Tensor, activation: Activation) -> Tensor:
    y = _linear(x, weight, bias)
    if activation == "tanh":
        array = y.numpy()
        np.tanh(array, out=array)  # ten times as fast as torch's there
    return y.relu_() if activation == "relu" else y


class _CpuDense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, activation: Activation) -> Tensor:
        y = _dense(x, weight, bias, activation)
        ctx.activation = activation
        ctx.save_for_backward(x, weight, y)
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        (x, weight, y), gradient = ctx.saved_tensors, gradients[0].contiguous()
        if ctx.activation == "tanh":
            gradient = torch.ops.aten.tanh_backward.default(gradient, y)
        elif ctx.activation == "relu":
            gradient = torch.ops.aten.threshold_backward.default(gradient, y, 0)
        for_x = _linear(gradient, weight.T) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return for_x, None, None, None
        # The first operand is copied to be transposed, so the narrower one goes there.
        narrow_input = x.shape[1] < gradient.shape[1]
        for_weight = _linear(x.T, gradient.T).T if narrow_input else _linear(gradient.T, x.T)
        return for_x, for_weight, gradient.sum(0), None


class Dense(nn.Module):
    """Takes [B, inputs]. `gain` scales the orthogonal weights that PPO starts it with."""

    def __init__(self, inputs: int, outputs: int, activation: Activation, gain: float = math.sqrt(2)) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.activation, self.gain = activation, gain

    def forward(self, x: Tensor) -> Tensor:
        if type(x) is Tensor and x.is_cpu:  # not on a GPU, and not being traced for export
            run: Any = _CpuDense.apply if torch.is_grad_enabled() else _dense
            return run(x, self.weight, self.bias, self.activation)  # type: ignore[no-any-return]
        y = functional.linear(x, self.weight, self.bias)
        return y if self.activation == "none" else y.tanh() if self.activation == "tanh" else y.relu()


def mlp(widths: Sequence[int], activation: Activation) -> nn.Sequential:
    return nn.Sequential(*(Dense(inputs, outputs, activation) for inputs, outputs in pairwise(widths)))

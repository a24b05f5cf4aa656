"""Dense layers with their activation built in, and quick kernels for them on a CPU."""

import math
import platform
from collections.abc import Callable, Sequence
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
    # NumPy's products are never used: their bits change with OpenBLAS's environment variables.
    if _HAS_ONEDNN and x.shape[0] * weight.numel() >= _ONEDNN_WORK:
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")  # type: ignore[no-any-return]
    return functional.linear(x, weight, bias)


def _forward(activations: Sequence[Activation], x: Tensor, *parameters: Tensor) -> list[Tensor]:
    """The input, and then each layer's output."""
    outputs = [x]
    for activation, weight, bias in zip(activations, parameters[::2], parameters[1::2], strict=True):
        y = _linear(outputs[-1], weight, bias)
        if activation == "tanh":
            array = y.numpy()
            np.tanh(array, out=array)  # ten times as fast as torch's there
        outputs.append(y.relu_() if activation == "relu" else y)
    return outputs


class _CpuLayers(torch.autograd.Function):
    """Several layers as one node of the graph, which lets their gradients be reused in place."""

    @staticmethod
    def forward(ctx: Any, activations: Sequence[Activation], x: Tensor, *parameters: Tensor) -> Tensor:
        outputs = _forward(activations, x, *parameters)
        ctx.activations = activations
        ctx.save_for_backward(*outputs, *parameters[::2])
        return outputs[-1]

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Any:
        depth, saved, gradient = len(ctx.activations), ctx.saved_tensors, given[0].contiguous()
        results: list[Tensor | None] = [None] * (2 + 2 * depth)
        for layer in reversed(range(depth)):
            x, y, weight = saved[layer], saved[layer + 1], saved[depth + 1 + layer]
            if (activation := ctx.activations[layer]) != "none":
                into = torch.empty_like(y) if gradient is given[0] else gradient
                if activation == "tanh":
                    gradient = torch.ops.aten.tanh_backward.grad_input(gradient, y, grad_input=into)
                else:
                    gradient = torch.ops.aten.threshold_backward.grad_input(gradient, y, 0, grad_input=into)
            if ctx.needs_input_grad[2 + 2 * layer]:
                # The first operand is copied to be transposed, so the narrower one goes there.
                narrow_input = x.shape[1] < y.shape[1]
                for_weight = _linear(x.T, gradient.T).T if narrow_input else _linear(gradient.T, x.T)
                results[2 + 2 * layer : 4 + 2 * layer] = for_weight, gradient.sum(0)
            if layer or ctx.needs_input_grad[1]:
                gradient = _linear(gradient, weight.T)
        results[1] = gradient if ctx.needs_input_grad[1] else None
        return tuple(results)


def bind_layers(layers: Sequence["Dense"]) -> Callable[[Tensor], list[Tensor]]:
    """Layers on the CPU as a bare function, without gradients. It shares their weights' memory."""
    activations = [layer.activation for layer in layers]
    parameters = [tensor.detach() for layer in layers for tensor in (layer.weight, layer.bias)]
    return lambda x: _forward(activations, x, *parameters)


def run_layers(layers: Sequence["Dense"], x: Tensor) -> Tensor:
    """`x` [B, inputs] through each layer in turn."""
    if layers and type(x) is Tensor and x.is_cpu:  # not on a GPU, and not being traced for export
        activations = [layer.activation for layer in layers]
        parameters = [tensor for layer in layers for tensor in (layer.weight, layer.bias)]
        if torch.is_grad_enabled():
            return _CpuLayers.apply(activations, x, *parameters)  # type: ignore[no-any-return]
        return _forward(activations, x, *parameters)[-1]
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
        return run_layers([self], x)


class Layers(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        layers: list[Any] = list(self)
        return run_layers(layers, input)


def mlp(widths: Sequence[int], activation: Activation) -> Layers:
    return Layers(*(Dense(inputs, outputs, activation) for inputs, outputs in pairwise(widths)))

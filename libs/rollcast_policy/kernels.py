"""Stacks of dense layers on a CPU, forwards and backwards by hand. A stack is called a tower."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

Activation = Literal["tanh", "relu", "none"]
T = TypeVar("T")

_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_HAS_ONEDNN = _AVX512 and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_ONEDNN_WORK = 1 << 19
_SIDE_WORK = 1 << 21
_SIGMOID_SIZE = 1 << 13
_MINUS_ONE = torch.tensor(-1.0)


class SideThread:
    """Runs the second of two towers on another core, which changes no bits.

    Torch's own threads gain little on products this small, as they pass every result between cores.
    """

    def __init__(self) -> None:
        self.enabled = False
        self._pool = ThreadPoolExecutor(1, "tower", self._prepare)

    def run(self, jobs: Sequence[Callable[[], T]], work: int) -> list[T]:
        """`work` is the multiplications in one job."""
        if not self.enabled or len(jobs) != 2 or work < _SIDE_WORK or torch.get_num_threads() > 1:
            return [job() for job in jobs]
        second = self._pool.submit(jobs[1])
        return [jobs[0](), second.result()]

    @staticmethod
    def _prepare() -> None:
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)


side_thread = SideThread()


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # Torch's default leaves AMD's AVX-512 unused, so oneDNN is twice as fast once work outweighs set-up.
    # NumPy's products are never used: their bits change with OpenBLAS's environment variables.
    if _HAS_ONEDNN and x.shape[0] * weight.numel() >= _ONEDNN_WORK:
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")  # type: ignore[no-any-return]
    return functional.linear(x, weight, bias)


def _tanh_(y: Tensor) -> None:
    # Torch's own is up to ten times as slow as NumPy's, which without AVX-512 loses to the sigmoid.
    if _AVX512 or y.numel() < _SIGMOID_SIZE:
        array = y.numpy()
        np.tanh(array, out=array)
    else:
        torch.add(_MINUS_ONE, y.mul_(2).sigmoid_(), alpha=2, out=y)


def tower_forward(activations: Sequence[Activation], x: Tensor, *parameters: Tensor) -> list[Tensor]:
    """The input, and then each layer's output. `parameters` are each layer's weight and bias."""
    outputs = [x]
    for activation, weight, bias in zip(activations, parameters[::2], parameters[1::2], strict=True):
        y = _linear(outputs[-1], weight, bias)
        if activation == "tanh":
            _tanh_(y)
        outputs.append(y.relu_() if activation == "relu" else y)
    return outputs


def _tower_backward(
    activations: Sequence[Activation], saved: Sequence[Tensor], needed: Sequence[bool], given: Tensor
) -> list[Tensor | None]:
    """Gradients for the input and the parameters, as far as `needed`. `saved` is outputs, then weights."""
    depth, gradient = len(activations), given.contiguous()
    results: list[Tensor | None] = [None] * len(needed)
    for layer in reversed(range(depth)):
        x, y, weight = saved[layer], saved[layer + 1], saved[depth + 1 + layer]
        if (activation := activations[layer]) != "none":
            into = torch.empty_like(y) if gradient is given else gradient
            if activation == "tanh":
                gradient = torch.ops.aten.tanh_backward.grad_input(gradient, y, grad_input=into)
            else:
                gradient = torch.ops.aten.threshold_backward.grad_input(gradient, y, 0, grad_input=into)
        if needed[1 + 2 * layer]:
            # The narrower operand goes first, which is quicker with either library.
            narrow_input = x.shape[1] < y.shape[1]
            for_weight = _linear(x.T, gradient.T).T if narrow_input else _linear(gradient.T, x.T)
            results[1 + 2 * layer : 3 + 2 * layer] = for_weight, gradient.sum(0)
        if layer or needed[0]:
            gradient = _linear(gradient, weight.T)
    results[0] = gradient if needed[0] else None
    return results


def _shares(towers: Sequence[Sequence[Activation]], items: Sequence[T]) -> list[list[T]]:
    """A tower has one item, and two more for each layer."""
    rest = iter(items)
    return [list(islice(rest, 1 + 2 * len(tower))) for tower in towers]


class Towers(torch.autograd.Function):
    """One node of the graph, so that gradients are reused in place and two towers can run at once.

    It takes each tower's activations, and then in turn each one's input and parameters.
    """

    @staticmethod
    def forward(ctx: Any, towers: Sequence[Sequence[Activation]], *tensors: Tensor) -> tuple[Tensor, ...]:
        shares = _shares(towers, tensors)
        ctx.towers, ctx.work = towers, len(tensors[0]) * sum(weight.numel() for weight in shares[0][1::2])
        jobs = [partial(tower_forward, tower, *share) for tower, share in zip(towers, shares, strict=True)]
        outputs = side_thread.run(jobs, ctx.work)
        saved = (own + share[1::2] for own, share in zip(outputs, shares, strict=True))
        ctx.save_for_backward(*(tensor for tower in saved for tensor in tower))
        return tuple(own[-1] for own in outputs)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Any:
        saved, needed = (
            _shares(ctx.towers, items) for items in (ctx.saved_tensors, ctx.needs_input_grad[1:])
        )
        jobs = [
            partial(_tower_backward, *each) for each in zip(ctx.towers, saved, needed, given, strict=True)
        ]
        return None, *(gradient for tower in side_thread.run(jobs, ctx.work) for gradient in tower)

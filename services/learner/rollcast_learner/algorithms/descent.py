"""Gradient steps on a loss that is written in plain torch.

A minibatch is cut into `learner.threads` slices. One thread computes each slice's gradient, and they are
added up in order, so the bits follow from the config, however many cores there are to share the work.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollcast_learner.algorithms.adam import Adam
from rollcast_learner.algorithms.crew import Job, crew
from rollcast_policy.compiler.program import Program, run_in_torch
from rollcast_policy.devices import to_tensor
from rollcast_proto.config import Config

Loss = Callable[..., tuple[Tensor, Sequence[Tensor]]]
"""From a slice's inputs to the loss and the figures to log. All are scalars, and means over its rows."""


class Slice(NamedTuple):
    rows: int
    inputs: Sequence[Any]  # arrays reach the loss as tensors on the device, and anything else as it is


def slice_count(config: Config, device: torch.device) -> int:
    """A GPU shares the work out by itself."""
    return config.learner.threads if device.type == "cpu" else 1


def cut_rows(batch: Sequence[Any], count: int) -> list[Slice]:
    """`batch` in up to `count` slices. Its entries are arrays or tensors [B, ...], or None."""
    rows = len(batch[0])
    count = min(count, rows)
    edges = [rows * number // count for number in range(count + 1)]
    return [
        Slice(end - first, [None if entry is None else entry[first:end] for entry in batch])
        for first, end in pairwise(edges)
    ]


class Descent:
    def __init__(
        self,
        loss: Loss,
        figures: int,
        parameters: Iterable[Tensor],
        epsilon: float,
        fixed_shapes: bool = True,
    ) -> None:
        """With `fixed_shapes`, slices of the same size have the same shapes, so a CPU can compile the
        loss."""
        self._loss = loss
        self._figures = figures
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._device = self._parameters[0].device
        self._compiles = fixed_shapes and all(p.is_cpu and p.is_contiguous() for p in self._parameters)
        self.adam = Adam(self._parameters, epsilon)
        self._sums: list[_Sums] = []  # by the slice's place in its minibatch
        self._programs: dict[int, Program] = {}  # by rows
        self._bound: dict[tuple[int, int], Callable[[float, Sequence[Any]], None]] = {}  # by place and rows

    def step(self, slices: Sequence[Slice], lr: float, max_norm: float | None = None) -> Tensor:
        """One step of Adam, with the gradient scaled down to `max_norm`. Gives the minibatch's figures."""
        while len(self._sums) < len(slices):
            self._sums.append(_Sums(self._parameters, self._figures))
        rows = sum(part.rows for part in slices)
        crew.run([self._job(place, part, part.rows / rows) for place, part in enumerate(slices)])
        total = self._sums[0]
        for other in self._sums[1 : len(slices)]:
            total.flat.add_(other.flat)
        divisor = None
        if max_norm is not None:
            divisor = torch.linalg.vector_norm(total.gradient).div_(max_norm).clamp_(min=1.0)
        self.adam.step(total.by_parameter, lr, divisor)
        return total.figures.clone()

    def _differentiate(self, share: Tensor | float, *inputs: Any) -> list[Tensor]:
        """A slice's part of the minibatch's gradients, and then of its figures."""
        loss, figures = self._loss(*inputs)
        gradients = torch.autograd.grad(loss * share, self._parameters, materialize_grads=True)
        return [*(g.float() for g in gradients), torch.stack([f.detach().float() for f in figures]) * share]

    def _job(self, place: int, part: Slice, share: float) -> Job:
        if not self._compiles:
            inputs = [to_tensor(x, self._device) if isinstance(x, np.ndarray) else x for x in part.inputs]
            return partial(run_in_torch, self._differentiate, [share, *inputs], self._sums[place].outputs)
        if (place, part.rows) not in self._bound:
            self._bound[place, part.rows] = self._bind(place, part)
        return partial(self._bound[place, part.rows], share, part.inputs)

    def _bind(self, place: int, example: Slice) -> Callable[[float, Sequence[Any]], None]:
        staged = [torch.ones(()), *(None if x is None else torch.tensor(x) for x in example.inputs)]
        if example.rows not in self._programs:
            self._programs[example.rows] = Program(self._differentiate, staged)
        call = self._programs[example.rows].bind(staged, self._sums[place].outputs)
        views = [None if tensor is None else tensor.numpy() for tensor in staged]

        def run(share: float, inputs: Sequence[Any]) -> None:
            for view, values in zip(views, (share, *inputs), strict=True):
                if view is not None:
                    view[...] = values
            call()

        return run


class _Sums:
    """A gradient and its figures in one flat tensor, so that one operation adds or measures all of it."""

    def __init__(self, parameters: Sequence[Tensor], figures: int) -> None:
        sizes = [parameter.numel() for parameter in parameters]
        self.flat = torch.zeros(sum(sizes) + figures, device=parameters[0].device)
        self.gradient = self.flat[: sum(sizes)]
        self.figures = self.flat[sum(sizes) :]
        self.by_parameter = [
            piece.as_strided(parameter.shape, torch.empty_like(parameter).stride())
            for piece, parameter in zip(self.gradient.split(sizes), parameters, strict=True)
        ]
        self.outputs = [*self.by_parameter, self.figures]

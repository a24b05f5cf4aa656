"""Gradient steps on a loss that is written in plain torch.

A minibatch is cut into `learner.threads` slices. One thread computes each slice's gradient, and they are
added up in order, so the bits follow from the config, however many cores there are to share the work.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast_learner.algorithms.crew import Job, crew
from rollcast_learner.algorithms.metrics import Metrics
from rollcast_learner.algorithms.optimiser import Optimiser
from rollcast_learner.data.batch import Batch, Slice
from rollcast_policy.compiler.program import Program, run_in_torch
from rollcast_policy.devices import on_device
from rollcast_proto.config import Config

Objective = Callable[[Batch], Tensor]

_MOST_SHAPES = 64
_REPLAYABLE = {type(None), np.ndarray, Tensor}


def slice_count(config: Config, device: torch.device) -> int:
    """A GPU shares the work out by itself."""
    return config.learner.threads if device.type == "cpu" else 1


class Descent:
    def __init__(self, optimiser: Optimiser, metrics: Metrics, logged: Sequence[str] | None) -> None:
        """`logged` are the names that a compiled loss logs. With None, torch runs the loss just as it is."""
        self._optimiser = optimiser
        self._parameters = optimiser.parameters
        self._metrics = metrics
        self.logged = logged
        self._device = self._parameters[0].device
        self._compiles = logged is not None and all(p.is_cpu and p.is_contiguous() for p in self._parameters)
        self._sums: list[_Sums] = []  # by the slice's place in its minibatch
        self._programs: dict[Any, Program] = {}  # by shapes
        self._bound: dict[Any, Callable[[float, Sequence[Any]], None]] = {}  # by place and shapes

    def step(self, objective: Objective, slices: Sequence[Slice], lr: float, max_norm: float | None) -> None:
        """One step of the optimiser, with the gradient scaled down to `max_norm`."""
        while len(self._sums) < len(slices):
            self._sums.append(_Sums(self._parameters, len(self.logged or ())))
        total = self._sums[0]
        crew.run([self._job(objective, place, part) for place, part in enumerate(slices)])
        for other in self._sums[1 : len(slices)]:
            total.flat.add_(other.flat)
        divisor = None
        if max_norm is not None:
            divisor = torch.linalg.vector_norm(total.gradient).div_(max_norm).clamp_(min=1.0)
        self._optimiser.step(total.by_parameter, lr, divisor)
        if self.logged:
            self._metrics.add_vector(self.logged, total.metrics.clone())

    def _differentiate(
        self, objective: Objective, form: Batch, share: Tensor | float, *leaves: Any
    ) -> list[Tensor]:
        """A slice's part of the minibatch's gradients, and then of what it logs."""
        batch = form.with_leaves(leaves)
        if self.logged is None:
            observations: Any = getattr(batch, "observations", [])
            parts: list[Tensor] = observations if isinstance(observations, list) else [observations]
            for part in parts:
                if part.is_floating_point() and part.is_leaf:  # so that a loss may penalise its gradient
                    part.requires_grad_()
            loss, logged = objective(batch), []
        else:
            with self._metrics.capturing() as captured:
                loss = objective(batch)
            logged = [torch.stack([captured[name] for name in self.logged]) * share] if self.logged else []
        gradients = torch.autograd.grad(loss * share, self._parameters, materialize_grads=True)
        return [*(gradient.float() for gradient in gradients), *logged]

    def _job(self, objective: Objective, place: int, part: Slice) -> Job:
        form, leaves, share = part
        if not (self._compiles and _REPLAYABLE.issuperset(map(type, leaves))):
            inputs = [share, *on_device(leaves, self._device)]
            return partial(
                run_in_torch, partial(self._differentiate, objective, form), inputs, self._sums[place].outputs
            )
        shapes = tuple([None if leaf is None else leaf.shape for leaf in leaves])
        if (place, shapes) not in self._bound:
            self._bind(objective, place, part, shapes)
        return partial(self._bound[place, shapes], share, leaves)

    def _bind(self, objective: Objective, place: int, example: Slice, shapes: Any) -> None:
        if len(self._programs) >= _MOST_SHAPES:
            self._programs.clear()
            self._bound.clear()
        tensors = on_device(example.leaves, self._device)
        staged = [
            torch.ones(()),
            *(x if x is None else x.clone(memory_format=torch.contiguous_format) for x in tensors),
        ]
        if shapes not in self._programs:
            self._programs[shapes] = Program(partial(self._differentiate, objective, example.form), staged)
        call = self._programs[shapes].bind(staged, self._sums[place].outputs)
        views = [None if tensor is None else tensor.numpy() for tensor in staged]

        def run(share: float, leaves: Sequence[Any]) -> None:
            for view, values in zip(views, (share, *leaves), strict=True):
                if view is not None:
                    view[...] = values
            call()

        self._bound[place, shapes] = run


class _Sums:
    """A gradient and its metrics in one flat tensor, so that one operation adds or measures all of it."""

    def __init__(self, parameters: Sequence[Tensor], metrics: int) -> None:
        sizes = [parameter.numel() for parameter in parameters]
        self.flat = torch.zeros(sum(sizes) + metrics, device=parameters[0].device)
        self.gradient = self.flat[: sum(sizes)]
        self.metrics = self.flat[sum(sizes) :]
        self.by_parameter = [
            piece.as_strided(parameter.shape, torch.empty_like(parameter).stride())
            for piece, parameter in zip(self.gradient.split(sizes), parameters, strict=True)
        ]
        self.outputs = [*self.by_parameter, self.metrics] if metrics else self.by_parameter

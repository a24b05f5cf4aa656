"""The optimiser that every algorithm uses."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Adam:
    """Torch's fused Adam, without `torch.optim.Optimizer`, which costs a second to load and more per step."""

    def __init__(self, parameters: Sequence[Tensor], epsilon: float) -> None:
        self._parameters = [parameter.detach() for parameter in parameters]
        self._epsilon = epsilon
        self._means = [torch.zeros_like(parameter) for parameter in self._parameters]
        self._squares = [torch.zeros_like(parameter) for parameter in self._parameters]
        self._counts = torch.zeros(len(parameters), device=parameters[0].device)
        self._steps = list(self._counts)
        self.tensors = [*self._means, *self._squares, *self._steps]

    def step(self, gradients: Sequence[Tensor], lr: float, divisor: Tensor | None = None) -> None:
        """One step against `gradients`, which are first divided by `divisor`."""
        self._counts += 1
        typed = [
            g if g.dtype == p.dtype else g.to(p.dtype)
            for g, p in zip(gradients, self._parameters, strict=True)
        ]
        # A dead unit's moments decay into denormal numbers, which are many times slower on Intel's CPUs.
        torch.set_flush_denormal(True)
        torch._fused_adam_(
            self._parameters, typed, self._means, self._squares, [], self._steps,
            lr=lr, beta1=0.9, beta2=0.999, eps=self._epsilon, grad_scale=divisor,
            weight_decay=0.0, amsgrad=False, maximize=False,
        )  # fmt: skip
        torch.set_flush_denormal(False)

"""The optimiser that every algorithm uses."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adam import adam


class Adam:
    """Torch's fused Adam, without `torch.optim.Optimizer`, which costs a second to load and more per step."""

    def __init__(self, parameters: Iterable[Tensor], epsilon: float) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._epsilon = epsilon
        self._means = [torch.zeros_like(parameter) for parameter in self.parameters]
        self._squares = [torch.zeros_like(parameter) for parameter in self.parameters]
        self._steps = [torch.zeros((), device=parameter.device) for parameter in self.parameters]
        self.tensors = [*self._means, *self._squares, *self._steps]

    def minimise(self, loss: Tensor, lr: float, max_norm: float | None = None) -> None:
        """One step down `loss`, with the gradient scaled down to `max_norm`."""
        loss.backward(inputs=self.parameters)
        with torch.no_grad():
            gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
            divisor = None
            if max_norm is not None:
                norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
                divisor = (norm / max_norm).clamp_(min=1.0)
            adam(
                self.parameters, gradients, self._means, self._squares, [], self._steps,
                fused=True, grad_scale=divisor, amsgrad=False, maximize=False,
                beta1=0.9, beta2=0.999, lr=lr, weight_decay=0.0, eps=self._epsilon,
            )  # fmt: skip
        for parameter in self.parameters:
            parameter.grad = None

"""The optimiser that `gradient_step` takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rollcast_proto.errors import UsageError


class Optimiser:
    """Adam, for these modules and tensors. Make it in `setup`; each `gradient_step` gives its learning rate.

    One that `adopts` also trains the algorithm's modules and parameters that no optimiser was given, such
    as a subclass's. It calls torch's fused kernel, as `torch.optim` costs a second to load and more per step.
    """

    def __init__(self, *trained: nn.Module | Tensor, epsilon: float = 1e-8, adopts: bool = False) -> None:
        if not all(isinstance(item, nn.Module | Tensor) for item in trained):
            raise UsageError(
                "rollcast.Optimiser takes modules and tensors, as in Optimiser(self.policy.actor)."
            )
        self.adopts = adopts
        self.parameters = [
            tensor
            for item in trained
            for tensor in (item.parameters() if isinstance(item, nn.Module) else [item])
        ]
        self._epsilon = epsilon
        self._means: dict[str, Tensor] = {}
        self._squares: dict[str, Tensor] = {}
        self._counts = torch.zeros(0)

    @property
    def started(self) -> bool:
        return bool(self._means)

    def start(self, named: Mapping[str, Tensor]) -> None:
        """Train these parameters, which are on their device by now."""
        self.parameters = list(named.values())
        self._means = {name: torch.zeros_like(tensor) for name, tensor in named.items()}
        self._squares = {name: torch.zeros_like(tensor) for name, tensor in named.items()}
        self._counts = torch.zeros(len(named), device=self.parameters[0].device)
        self._data = [tensor.detach() for tensor in self.parameters]
        self._state = [*self._means.values()], [*self._squares.values()], list(self._counts)
        self._all_float32 = all(tensor.dtype == torch.float32 for tensor in self.parameters)

    def step(self, gradients: Sequence[Tensor], lr: float | Tensor, divisor: Tensor | None = None) -> None:
        """One step against the float32 `gradients`, which are first divided by `divisor`."""
        self._counts += 1
        means, squares, steps = self._state
        if not self._all_float32:
            gradients = [
                gradient.to(tensor.dtype) for gradient, tensor in zip(gradients, self._data, strict=True)
            ]
        # A dead unit's moments decay into denormal numbers, which are many times slower on Intel's CPUs.
        torch.set_flush_denormal(True)
        torch._fused_adam_(
            self._data, list(gradients), means, squares, [], steps,
            lr=lr, beta1=0.9, beta2=0.999, eps=self._epsilon, grad_scale=divisor,
            weight_decay=0.0, amsgrad=False, maximize=False,
        )  # fmt: skip
        torch.set_flush_denormal(False)

    def tensors(self) -> list[Tensor]:
        """All that a step changes."""
        return [*self._data, *self._means.values(), *self._squares.values(), self._counts]

    def state_dict(self) -> dict[str, Any]:
        return {"means": self._means, "squares": self._squares, "steps": self._counts[:1]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A parameter that `state` lacks, as after a change to the code, starts with no moments."""
        for ours, saved in ((self._means, state["means"]), (self._squares, state["squares"])):
            for name in ours.keys() & saved.keys():
                ours[name].copy_(saved[name])
        self._counts.copy_(state["steps"])

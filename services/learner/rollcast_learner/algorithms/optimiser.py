"""The optimiser that `gradient_step` takes."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rollcast_policy.cuda import quick_view
from rollcast_proto.errors import UsageError


class Optimiser:
    """Adam, for the given modules and tensors. Create it in `setup`, and pass it to `gradient_step`.

    The learning rate is an argument of `gradient_step`. With `adopts`, the optimiser also trains the
    algorithm's parameters that belong to no optimiser, such as those that a subclass adds. It calls torch's
    fused kernel, since `torch.optim` takes a second to import and is slower per step.
    """

    def __init__(
        self,
        *trained: nn.Module | Tensor,
        epsilon: float = 1e-8,
        adopts: bool = False,
        weight_decay: float = 0.0,
    ) -> None:
        """Each step shrinks a parameter by `weight_decay` times the learning rate, as in AdamW."""
        if not all(isinstance(item, nn.Module | Tensor) for item in trained):
            raise UsageError(
                "rollcast.Optimiser takes modules and tensors, as in Optimiser(self.policy.actor)."
            )
        if not 0 <= weight_decay < math.inf:
            raise UsageError(f"weight_decay is {weight_decay}, but it must be 0 or more.")
        self.adopts = adopts
        self._weight_decay = weight_decay
        self.parameters = [
            tensor
            for item in trained
            for tensor in (item.parameters() if isinstance(item, nn.Module) else [item])
        ]
        self._epsilon = epsilon
        self._named: dict[str, Tensor] = {}
        self._means: dict[str, Tensor] = {}
        self._squares: dict[str, Tensor] = {}
        self._counts = torch.zeros(0)  # of steps, for each of `_named`

    @property
    def started(self) -> bool:
        return bool(self._named)

    def start(self, named: Mapping[str, Tensor]) -> None:
        """Train these parameters, which are on their device by now, whenever they require gradients."""
        self._named = dict(named)
        self.parameters = list(named.values())
        self._counts = torch.zeros(len(named), device=self.parameters[0].device)
        self._make_moments([name for name, tensor in named.items() if tensor.requires_grad])

    def bind(self) -> "AdamStep":
        """For the parameters that require gradients now, where they lie now. The others are skipped."""
        chosen = {name: tensor for name, tensor in self._named.items() if tensor.requires_grad}
        self._make_moments(chosen)
        return AdamStep(
            list(chosen.values()),
            [self._means[name] for name in chosen],
            [self._squares[name] for name in chosen],
            self._counts,
            [name in chosen for name in self._named],
            self._epsilon,
            self._weight_decay,
        )

    def reset(self) -> None:
        """Forget the moments and the count of steps, as after the parameters have been reinitialised."""
        torch._foreach_zero_([*self._means.values(), *self._squares.values(), self._counts])

    def state_dict(self) -> dict[str, Any]:
        """`behind` has the steps that each parameter has missed while it was frozen."""
        counts = dict(zip(self._named, self._counts.tolist(), strict=True))
        most = max(counts.values(), default=0.0)
        behind = {name: most - counts[name] for name in self._means if counts[name] < most}
        return {
            "means": self._means,
            "squares": self._squares,
            "steps": torch.tensor([most]),
            "behind": behind,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A parameter that `state` lacks, as after a change to the code, starts with no moments."""
        self._make_moments([name for name in state["means"] if name in self._named])
        for ours, saved in ((self._means, state["means"]), (self._squares, state["squares"])):
            for name, moment in ours.items():
                moment.copy_(saved[name]) if name in saved else moment.zero_()
        most, behind = state["steps"].item(), state.get("behind", {})
        counts = [most - behind.get(name, 0) if name in state["means"] else 0.0 for name in self._named]
        self._counts.copy_(torch.tensor(counts))

    def _make_moments(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._means:
                self._means[name] = torch.zeros_like(self._named[name])
                self._squares[name] = torch.zeros_like(self._named[name])


class AdamStep:
    def __init__(
        self,
        parameters: list[Tensor],
        means: list[Tensor],
        squares: list[Tensor],
        counts: Tensor,
        counted: list[bool],
        epsilon: float,
        weight_decay: float,
    ) -> None:
        """`counted` marks the elements of `counts` that are these parameters'."""
        self.parameters = parameters
        self._data = [tensor.detach() for tensor in parameters]
        self._means = means
        self._squares = squares
        self._counts = counts
        self._counted = quick_view(counts)
        self._increments = quick_view(torch.tensor(counted, dtype=counts.dtype, device=counts.device))
        self._epsilon = epsilon
        self._weight_decay = weight_decay
        # CUDA's kernel takes one dtype in a call.
        dtypes = dict.fromkeys(tensor.dtype for tensor in parameters)
        self._by_dtype: list[Any] = []
        for dtype in dtypes:
            chosen = [tensor.dtype == dtype for tensor in parameters]
            state = self._data, means, squares, list(itertools.compress(counts, counted))
            self._by_dtype.append((dtype, chosen, *(list(itertools.compress(own, chosen)) for own in state)))

    def step(self, gradients: Sequence[Tensor], lr: float | Tensor, divisor: Tensor | None = None) -> None:
        """One step against the float32 `gradients`, which are first divided by `divisor`."""
        self._counted += self._increments
        # A dead unit's moments decay into denormal numbers, which are many times slower on Intel's CPUs.
        torch.set_flush_denormal(True)
        for dtype, chosen, data, means, squares, steps in self._by_dtype:
            own = list(itertools.compress(gradients, chosen))
            own = own if dtype == torch.float32 else [gradient.to(dtype) for gradient in own]
            (torch._fused_adamw_ if self._weight_decay else torch._fused_adam_)(
                data, own, means, squares, [], steps,
                lr=lr, beta1=0.9, beta2=0.999, eps=self._epsilon, grad_scale=divisor,
                weight_decay=self._weight_decay, amsgrad=False, maximize=False,
            )  # fmt: skip
        torch.set_flush_denormal(False)

    def tensors(self) -> list[Tensor]:
        """All that a step changes."""
        return [*self._data, *self._means, *self._squares, self._counts]

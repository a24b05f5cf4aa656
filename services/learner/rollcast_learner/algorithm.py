"""What the learner needs from an algorithm, and the parts that algorithms share."""

from collections.abc import Iterable, Mapping
from typing import ClassVar, Protocol

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from rollcast_learner.horizon import Horizon
from rollcast_learner.replay_buffer import ReplayBuffer
from rollcast_policy.normaliser import Normaliser, RunningMoments
from rollcast_policy.policy import Policy
from rollcast_proto.spaces import Array

Arrays = dict[str, Array]


class Algorithm(Protocol):
    figures: ClassVar[tuple[str, ...]]
    """The columns that `update` fills in progress.csv."""

    buffer: ReplayBuffer | None
    """Experience that outlives a horizon. Checkpoints save only what is new in it."""

    def update(self, horizon: Horizon) -> dict[str, float]:
        """Train the policy on a horizon. Its random numbers follow from the seed and `horizon.number`."""
        ...

    def state(self) -> Arrays:
        """All else that decides the future, besides the policy's weights and the buffer."""
        ...

    def restore(self, state: Arrays) -> None: ...


def prefixed(prefix: str, arrays: Mapping[str, Array]) -> Arrays:
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def within(prefix: str, arrays: Mapping[str, Array]) -> Arrays:
    return {name[len(prefix) + 1 :]: array for name, array in arrays.items() if name.startswith(f"{prefix}/")}


def tensors_state(tensors: Iterable[Tensor]) -> Arrays:
    return {str(place): tensor.detach().cpu().numpy() for place, tensor in enumerate(tensors)}


@torch.no_grad()
def restore_tensors(tensors: Iterable[Tensor], state: Arrays) -> None:
    for place, tensor in enumerate(tensors):
        tensor.copy_(torch.tensor(state[str(place)]).view(tensor.shape))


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


class ObservationStatistics:
    """The running moments behind a policy's normalisers. They change only between updates."""

    def __init__(self, policy: Policy, frames: int) -> None:
        self._frames = frames
        self._parts: dict[int, tuple[Normaliser, RunningMoments]] = {}
        modules: Iterable[nn.Module] = policy.inputs.parts
        for part, module in enumerate(modules):
            if isinstance(module, Normaliser):
                first, *rest = module.mean.shape
                self._parts[part] = module, RunningMoments((first // frames, *rest))

    def add(self, horizon: Horizon) -> None:
        for part, (normaliser, moments) in self._parts.items():
            moments.add(horizon.frames[part][horizon.seen[..., -1].ravel()])
            normaliser.refresh(moments, self._frames)

    def adopt(self, steps: int) -> None:
        """Go on from the statistics in the policy, as if they came from `steps` observations."""
        for normaliser, moments in self._parts.values():
            mean, deviation = (t.cpu().double().numpy()[: len(moments.mean)] for t in normaliser.buffers())
            moments.restore({"mean": mean, "variance": deviation**2, "count": moments.count + steps})

    def state(self) -> Arrays:
        return {
            k: v for part, (_, m) in self._parts.items() for k, v in prefixed(str(part), m.state()).items()
        }

    def restore(self, state: Arrays) -> None:
        for part, (_, moments) in self._parts.items():
            moments.restore(within(str(part), state))

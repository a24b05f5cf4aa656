"""What the learner needs from an algorithm, and how it hands over its state."""

from collections.abc import Iterable, Mapping
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from rollcast_learner.data.horizon import Horizon
from rollcast_learner.data.replay import ReplayBuffer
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

"""Running statistics, kept by the learner, and the frozen scaling that travels with the weights."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from rollcast_proto.spaces import Array

CLIP = 10.0
EPSILON = 1e-8


class RunningMoments:
    """A mean and a variance, merged batch by batch in float64 (Chan et al. 1979)."""

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        self.mean = np.zeros(shape)
        self.variance = np.ones(shape)
        self.count = np.array(1e-4)

    def add(self, batch: Array) -> None:
        """`batch` is [B, *shape]."""
        if not len(batch):
            return
        total = self.count + len(batch)
        shift = batch.mean(0, dtype=np.float64) - self.mean
        spread = self.variance * self.count + batch.var(0, dtype=np.float64) * len(batch)
        self.variance = (spread + shift**2 * self.count * len(batch) / total) / total
        self.mean = self.mean + shift * len(batch) / total
        self.count = total

    @property
    def deviation(self) -> Array:
        return np.sqrt(self.variance + EPSILON)

    def state(self) -> dict[str, Array]:
        return {name: np.array(value) for name, value in vars(self).items()}

    def restore(self, state: Mapping[str, Array]) -> None:
        vars(self).update({name: state[name] for name in vars(self)})


class Normaliser(nn.Module):
    mean: Tensor
    deviation: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("deviation", torch.ones(shape))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean).div_(self.deviation).clamp_(-CLIP, CLIP)

    def refresh(self, moments: RunningMoments, frames: int) -> None:
        """Take one frame's statistics for each of the `frames` in a stack."""
        self.mean.copy_(torch.from_numpy(np.concatenate([moments.mean] * frames)))
        self.deviation.copy_(torch.from_numpy(np.concatenate([moments.deviation] * frames)))

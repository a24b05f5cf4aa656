"""What the services need from a policy, whichever algorithm trains it."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from rollcast_policy.networks.encoders import Inputs
from rollcast_proto.config import Config
from rollcast_proto.spaces import Array, EnvSpec

Observations = Sequence[Tensor]
"""Per part [B, ...], as on the wire."""


class Policy(nn.Module, ABC):
    """Every method treats each row alone. A state is [B, state_size], or None without memory."""

    state_size = 0
    noise_width: int

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__()
        self.inputs = Inputs(config, spec)

    def initialise(self) -> None:
        """Draw the weights that training starts from, with torch's global generator."""

    @abstractmethod
    def forward(self, observations: Observations, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Rows [B, width] for `sample`, and the next state."""

    def explore(self, observations: Observations, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """`forward`, as used to collect training data."""
        return self.forward(observations, state)

    @abstractmethod
    def draw_noise(self, random: np.random.Generator, noise: Array, step: int | None) -> None:
        """Fill `noise` [B, noise_width] for `sample`. `step` is each env's step, or None outside training."""

    @abstractmethod
    def sample(self, rows: Tensor, masks: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Wire actions [B, width], their log-probabilities [B] and the values [B]."""

    @abstractmethod
    def greedy(
        self, observations: Observations, masks: Tensor | None, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The likeliest wire actions, and the next state."""

    @abstractmethod
    def value(self, observations: Observations, state: Tensor | None) -> Tensor:
        """[B], in the units trained on."""


class FlatWeights:
    """A policy's weights and normaliser statistics as one float32 vector, in `state_dict` order."""

    def __init__(self, policy: Policy) -> None:
        self._tensors = [tensor for tensor in policy.state_dict().values() if tensor.is_floating_point()]
        self._sizes = [tensor.numel() for tensor in self._tensors]
        self.size = sum(self._sizes)

    def read(self) -> Array:
        return torch.cat([tensor.reshape(-1) for tensor in self._tensors]).float().cpu().numpy()

    def write(self, values: Array) -> None:
        flat = torch.tensor(values, device=self._tensors[0].device)
        for tensor, piece in zip(self._tensors, flat.split(self._sizes), strict=True):
            tensor.copy_(piece.view(tensor.shape))


def weights_sha256(values: Array) -> str:
    return hashlib.sha256(values.data).hexdigest()

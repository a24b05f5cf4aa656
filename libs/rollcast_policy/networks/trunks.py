"""From inputs to features: an encoder, hidden layers, and a recurrent core before or after those."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rollcast_policy.networks.cores import RecurrentCore, make_core
from rollcast_policy.networks.layers import Dense
from rollcast_proto.config import PolicyConfig
from rollcast_proto.errors import UsageError


class Recurrent(nn.Module):
    """A module whose `memory`, if it has one, is fed by its `encode`."""

    memory: RecurrentCore | None
    width: int
    offset = 0
    """Where its state lies within the policy's."""

    def encode(self, inputs: Sequence[Tensor]) -> Tensor:
        raise NotImplementedError

    def recall(self, inputs: Sequence[Tensor]) -> Tensor:
        if (past := getattr(inputs, "past", None)) is None:
            raise UsageError(
                "a recurrent network got observations without the steps before them. In acting, give it the "
                "inputs from `look`. In a loss, keep the list batch.observations, and replace its items."
            )
        output: Tensor = past.recall(self.memory, self.offset, self.encode, inputs)
        return output


class RecurrentEncoder(Recurrent):
    """An encoder's features, and beside them a core's output."""

    def __init__(self, encoder: nn.Module, width: int, settings: PolicyConfig) -> None:
        super().__init__()
        self.encoder = encoder
        self.embed = Dense(width, settings.recurrent_size, "relu")
        self.memory = make_core(settings, settings.recurrent_size)
        self.width = width + self.memory.width

    def encode(self, inputs: Sequence[Tensor]) -> Tensor:
        embedded: Tensor = self.embed(self.encoder(inputs))
        return embedded

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        recalled = self.recall(inputs)
        return torch.cat([self.encoder(inputs), recalled], 1)


class Trunk(Recurrent):
    """An encoder, hidden layers, and then a core if there is one."""

    def __init__(
        self, encoder: nn.Module, hidden: nn.Sequential, width: int, core: PolicyConfig | None
    ) -> None:
        """`width` is that of the last hidden layer, and `core` has the settings of one that follows it."""
        super().__init__()
        self.encoder = encoder
        self.hidden = hidden
        self.memory = None if core is None else make_core(core, width)
        self.width = width if self.memory is None else self.memory.width

    def encode(self, inputs: Sequence[Tensor]) -> Tensor:
        features: Tensor = self.hidden(self.encoder(inputs))
        return features

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        return self.encode(inputs) if self.memory is None else self.recall(inputs)

    def parts(self, **others: nn.Module | None) -> dict[str, nn.Module]:
        """The `modules` of an `Actor`, with those `others` that there are."""
        named = {"encoder": self.encoder, "hidden": self.hidden, "memory": self.memory} | others
        return {name: module for name, module in named.items() if module is not None}

    def halves(self) -> tuple[nn.Module, nn.Sequential]:
        """All up to its last recurrent layer, and the layers after that."""
        return (self.encoder, self.hidden) if self.memory is None else (self, nn.Sequential())

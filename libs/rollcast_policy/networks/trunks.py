"""From inputs to features: an encoder, hidden layers, and any recurrent core before or after them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rollcast_policy.networks.cores import RecurrentCore, make_core
from rollcast_policy.networks.layers import Dense
from rollcast_proto.config import PolicyConfig
from rollcast_proto.errors import UsageError


class Recurrent(nn.Module):
    """A module with an optional recurrent core, `memory`, whose input is the output of `encode`."""

    memory: RecurrentCore | None
    width: int
    offset = 0
    """The core's first column in the policy's hidden state."""

    def encode(self, inputs: Sequence[Tensor]) -> Tensor:
        raise NotImplementedError

    def recall(self, inputs: Sequence[Tensor]) -> Tensor:
        if (past := getattr(inputs, "past", None)) is None:
            raise UsageError(
                "a recurrent network got observations without the steps before them. When acting, pass it "
                "the inputs from `look`. In a loss, edit the list batch.observations in place."
            )
        output: Tensor = past.recall(self.memory, self.offset, self.encode, inputs)
        return output


class RecurrentEncoder(Recurrent):
    """An encoder whose features are concatenated with the output of a recurrent core."""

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
    """An encoder, hidden layers, and then an optional recurrent core."""

    def __init__(
        self, encoder: nn.Module, hidden: nn.Sequential, width: int, core: PolicyConfig | None
    ) -> None:
        """`width` is that of the last hidden layer. `core` configures a core after it, if there is one."""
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
        """The `modules` of an `Actor`: the trunk's own, and those of `others` that are not None."""
        named = {"encoder": self.encoder, "hidden": self.hidden, "memory": self.memory} | others
        return {name: module for name, module in named.items() if module is not None}

    def halves(self) -> tuple[nn.Module, nn.Sequential]:
        """Split the trunk into everything up to its recurrent core, and the layers after that."""
        return (self.encoder, self.hidden) if self.memory is None else (self, nn.Sequential())

"""Settings that move, as tensors: compiled code fixes Python's numbers, but reads a tensor anew each time."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rollcast_config.timeline import with_values
from rollcast_proto.config import Config


class LiveSettings:
    def __init__(self, config: Config, device: torch.device) -> None:
        self.config = config
        self._device = device
        self._tensors: dict[str, Tensor] = {}

    def set(self, values: Mapping[str, float]) -> bool:
        """True if a key is new, so that whatever was compiled with `config` must be compiled again."""
        new = {key: torch.zeros((), device=self._device) for key in values if key not in self._tensors}
        if new:
            self._tensors |= new
            self.config = with_values(self.config, new)
        for key, value in values.items():
            self._tensors[key].fill_(value)
        return bool(new)

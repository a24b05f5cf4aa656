"""Fine-tuning's anchor, which holds a policy near the one that it started from."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

ERROR_SMOOTHING = 0.01


class Anchor:
    """An algorithm keeps a list of these, which is empty unless it fine-tunes."""

    def __init__(self, network: nn.Module | None = None) -> None:
        self.start: Any = None if network is None else copy.deepcopy(network).requires_grad_(False)
        self.error_size = torch.zeros(())
        """The critics' mean absolute TD error, in which the off-policy algorithms count its weight."""

    def note_errors(self, errors: Tensor | None) -> None:
        if errors is not None:
            self.error_size.lerp_(errors.abs().mean(), ERROR_SMOOTHING)

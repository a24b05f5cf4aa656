"""The anchor, which keeps a policy near its starting point during fine-tuning."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

ERROR_SMOOTHING = 0.01


class Anchor:
    """A frozen copy of the starting network, which an algorithm stays near while it fine-tunes.

    Create it in `setup`, and add a term to your loss that compares the current network with `start`. The
    built-in algorithms keep a list of anchors, which is empty unless they fine-tune.
    """

    def __init__(self, network: nn.Module | None = None) -> None:
        """Copy and freeze `network`. Leave it out if you need only `error_size`."""
        self.start: Any = None if network is None else copy.deepcopy(network).requires_grad_(False)
        """The frozen copy, or None."""
        self.error_size = torch.zeros(())
        """A moving average of the absolute TD error. SAC and DQN multiply their `anchor` setting by it."""

    def note_errors(self, errors: Tensor | None) -> None:
        """Update `error_size` with a batch's TD errors, as from `handed_back`. None is ignored."""
        if errors is not None:
            self.error_size.lerp_(errors.abs().mean(), ERROR_SMOOTHING)

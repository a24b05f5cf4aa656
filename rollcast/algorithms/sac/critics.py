"""SAC's twin critics, for any action space.

Box elements are inputs, and so is every discrete element but the last, as a one-hot vector. Each choice of
the last element has its own output, so the expectation over that element is an exact sum.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rollcast_policy.policy import Policy


class Actions(NamedTuple):
    """B actions in the form that the critics take. A field is None if the action space lacks it."""

    boxes: Tensor | None  # [B, Box elements], between -1 and 1
    one_hots: Tensor | None  # [B, the choices of all discrete elements but the last]
    shares: Tensor | None  # [B, the last element's choices]: one-hot, or probabilities to average over

    def beside(self, features: Tensor) -> Tensor:
        """Concatenate `features` and the actions into a critic's input."""
        parts = [part for part in (features, self.boxes, self.one_hots) if part is not None]
        return torch.cat(parts, 1) if len(parts) > 1 else features


class TwinCritics(nn.Module):
    def __init__(self, policy: Policy, make_twin: Callable[[Policy, int, int], nn.Module]) -> None:
        """`make_twin(policy, inputs, outputs)` builds one critic's layers."""
        super().__init__()
        spec, settings = policy.spec, policy.config.policy
        self.encoder = policy.make_encoder(critic=True, remembers=True)
        inputs = self.encoder.width + spec.continuous + sum(spec.choices[:-1])
        outputs = spec.choices[-1] if spec.choices and settings.points_at is None else 1
        self.twins = nn.ModuleList(make_twin(policy, inputs, outputs) for _ in range(2))
        self.pointer = policy.make_pointer(self.encoder.width)
        if self.pointer is not None:
            self.scores = nn.ModuleList(policy.make_layers(settings.item_width, 1) for _ in range(2))

    def forward(self, inputs: Sequence[Tensor], actions: Actions) -> list[Tensor]:
        """Return each critic's Q-values [B]."""
        return self.of_features(inputs, self.encoder(inputs), actions)

    def of_features(self, inputs: Sequence[Tensor], features: Tensor, actions: Actions) -> list[Tensor]:
        x = actions.beside(features)
        return self.of_outputs(inputs, features, actions, [twin(x) for twin in self.twins])

    def of_outputs(
        self, inputs: Sequence[Tensor], features: Tensor, actions: Actions, outputs: list[Tensor]
    ) -> list[Tensor]:
        if self.pointer is not None:
            outputs = [
                y + self.pointer(inputs, features, own) for y, own in zip(outputs, self.scores, strict=True)
            ]
        return [y.squeeze(1) if actions.shares is None else (actions.shares * y).sum(1) for y in outputs]

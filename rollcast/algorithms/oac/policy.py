"""Optimistic exploration (Ciosek et al. 2019, "Better Exploration with Optimistic Actor-Critic")."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rollcast.algorithms.sac.policy import SoftActor
from rollcast_policy.policy import Decision, Observations

Critics = Callable[[Tensor], Sequence[Tensor]]
"""Maps pre-tanh actions [B, A] to both critics' values [B]."""


def upper_bound_gradient(mean: Tensor, critics: Critics, beta: float) -> Tensor:
    """∂Q_UB/∂μ [B, A], where Q_UB = (Q₁ + Q₂)/2 + β·|Q₁ − Q₂|/2."""
    with torch.enable_grad():
        mean = mean.detach().requires_grad_()
        first, second = critics(mean)
        bound = (first + second) / 2 + beta * (first - second).abs() / 2
        return torch.autograd.grad(bound.sum(), mean)[0]


def optimistic_mean(mean: Tensor, deviation: Tensor, critics: Critics, beta: float, delta: float) -> Tensor:
    """The pre-tanh mean [B, A] that raises Q_UB most within a KL divergence of δ, row by row."""
    gradient = upper_bound_gradient(mean, critics, beta)
    direction = deviation**2 * gradient
    norm = (gradient * direction).sum(-1, keepdim=True).sqrt()
    shift: Tensor = (2 * delta) ** 0.5 * direction / (norm + 1e-5)
    return mean + shift


class OptimisticActor(SoftActor):
    def explore(
        self, observations: Observations, masks: Tensor | None, state: Tensor | None, noise: Tensor
    ) -> Decision:
        oac = self.config.oac
        inputs, state = self.look(observations, state)
        heads = self.heads_for(inputs, masks)()
        actions = self.draw(heads, masks, noise).actions

        def critics(raw: Tensor) -> Sequence[Tensor]:
            values: Sequence[Tensor] = self.critics(inputs, actions._replace(boxes=self.bounded(raw)))
            return values

        shifted = optimistic_mean(heads.mean, heads.log_std.exp(), critics, oac.beta_ub, oac.delta)
        return self.decide(self.draw(heads._replace(mean=shifted), masks, noise), state)

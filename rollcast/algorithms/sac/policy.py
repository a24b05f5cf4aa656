"""SAC's policy: a tanh-Gaussian actor and twin critics. Inside, actions lie between -1 and 1."""

import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from rollcast_policy.networks.distributions import squared_misses
from rollcast_policy.policy import Actor, Decision, Observations, Policy
from rollcast_proto.config import Config
from rollcast_proto.spaces import EnvSpec

_LOG_STD_BOUNDS = (-20.0, 2.0)
_CLIPPED_LOG_STD_BOUNDS = (-20.0, 0.0)
_EDGE = 1 - 1e-5


def squash(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Actions [B, A] and log-probabilities [B] of a tanh-Gaussian (Haarnoja et al. 2018, appendix C)."""
    raw = mean + log_std.exp() * noise
    log_slope = 2 * (math.log(2) - raw - functional.softplus(-2 * raw))
    return raw.tanh(), (-0.5 * (noise * noise + math.log(2 * math.pi)) - log_std - log_slope).sum(1)


class TwinCritics(nn.Module):
    def __init__(self, policy: Policy, make_twin: Callable[[Policy, int], nn.Module]) -> None:
        """`make_twin` takes the width of the features and the action together."""
        super().__init__()
        self.encoder = policy.make_encoder(critic=True, remembers=True)
        inputs = self.encoder.width + policy.spec.continuous
        self.twins = nn.ModuleList(make_twin(policy, inputs) for _ in range(2))

    def forward(self, inputs: list[Tensor], actions: Tensor) -> list[Tensor]:
        return self.of_features(self.encoder(inputs), actions)

    def of_features(self, features: Tensor, actions: Tensor) -> list[Tensor]:
        x = torch.cat([features, actions], 1)
        return [twin(x).squeeze(1) for twin in self.twins]


class SoftActor(Policy):
    reward_unit: Tensor
    """What the critics count rewards in."""

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__(config, spec)
        encoder = self.make_encoder(remembers=True)
        self.actor = nn.Sequential(encoder, self.make_layers(encoder.width, 2 * spec.continuous))
        self.critics = TwinCritics(self, self.make_twin)
        self.squashes = config.policy.squash is not False
        self.register_buffer("reward_unit", torch.ones(1), persistent=config.policy.robust_scaling)

    @staticmethod
    def make_twin(policy: Policy, inputs: int) -> nn.Module:
        return policy.make_layers(inputs, 1, critic=True)

    def gaussian(self, inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The mean and the log deviation, before the actions are bounded."""
        mean, log_std = self.actor(inputs).chunk(2, 1)
        return mean, log_std.clamp(*_LOG_STD_BOUNDS if self.squashes else _CLIPPED_LOG_STD_BOUNDS)

    def bounded(self, raw: Tensor) -> Tensor:
        return raw.tanh() if self.squashes else raw.clamp(-1.0, 1.0)

    def draw(self, mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Actions [B, A] and log-probabilities [B]. Those of clipped actions are the Gaussian's own."""
        if self.squashes:
            return squash(mean, log_std, noise)
        log_probs = (-0.5 * (noise * noise + math.log(2 * math.pi)) - log_std).sum(1)
        return self.bounded(mean + log_std.exp() * noise), log_probs

    def misses(self, mean: Tensor, targets: Tensor) -> Tensor:
        """[B]: the squared distance of the greedy actions from `targets`."""
        return squared_misses(mean.tanh() if self.squashes else mean, targets, -_EDGE, _EDGE).sum(1)

    def actor_parts(self) -> Actor:
        encoder, layers = cast(Any, self.actor)
        weight, bias = (tensor.detach().chunk(2)[0] for tensor in (layers[-1].weight, layers[-1].bias))
        span = self.action_centre, self.action_reach
        return Actor({"encoder": encoder, "hidden": layers[:-1]}, weight, bias, self.squashes, span)

    def parts_to_fill(self) -> Actor:
        last = cast(Any, self.actor)[1][-1]
        last.weight.detach().chunk(2)[1].zero_()
        return self.actor_parts()._replace(log_std=last.bias.detach().chunk(2)[1])

    def greedy(self, observations: Observations, masks: Tensor | None, state: Tensor | None) -> Decision:
        inputs, state = self.look(observations, state)
        return Decision(self.from_unit(self.bounded(self.gaussian(inputs)[0])), state=state)

    def sample(
        self, observations: Observations, masks: Tensor | None, state: Tensor | None, noise: Tensor
    ) -> Decision:
        inputs, state = self.look(observations, state)
        actions, log_probs = self.draw(*self.gaussian(inputs), noise)
        return Decision(self.from_unit(actions), log_probs, state=state)

    def value(self, observations: Observations, state: Tensor | None) -> Tensor:
        """The lower critic's value of the greedy action."""
        inputs, _ = self.look(observations, state)
        return self.reward_unit * torch.minimum(*self.critics(inputs, self.bounded(self.gaussian(inputs)[0])))

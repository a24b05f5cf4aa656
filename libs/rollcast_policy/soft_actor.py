"""SAC's and OAC's policy: a tanh-Gaussian actor and twin critics.

Inside, actions lie between -1 and 1. On the wire they are in the env's own scale.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rollcast_policy.networks.factory import build_encoder
from rollcast_policy.networks.layers import Dense, mlp
from rollcast_policy.optimism import optimistic_mean
from rollcast_policy.policy import Observations, Policy
from rollcast_proto.config import Config
from rollcast_proto.spaces import Array, EnvSpec

_LOG_STD_BOUNDS = (-20.0, 2.0)


def _head(inputs: int, hidden: list[int], outputs: int) -> nn.Sequential:
    widths = [inputs, *hidden]
    return mlp(widths, "relu").append(Dense(widths[-1], outputs, "none"))


def squash(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Actions [B, A] and log-probabilities [B] of a tanh-Gaussian (Haarnoja et al. 2018, appendix C)."""
    raw = mean + log_std.exp() * noise
    log_slope = 2 * (math.log(2) - raw - functional.softplus(-2 * raw))
    return raw.tanh(), (-0.5 * (noise * noise + math.log(2 * math.pi)) - log_std - log_slope).sum(1)


class TwinCritics(nn.Module):
    def __init__(self, config: Config, spec: EnvSpec, shapes: list[tuple[int, ...]]) -> None:
        super().__init__()
        self.encoder = build_encoder(config, spec, shapes)
        inputs = self.encoder.width + spec.continuous
        self.twins = nn.ModuleList(_head(inputs, config.policy.hidden, 1) for _ in range(2))

    def forward(self, inputs: list[Tensor], actions: Tensor) -> list[Tensor]:
        x = torch.cat([self.encoder(inputs), actions], 1)
        return [twin(x).squeeze(1) for twin in self.twins]


class SoftActor(Policy):
    centre: Tensor
    reach: Tensor

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__(config, spec)
        encoder = build_encoder(config, spec, self.inputs.shapes)
        self.actor = nn.Sequential(encoder, _head(encoder.width, config.policy.hidden, 2 * spec.continuous))
        self.critics = TwinCritics(config, spec, self.inputs.shapes)
        low, high = spec.action_bounds()
        self._centre, self._reach = ((high + low) / 2).astype("f"), ((high - low) / 2).astype("f")
        self.register_buffer("centre", torch.tensor(self._centre), persistent=False)
        self.register_buffer("reach", torch.tensor(self._reach), persistent=False)
        self._warmup = math.ceil(config.sac.warmup_steps / config.env.count)
        self.noise_width = spec.continuous + 1

    @torch.no_grad()
    def initialise(self) -> None:
        for module in self.modules():
            if isinstance(module, Dense):
                bound = module.weight.shape[1] ** -0.5
                module.weight.uniform_(-bound, bound)
                module.bias.uniform_(-bound, bound)

    def gaussian(self, inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The pre-tanh mean and log deviation."""
        mean, log_std = self.actor(inputs).chunk(2, 1)
        return mean, log_std.clamp(*_LOG_STD_BOUNDS)

    def to_unit(self, actions: Array) -> Array:
        unit: Array = (actions - self._centre) / np.where(self._reach > 0, self._reach, np.float32(1))
        return unit

    def forward(self, observations: Observations, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return torch.cat(self.gaussian(self.inputs(observations)), 1), None

    def draw_noise(self, random: np.random.Generator, noise: Array, step: int | None) -> None:
        """The last column is 1 during the warm-up, when the others are the uniform actions themselves."""
        shape = len(noise), self.noise_width - 1
        noise[:, -1] = warming_up = step is not None and step < self._warmup
        if warming_up:
            noise[:, :-1] = 2 * random.random(shape, np.float32) - 1
        else:
            noise[:, :-1] = random.standard_normal(shape, np.float32)

    def sample(self, rows: Tensor, masks: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Off-policy training needs no log-probabilities or values, so those are zero."""
        mean, log_std = rows.chunk(2, 1)
        drawn, warming_up = noise[:, :-1], noise[:, -1:] > 0
        unit = torch.where(warming_up, drawn, (mean + log_std.exp() * drawn).tanh())
        zeros = rows.new_zeros(len(rows))
        return self.centre + self.reach * unit, zeros, zeros

    def greedy(
        self, observations: Observations, masks: Tensor | None, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        return self.centre + self.reach * self.gaussian(self.inputs(observations))[0].tanh(), None

    def value(self, observations: Observations, state: Tensor | None) -> Tensor:
        """The lower critic's value of the greedy action."""
        inputs = self.inputs(observations)
        return torch.minimum(*self.critics(inputs, self.gaussian(inputs)[0].tanh()))


class OptimisticActor(SoftActor):
    """Differs from SAC in how it explores, and in nothing else."""

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__(config, spec)
        self._oac = config.oac

    def explore(self, observations: Observations, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        inputs = self.inputs(observations)
        mean, log_std = self.gaussian(inputs)
        beta, delta = self._oac.beta_ub, self._oac.delta
        shifted = optimistic_mean(mean, log_std.exp(), lambda a: self.critics(inputs, a), beta, delta)
        return torch.cat([shifted, log_std], 1), None

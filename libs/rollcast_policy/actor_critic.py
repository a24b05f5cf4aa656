"""PPO's policy: an actor and a critic, which share their trunk only when it holds convolutions."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from rollcast_policy.networks.distributions import ActionDistribution
from rollcast_policy.networks.factory import UserEncoder, build_encoder
from rollcast_policy.networks.layers import Dense, mlp
from rollcast_policy.networks.memory import Memory, Pieces
from rollcast_policy.policy import Observations, Policy
from rollcast_proto.config import Config
from rollcast_proto.spaces import Array, EnvSpec


class Trunk(nn.Module):
    """The encoder, the hidden layers, and then the memory if there is one."""

    def __init__(self, config: Config, spec: EnvSpec, shapes: list[tuple[int, ...]]) -> None:
        super().__init__()
        self.encoder = build_encoder(config, spec, shapes)
        widths = [self.encoder.width, *config.policy.hidden]
        self.hidden = mlp(widths, "relu" if config.convolves(spec) else "tanh")
        kind, size = config.policy.recurrent, config.policy.recurrent_size
        self.memory = None if kind == "none" else Memory(kind, widths[-1], size)
        self.width = widths[-1] if kind == "none" else size

    def forward(self, inputs: list[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        features = self.hidden(self.encoder(inputs))
        return (features, None) if self.memory is None else self.memory(features, state)

    def unroll(self, inputs: list[Tensor], state: Tensor | None, pieces: Pieces | None) -> Tensor:
        features: Tensor = self.hidden(self.encoder(inputs))
        if self.memory is None or state is None or pieces is None:
            return features
        return self.memory.unroll(features, state, pieces)


class ActorCritic(Policy):
    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__(config, spec)
        self._trunks = [
            Trunk(config, spec, self.inputs.shapes) for _ in range(1 if config.convolves(spec) else 2)
        ]
        self.trunks = nn.ModuleList(self._trunks)
        self.distribution = ActionDistribution(spec, config.policy.initial_std, config.policy.scale_actions)
        self.actor = Dense(self._trunks[0].width, self.distribution.width, "none", gain=0.01)
        self.critic = Dense(self._trunks[0].width, 1, "none", gain=1.0)
        self.state_size = sum(trunk.memory.state_size for trunk in self._trunks if trunk.memory)
        self.noise_width = self.distribution.width

    @torch.no_grad()
    def initialise(self) -> None:
        users = {inner for m in self.modules() if isinstance(m, UserEncoder) for inner in m.modules()}
        for module in self.modules():
            if isinstance(module, Dense | nn.Conv2d | nn.RNNBase) and module not in users:
                gain = math.sqrt(2) if isinstance(module, nn.Conv2d) else getattr(module, "gain", 1.0)
                for tensor in module.parameters():
                    empty = torch.zeros(tensor.shape)
                    tensor.copy_(nn.init.orthogonal_(empty, gain) if tensor.ndim > 1 else empty)

    def forward(self, observations: Observations, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """A row is the head, and then the value."""
        heads, values, state = self._step(observations, state)
        return torch.cat([heads, values], 1), state

    def draw_noise(self, random: np.random.Generator, noise: Array, step: int | None) -> None:
        self.distribution.draw_noise(random, noise)

    def sample(self, rows: Tensor, masks: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        heads, values = rows[:, :-1], rows[:, -1]
        actions = self.distribution.sample(heads, masks, noise)
        log_probs, _ = self.distribution.evaluate(heads, masks, actions)
        return actions, log_probs, values

    def greedy(
        self, observations: Observations, masks: Tensor | None, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        heads, _, state = self._step(observations, state)
        return self.distribution.mode(heads, masks), state

    def value(self, observations: Observations, state: Tensor | None) -> Tensor:
        features, _ = self._trunks[-1](self.inputs(observations), self._split(state)[-1])
        values: Tensor = self.critic(features)
        return values.squeeze(1)

    def unroll(
        self, observations: Observations, state: Tensor | None, pieces: Pieces | None
    ) -> tuple[Tensor, Tensor]:
        """Heads and values for a minibatch. With memory, its rows are [T × N] and `state` is [N, size]."""
        inputs = self.inputs(observations)
        states = zip(self._trunks, self._split(state), strict=True)
        features = [trunk.unroll(inputs, own, pieces) for trunk, own in states]
        return self.actor(features[0]), self.critic(features[-1]).squeeze(1)

    def _step(self, observations: Observations, state: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        inputs = self.inputs(observations)
        outputs = [trunk(inputs, s) for trunk, s in zip(self._trunks, self._split(state), strict=True)]
        after = None if state is None else torch.cat([next_state for _, next_state in outputs], 1)
        return self.actor(outputs[0][0]), self.critic(outputs[-1][0]), after

    def _split(self, state: Tensor | None) -> list[Tensor | None]:
        return [None] * len(self._trunks) if state is None else [*state.chunk(len(self._trunks), 1)]

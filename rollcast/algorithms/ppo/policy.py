"""PPO's policy: an actor and a critic, which share their trunk only when it holds convolutions."""

import math
from typing import cast

import torch
from torch import Tensor, nn

from rollcast.algorithms.ppo.scaling import ValueHead
from rollcast_policy.networks.distributions import ActionDistribution
from rollcast_policy.networks.factory import UserEncoder
from rollcast_policy.networks.layers import Dense, hidden_layers
from rollcast_policy.networks.recurrent import Pieces, Recurrent
from rollcast_policy.policy import Actor, Decision, Observations, Policy
from rollcast_proto.config import Activation, Config
from rollcast_proto.spaces import EnvSpec


class Trunk(nn.Module):
    """The encoder, the hidden layers, and then the memory if there is one."""

    def __init__(self, policy: Policy, critic: bool) -> None:
        super().__init__()
        config = policy.config
        if critic and config.policy.critic_hidden:
            own = config.policy.model_copy(update={"hidden": config.policy.critic_hidden})
            config = config.model_copy(update={"policy": own})
        self.encoder = policy.make_encoder(critic)
        widths = [self.encoder.width, *config.policy.hidden]
        # tanh would saturate. ReLU fits values best, but can leave an actor's options without a gradient.
        usual: Activation = ("relu" if critic else "elu") if config.policy.robust_scaling else "tanh"
        self.hidden = hidden_layers(
            config.policy, widths[0], "relu" if config.convolves(policy.spec) else usual
        )
        if config.policy.hidden and 0 < config.policy.full_gain_inputs < widths[0]:
            cast(Dense, self.hidden[0]).gain *= math.sqrt(config.policy.full_gain_inputs / widths[0])
        kind, size = config.policy.recurrent, config.policy.recurrent_size
        self.memory = None if kind == "none" else Recurrent(kind, widths[-1], size)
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
        shared = config.convolves(spec) and not (config.policy.critic_only or config.policy.central_critic)
        self._trunks = [Trunk(self, critic) for critic in ([False] if shared else [False, True])]
        self.trunks = nn.ModuleList(self._trunks)
        self.distribution = ActionDistribution(spec, config.policy.initial_std, config.policy.scale_actions)
        self.pointer = self.make_pointer(self._trunks[0].width)
        shape = (
            (config.policy.item_width, 1)
            if self.pointer
            else (self._trunks[0].width, self.distribution.width)
        )
        self.actor = Dense(*shape, gain=0.01)
        width = self._trunks[-1].width
        self.critic = ValueHead(width) if config.policy.robust_scaling else Dense(width, 1, gain=1.0)
        self.state_size = sum(trunk.memory.state_size for trunk in self._trunks if trunk.memory)

    @torch.no_grad()
    def initialise(self) -> None:
        users = {inner for m in self.modules() if isinstance(m, UserEncoder) for inner in m.modules()}
        for module in self.modules():
            if isinstance(module, Dense | nn.Conv2d | nn.RNNBase) and module not in users:
                gain = math.sqrt(2) if isinstance(module, nn.Conv2d) else getattr(module, "gain", 1.0)
                for tensor in module.parameters(recurse=False):
                    empty = torch.zeros(tensor.shape)
                    tensor.copy_(nn.init.orthogonal_(empty, gain) if tensor.ndim > 1 else empty)

    def greedy(self, observations: Observations, masks: Tensor | None, state: Tensor | None) -> Decision:
        heads, _, state = self._step(observations, state)
        return Decision(self.distribution.mode(heads, masks), state=state)

    def sample(
        self, observations: Observations, masks: Tensor | None, state: Tensor | None, noise: Tensor
    ) -> Decision:
        heads, values, state = self._step(observations, state)
        actions = self.distribution.sample(heads, masks, noise)
        log_probs, _ = self.distribution.evaluate(heads, masks, actions)
        return Decision(actions, log_probs, self.values_of(values.squeeze(1)), state)

    def log_prob(self, observations: Observations, actions: Tensor, masks: Tensor | None = None) -> Tensor:
        """[B], with gradients, for cloning a teacher's `actions`. A memory is taken to be empty."""
        state = actions.new_zeros(len(actions), self.state_size) if self.state_size else None
        heads, _, _ = self._step(observations, state)
        return self.distribution.evaluate(heads, masks, actions)[0]

    def value(self, observations: Observations, state: Tensor | None) -> Tensor:
        return self.values_of(self.critic_output(observations, state))

    def critic_output(self, observations: Observations, state: Tensor | None) -> Tensor:
        features, _ = self._trunks[-1](self.inputs(observations), self._split(state)[-1])
        output: Tensor = self.critic(features).squeeze(1)
        return output

    def values_of(self, outputs: Tensor) -> Tensor:
        """What the critic's outputs [B] stand for, in the units of the rewards that it is trained on."""
        head = self.critic
        return head.mean + head.deviation * outputs if isinstance(head, ValueHead) else outputs

    def unroll(
        self, observations: Observations, state: Tensor | None, pieces: Pieces | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A minibatch's heads, the critic's outputs and the actor's features.

        With memory, its rows are [T × N] and `state` is [N, size].
        """
        inputs = self.inputs(observations)
        states = zip(self._trunks, self._split(state), strict=True)
        features = [trunk.unroll(inputs, own, pieces) for trunk, own in states]
        return self._heads(inputs, features[0]), self.critic(features[-1]).squeeze(1), features[0]

    def unroll_actor(self, observations: Observations, state: Tensor | None, pieces: Pieces | None) -> Tensor:
        """The heads of `unroll` alone."""
        inputs = self.inputs(observations)
        return self._heads(inputs, self._trunks[0].unroll(inputs, self._split(state)[0], pieces))

    def actors_own(self) -> list[nn.Module]:
        return [self._trunks[0], self.actor, self.distribution, *([self.pointer] if self.pointer else [])]

    def critics_own(self) -> list[nn.Module]:
        """The modules that no action depends on."""
        return [*self._trunks[1:], self.critic]

    def actor_parts(self) -> Actor:
        trunk, distribution = self._trunks[0], self.distribution
        modules: dict[str, nn.Module] = {"encoder": trunk.encoder, "hidden": trunk.hidden}
        modules |= {"memory": trunk.memory} if trunk.memory else {}
        modules |= {"pointer": self.pointer} if self.pointer else {}
        span = (distribution.centre, distribution.reach) if self.spec.continuous else None
        squashed = bool(self.config.policy.squash)
        return Actor(modules, self.actor.weight, self.actor.bias, squashed, span, distribution.log_std)

    def _heads(self, inputs: list[Tensor], features: Tensor) -> Tensor:
        heads: Tensor = self.pointer(inputs, features, self.actor) if self.pointer else self.actor(features)
        if not self.config.policy.squash:
            return heads
        return torch.cat([heads[:, : self.spec.continuous].tanh(), heads[:, self.spec.continuous :]], 1)

    def _step(self, observations: Observations, state: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        inputs = self.inputs(observations)
        outputs = [trunk(inputs, s) for trunk, s in zip(self._trunks, self._split(state), strict=True)]
        after = None if state is None else torch.cat([next_state for _, next_state in outputs], 1)
        return self._heads(inputs, outputs[0][0]), self.critic(outputs[-1][0]), after

    def _split(self, state: Tensor | None) -> list[Tensor | None]:
        return [None] * len(self._trunks) if state is None else [*state.chunk(len(self._trunks), 1)]

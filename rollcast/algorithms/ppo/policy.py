"""PPO's policy: an actor and a critic, which share their trunk only when it holds convolutions."""

import math
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from rollcast.algorithms.ppo.scaling import ValueHead
from rollcast_policy.networks.cores import BuiltInCore, RecurrentCore
from rollcast_policy.networks.distributions import ActionDistribution
from rollcast_policy.networks.factory import UserEncoder
from rollcast_policy.networks.heads import ActionHead, Chooser
from rollcast_policy.networks.layers import Dense, hidden_layers
from rollcast_policy.networks.sequences import Observed, Past
from rollcast_policy.policy import Actor, Decision, Observations, Policy
from rollcast_proto.config import Activation, Config
from rollcast_proto.spaces import EnvSpec


class ActorCritic(Policy):
    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__(config, spec)
        settings = config.policy
        shared = config.convolves(spec) and not (settings.critic_only or settings.central_critic)
        self._trunks = [
            self.make_trunk(critic, "after", partial(self._layers, critic))
            for critic in ([False] if shared else [False, True])
        ]
        self.trunks = nn.ModuleList(self._trunks)
        initial_std = None if settings.head else settings.initial_std
        self.distribution = ActionDistribution(spec, initial_std, settings.scale_actions)
        features, critics_features = self._trunks[0].width, self._trunks[-1].width
        self.pointer = self.make_pointer(features)
        shape = (settings.item_width, 1) if self.pointer else (features, self.distribution.width)
        self.actor = self.make_head(features) or Dense(*shape, gain=0.01)
        self.critic = (
            ValueHead(critics_features) if settings.robust_scaling else Dense(critics_features, 1, gain=1.0)
        )

    def _layers(self, critic: bool, inputs: int) -> nn.Sequential:
        settings = self.config.policy
        if critic and settings.critic_hidden:
            settings = settings.model_copy(update={"hidden": settings.critic_hidden})
        # tanh would saturate. ReLU fits values best, but can leave an actor's logits without a gradient.
        usual: Activation = ("relu" if critic else "elu") if settings.robust_scaling else "tanh"
        layers = hidden_layers(settings, inputs, "relu" if self.config.convolves(self.spec) else usual)
        if settings.hidden and 0 < settings.full_gain_inputs < inputs:
            cast(Dense, layers[0]).gain *= math.sqrt(settings.full_gain_inputs / inputs)
        return layers

    @torch.no_grad()
    def initialise(self) -> None:
        """Orthogonal weights, except in the user's own modules."""
        own = [m for m in self.modules() if isinstance(m, UserEncoder | ActionHead | RecurrentCore)]
        users = {inner for m in own if not isinstance(m, BuiltInCore) for inner in m.modules()}
        for module in self.modules():
            if isinstance(module, Dense | nn.Conv2d | nn.RNNBase) and module not in users:
                gain = math.sqrt(2) if isinstance(module, nn.Conv2d) else getattr(module, "gain", 1.0)
                for tensor in module.parameters(recurse=False):
                    empty = torch.zeros(tensor.shape)
                    tensor.copy_(nn.init.orthogonal_(empty, gain) if tensor.ndim > 1 else empty)

    def greedy(self, observations: Observations, masks: Tensor | None, state: Tensor | None) -> Decision:
        inputs, state = self.look(observations, state)
        heads = self._heads(inputs, self._trunks[0](inputs), masks)
        return Decision(self.distribution.mode(heads, masks), state=state)

    def sample(
        self, observations: Observations, masks: Tensor | None, state: Tensor | None, noise: Tensor
    ) -> Decision:
        inputs, state = self.look(observations, state)
        features = [trunk(inputs) for trunk in self._trunks]
        heads, values = self._heads(inputs, features[0], masks, noise), self.critic(features[-1]).squeeze(1)
        actions = self.distribution.sample(heads, masks, noise)
        log_probs, _ = self.distribution.evaluate(heads, masks, actions)
        return Decision(actions, log_probs, self.values_of(values), state)

    def log_prob(self, observations: Observations, actions: Tensor, masks: Tensor | None = None) -> Tensor:
        """The log-probabilities [B] of `actions`, with gradients. The hidden state is zeros."""
        heads = self.heads(Observed(observations, Past(None)), masks, actions)
        return self.distribution.evaluate(heads, masks, actions)[0]

    def value(self, observations: Observations, state: Tensor | None) -> Tensor:
        return self.values_of(self.critic_output(Observed(observations, Past(state))))

    def critic_output(self, observations: Observations) -> Tensor:
        output: Tensor = self.critic(self._trunks[-1](self.inputs(observations))).squeeze(1)
        return output

    def values_of(self, outputs: Tensor) -> Tensor:
        """The values [B] that the critic's outputs stand for, in the units of its training rewards."""
        head = self.critic
        return head.mean + head.deviation * outputs if isinstance(head, ValueHead) else outputs

    def evaluate(
        self, observations: Observations, masks: Tensor | None, actions: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A batch's heads, the critic's outputs and the actor's features, in the rows that are trained on."""
        inputs = self.inputs(observations)
        features = [trunk(inputs) for trunk in self._trunks]
        heads = self._heads(inputs, features[0], masks, actions=actions)
        return (
            heads,
            trained_rows(inputs, self.critic(features[-1]).squeeze(1)),
            trained_rows(inputs, features[0]),
        )

    def heads(self, observations: Observations, masks: Tensor | None, actions: Tensor) -> Tensor:
        """The heads of `evaluate` alone."""
        inputs = self.inputs(observations)
        return self._heads(inputs, self._trunks[0](inputs), masks, actions=actions)

    def actors_own(self) -> list[nn.Module]:
        return [self._trunks[0], self.actor, self.distribution, *([self.pointer] if self.pointer else [])]

    def critics_own(self) -> list[nn.Module]:
        """The modules that no action depends on."""
        return [*self._trunks[1:], self.critic]

    def actor_parts(self) -> Actor:
        trunk, last, distribution = self._trunks[0], self.actor, self.distribution
        span = (distribution.centre, distribution.reach) if self.spec.continuous else None
        squashed = bool(self.config.policy.squash)
        if isinstance(last, ActionHead):
            return Actor(trunk.parts(head=last), squashed=squashed, span=span)
        return Actor(
            trunk.parts(pointer=self.pointer), last.weight, last.bias, squashed, span, distribution.log_std
        )

    def _heads(
        self,
        inputs: Observed,
        features: Tensor,
        masks: Tensor | None,
        noise: Tensor | None = None,
        actions: Tensor | None = None,
    ) -> Tensor:
        """A user's head follows the `actions` that were taken, or else those that the `noise` gives."""
        boxes = self.spec.continuous
        if isinstance(self.actor, ActionHead):
            if actions is not None and boxes:
                taken = self.distribution.clipped(self.distribution.to_unit(actions), slice(None))
                actions = torch.cat([taken, actions[:, boxes:]], 1)
            features, *raw = (trained_rows(inputs, x) for x in (features, *inputs.raw))
            chooser = Chooser(self.spec, masks, self._box_values, noise, actions)
            found = chooser.run(self.actor, self.config.policy, features, raw)
            heads = torch.cat([own for own in found if own is not None], 1)
        else:
            heads = self.pointer(inputs, features, self.actor) if self.pointer else self.actor(features)
            heads = trained_rows(inputs, heads)
        if not self.config.policy.squash:
            return heads
        return torch.cat([heads[:, :boxes].tanh(), heads[:, boxes:]], 1)

    def _box_values(self, mean: Tensor, log_std: Tensor, noise: Tensor, columns: slice) -> Tensor:
        mean = mean.tanh() if self.config.policy.squash else mean
        return self.distribution.clipped(mean + noise * log_std.exp(), columns)


def trained_rows(observations: Observations, x: Tensor) -> Tensor:
    """Sequences are unrolled whole, but a loss takes only their valid steps."""
    rows = getattr(getattr(observations, "past", None), "trained", None)
    return x if rows is None else x.index_select(0, rows)

"""DQN's policy: a Q-value for each action, and ε-greedy exploration among the allowed actions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import rollcast

INFINITE_MARGIN = 1e20
"""A margin that no difference in Q-values can exceed."""


def best_allowed(scores: Tensor, masks: Tensor | None) -> Tensor:
    """The index [B, 1] of the highest of `scores` [B, A] that `masks` allows."""
    return (scores if masks is None else torch.where(masks, scores, -torch.inf)).argmax(1, keepdim=True)


class QNetwork(nn.Module):
    def __init__(self, policy: rollcast.Policy, dueling: bool, critic: bool) -> None:
        super().__init__()
        self._dueling = dueling
        self._options = policy.spec.choices[0]
        vars(self)["_trunk"] = trunk = policy.make_trunk(critic)  # its modules are registered below
        self.encoder, self.hidden = trunk.halves()
        points = policy.config.policy.points_at is not None
        self.head = policy.make_output(trunk.width, 1 if points else self._options + dueling)
        self.pointer = policy.make_pointer(trunk.width)
        self.score = nn.Linear(policy.config.policy.item_width, 1) if points else None

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        """Return the Q-values [B, A]."""
        return self.of_features(self.features(inputs), inputs)

    def features(self, inputs: Sequence[Tensor]) -> Tensor:
        features: Tensor = self.hidden(self.encoder(inputs))
        return features

    def of_features(self, features: Tensor, inputs: Sequence[Tensor] = ()) -> Tensor:
        """With dueling, Q = V + A − mean(A), as in Wang et al. 2016. A pointer needs the `inputs` too."""
        outputs: Tensor = self.head(features)
        if self.pointer is not None:
            scores: Tensor = self.pointer(inputs, features, self.score)
            return outputs + scores
        if not self._dueling:
            return outputs
        value, advantages = outputs[:, :1], outputs[:, 1:]
        return value + advantages - advantages.mean(1, keepdim=True)

    def as_actor(self) -> rollcast.Actor:
        """The network as an actor. Of a dueling head, only the advantages are needed to rank actions."""
        modules = vars(self)["_trunk"].parts(pointer=self.pointer)
        if self.score is not None:
            return rollcast.Actor(modules, self.score.weight, self.score.bias)
        weight, bias = (tensor.detach()[-self._options :] for tensor in (self.head.weight, self.head.bias))
        return rollcast.Actor(modules, weight, bias)


class QPolicy(rollcast.Policy):
    reward_unit: Tensor
    """The scale of rewards: the network's Q-values are in multiples of it."""
    preference: Tensor
    """With `dqn.prior`, the margin that is added to the Q-value of the starting policy's action."""

    def __init__(self, config: rollcast.Config, spec: rollcast.EnvSpec) -> None:
        super().__init__(config, spec)
        self.q = QNetwork(self, config.dqn.dueling, critic=True)
        self.register_buffer("reward_unit", torch.ones(1), persistent=config.policy.robust_scaling)
        self.noise_width = 1 + spec.choices[0]
        self.prior = None
        if config.dqn.prior:
            self.prior = QNetwork(self, dueling=False, critic=False).requires_grad_(False)
            self.register_buffer("preference", torch.full((1,), INFINITE_MARGIN))

    def with_prior(self, q_values: Tensor, inputs: Sequence[Tensor], masks: Tensor | None) -> Tensor:
        """The scores [B, A] that actions are chosen by: the Q-values, plus any margin for the prior's."""
        if self.prior is None:
            return q_values
        options = torch.arange(q_values.shape[1], device=q_values.device)
        return q_values + self.preference * (options == best_allowed(self.prior(inputs), masks))

    def actor_parts(self) -> rollcast.Actor | None:
        return self.q.as_actor() if self.prior is None else None

    def parts_to_fill(self) -> rollcast.Actor | None:
        return (self.prior or self.q).as_actor()

    def greedy(
        self, observations: Sequence[Tensor], masks: Tensor | None, state: Tensor | None
    ) -> rollcast.Decision:
        inputs, state = self.look(observations, state)
        scores = self.with_prior(self.q(inputs), inputs, masks)
        return rollcast.Decision(best_allowed(scores, masks), state=state)

    def sample(
        self, observations: Sequence[Tensor], masks: Tensor | None, state: Tensor | None, noise: Tensor
    ) -> rollcast.Decision:
        """ε-greedy. The first column of `noise` decides whether to explore, and the rest pick the action."""
        epsilon = self.config.dqn.epsilon
        greedy = self.greedy(observations, masks, state)
        best = greedy.actions
        actions = torch.where(noise[:, :1] < epsilon, best_allowed(noise[:, 1:], masks), best)
        options = noise.shape[1] - 1 if masks is None else masks.float().sum(1, keepdim=True)
        probabilities = epsilon / options + (1 - epsilon) * (actions == best).float()
        return greedy._replace(actions=actions, log_probs=probabilities.log().squeeze(1))

    def draw_noise(self, random: np.random.Generator, noise: np.ndarray[Any, Any]) -> None:
        noise[:] = random.random(noise.shape, np.float32)

    def value(self, observations: Sequence[Tensor], state: Tensor | None) -> Tensor:
        return self.masked_value(observations, None, state)

    def masked_value(
        self, observations: Sequence[Tensor], masks: Tensor | None, state: Tensor | None
    ) -> Tensor:
        """The highest Q-value of an allowed action."""
        q_values = self.q(self.look(observations, state)[0])
        values: Tensor = self.reward_unit * q_values.gather(1, best_allowed(q_values, masks).long())[:, 0]
        return values

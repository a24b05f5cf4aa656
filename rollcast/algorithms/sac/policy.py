"""SAC's policy: an actor and twin critics. Internally, Box elements are scaled to [-1, 1]."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from rollcast.algorithms.sac.critics import Actions, TwinCritics
from rollcast_policy.networks.distributions import Categoricals, chosen, entropy_of, squared_misses, total
from rollcast_policy.networks.heads import Chooser, Heads
from rollcast_policy.networks.sequences import Observed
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


class Draw(NamedTuple):
    """One action sampled from the actor for each of B rows."""

    actions: Actions
    log_probs: list[Tensor]  # [B] for the Box, and minus the entropy [B] for the discrete elements
    choices: Any  # [B, discrete elements], or None
    log_p: Any  # as from `Categoricals.log_probabilities`, or None


class SoftActor(Policy):
    reward_unit: Tensor
    """The scale of rewards: the critics' values are in multiples of it."""

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__(config, spec)
        vars(self)["_trunk"] = trunk = self.make_trunk()  # its modules are registered in `actor`
        encoder, hidden = trunk.halves()
        self.actor: Any = nn.Sequential(encoder, layers := nn.Sequential(*hidden))
        if (head := self.make_head(trunk.width)) is not None:
            self.actor.append(head)
        elif (pointer := self.make_pointer(trunk.width)) is not None:
            self.actor.extend([pointer, self.make_output(config.policy.item_width, 1)])
        else:  # its outputs are the means, the logits and then the log standard deviations
            layers.append(self.make_output(trunk.width, 2 * spec.continuous + sum(spec.choices)))
        self.critics = TwinCritics(self, self.make_twin)
        self.categoricals = Categoricals(spec)
        self.squashes = config.policy.squash is not False
        self.sampled = len(spec.choices) - bool(spec.choices and not (head and spec.continuous))
        """How many discrete elements training samples. It sums over the last, unless a Box may follow."""
        self.register_buffer("reward_unit", torch.ones(1), persistent=config.policy.robust_scaling)

    @staticmethod
    def make_twin(policy: Policy, inputs: int, outputs: int) -> nn.Module:
        return policy.make_layers(inputs, outputs, critic=True)

    def heads_for(self, inputs: Observed, masks: Tensor | None, actor: Any = None) -> Callable[..., Heads]:
        """Run the actor, or a copy of it, as far as is possible before any element is chosen.

        Returns a function from `noise` or `given` actions to `Heads`. Only a user's head uses either.
        """
        encoder, layers, *last = self.actor if actor is None else actor
        outputs, boxes = layers(encoder(inputs)), self.spec.continuous

        def follow(noise: Tensor | None = None, given: Tensor | None = None) -> Heads:
            chooser = Chooser(self.spec, masks, self._box_values, noise, given)
            return self._clamp_std(chooser.run(last[0], self.config.policy, outputs, inputs.raw))

        if self.config.policy.head:
            return follow
        if not boxes:
            heads = Heads(None, last[0](inputs, outputs, last[1]) if last else outputs, None)
        elif self.spec.choices:
            heads = self._clamp_std(Heads(outputs[:, :boxes], outputs[:, boxes:-boxes], outputs[:, -boxes:]))
        else:
            mean, log_std = outputs.chunk(2, 1)
            heads = self._clamp_std(Heads(mean, None, log_std))
        return lambda noise=None, given=None: heads

    def draw(self, heads: Heads, masks: Tensor | None, noise: Tensor) -> Draw:
        """Sample actions. A clipped action has the log-probability of the unclipped Gaussian."""
        spec, boxes, log_probs = self.spec, None, []
        if spec.continuous:
            normal = noise[:, : spec.continuous] if spec.choices else noise
            if self.squashes:
                boxes, log_prob = squash(heads.mean, heads.log_std, normal)
            else:
                log_prob = (-0.5 * (normal * normal + math.log(2 * math.pi)) - heads.log_std).sum(1)
                boxes = self.bounded(heads.mean + heads.log_std.exp() * normal)
            log_probs.append(log_prob)
        if not spec.choices:
            return Draw(Actions(boxes, None, None), log_probs, None, None)
        choices = self._best(heads.logits + noise[:, spec.continuous :], masks)
        log_p = self.categoricals.log_probabilities(heads.logits, masks)
        actions = self._for_critics(boxes, choices)
        if self.sampled < len(spec.choices):
            actions = actions._replace(shares=log_p[: spec.choices[-1], -1].T.exp())
        return Draw(actions, [*log_probs, -entropy_of(log_p)], choices, log_p)

    def best(self, heads: Heads, masks: Tensor | None) -> Tensor:
        """The greedy actions [B, width], with their Box elements between -1 and 1."""
        boxes = self.bounded(heads.mean) if self.spec.continuous else None
        return _joined(boxes, self._best(heads.logits, masks) if self.spec.choices else None)

    def bounded(self, raw: Tensor) -> Tensor:
        return raw.tanh() if self.squashes else raw.clamp(-1.0, 1.0)

    def to_unit(self, actions: Tensor) -> Tensor:
        """Scale the Box elements to [-1, 1], and leave the discrete ones unchanged."""
        boxes, choices = self._split(actions)
        return _joined(None if boxes is None else super().to_unit(boxes), choices)

    def for_critics(self, actions: Tensor) -> Actions:
        """Convert actions from `to_unit` or `best` to the critics' form."""
        return self._for_critics(*self._split(actions))

    def misses(self, heads: Heads, masks: Tensor | None, targets: Tensor) -> Tensor:
        """The imitation loss [B]: squared error for Box elements, and cross-entropy for discrete ones."""
        boxes, choices = self._split(targets)
        terms = []
        if boxes is not None:
            mean = heads.mean.tanh() if self.squashes else heads.mean
            terms.append(squared_misses(mean, boxes, -_EDGE, _EDGE).sum(1))
        if choices is not None:
            log_p = self.categoricals.log_probabilities(heads.logits, masks)
            terms.append(-chosen(log_p, choices).sum((0, 1)))
        return total(terms)

    def actor_parts(self) -> Actor:
        trunk, (_, layers, *last) = vars(self)["_trunk"], self.actor
        span = (self.action_centre, self.action_reach) if self.spec.continuous else None
        if self.config.policy.head:
            return Actor(trunk.parts(head=last[0]), squashed=self.squashes, span=span)
        output = last[1] if last else layers[-1]
        weight, bias = (tensor.detach()[: self.noise_width] for tensor in (output.weight, output.bias))
        return Actor(trunk.parts(pointer=last[0] if last else None), weight, bias, self.squashes, span)

    def parts_to_fill(self) -> Actor:
        if self.config.policy.head or not self.spec.continuous:
            return self.actor_parts()
        output = self.actor[1][-1]
        output.weight.detach()[self.noise_width :].zero_()
        return self.actor_parts()._replace(log_std=output.bias.detach()[self.noise_width :])

    def greedy(self, observations: Observations, masks: Tensor | None, state: Tensor | None) -> Decision:
        inputs, state = self.look(observations, state)
        actions = self.best(self.heads_for(inputs, masks)(), masks)
        return Decision(self._for_env(*self._split(actions)), state=state)

    def sample(
        self, observations: Observations, masks: Tensor | None, state: Tensor | None, noise: Tensor
    ) -> Decision:
        inputs, state = self.look(observations, state)
        return self.decide(self.draw(self.heads_for(inputs, masks)(noise), masks, noise), state)

    def decide(self, draw: Draw, state: Tensor | None) -> Decision:
        log_probs = draw.log_probs
        if self.spec.choices:
            log_probs = [*log_probs[:-1], chosen(draw.log_p, draw.choices).sum((0, 1))]
        return Decision(self._for_env(draw.actions.boxes, draw.choices), total(log_probs), state=state)

    def value(self, observations: Observations, state: Tensor | None) -> Tensor:
        return self.masked_value(observations, None, state)

    def masked_value(self, observations: Observations, masks: Tensor | None, state: Tensor | None) -> Tensor:
        """The lower critic's value of the greedy action."""
        inputs, _ = self.look(observations, state)
        actions = self.for_critics(self.best(self.heads_for(inputs, masks)(), masks))
        return self.reward_unit * torch.minimum(*self.critics(inputs, actions))

    def _clamp_std(self, heads: Heads) -> Heads:
        return heads if heads.log_std is None else heads._replace(log_std=self._clamped(heads.log_std))

    def _clamped(self, log_std: Tensor) -> Tensor:
        return log_std.clamp(*_LOG_STD_BOUNDS if self.squashes else _CLIPPED_LOG_STD_BOUNDS)

    def _box_values(self, mean: Tensor, log_std: Tensor, noise: Tensor, columns: slice) -> Tensor:
        return self.bounded(mean + self._clamped(log_std).exp() * noise)

    def _best(self, logits: Tensor, masks: Tensor | None) -> Tensor:
        return self.categoricals.by_element(logits, masks).argmax(2).float()

    def _split(self, actions: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Split actions into their Box elements and their discrete elements."""
        if not (boxes := self.spec.continuous):
            return None, actions
        return (actions[:, :boxes], actions[:, boxes:]) if self.spec.choices else (actions, None)

    def _for_env(self, boxes: Tensor | None, choices: Tensor | None) -> Tensor:
        return _joined(None if boxes is None else self.from_unit(boxes), choices)

    def _for_critics(self, boxes: Tensor | None, choices: Tensor | None) -> Actions:
        if choices is None:
            return Actions(boxes, None, None)
        *others, last = (
            (choices[:, element, None] == torch.arange(size, device=choices.device).float()).float()
            for element, size in enumerate(self.spec.choices)
        )
        return Actions(boxes, torch.cat(others, 1) if others else None, last)


def _joined(boxes: Tensor | None, choices: Tensor | None) -> Tensor:
    if boxes is None or choices is None:
        return cast(Tensor, choices if boxes is None else boxes)
    return torch.cat([boxes, choices], 1)

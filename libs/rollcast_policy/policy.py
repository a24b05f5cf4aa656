"""The base of every policy: the torch module that acts, and whose weights the learner publishes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from rollcast_policy.networks.encoders import Encoder
from rollcast_policy.networks.factory import UserEncoder
from rollcast_policy.networks.heads import ActionHead, make_head
from rollcast_policy.networks.inputs import Inputs
from rollcast_policy.networks.items import Pointer
from rollcast_policy.networks.layers import Dense, hidden_layers
from rollcast_policy.networks.sequences import Observed, Past
from rollcast_policy.networks.trunks import Recurrent, RecurrentEncoder, Trunk
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.schema import EXTRAS, ungrouped
from rollcast_proto.spaces import Array, EnvSpec

Observations = Sequence[Tensor]
"""One tensor [B, ...] for each part of the observation, as the env gave it. Images are [B, C, H, W]."""

Remembering = TypeVar("Remembering", bound=Recurrent)


class Decision(NamedTuple):
    """What a policy answers for B observations. Training finds all but the state in the horizon."""

    actions: Tensor  # [B, action_width]: every Box element in the env's scale, then each discrete one's index
    log_probs: Tensor | None = None  # [B]
    values: Tensor | None = None  # [B]
    state: Tensor | None = None  # [B, state_size], for a recurrent policy
    extras: Mapping[str, Tensor] | None = None  # [B, ...] each, in any dtype

    def columns(self) -> dict[str, Tensor]:
        """By their names in a step's schema. A missing log-probability or value is 0."""
        actions = self.actions.float()
        log_probs, values = (
            actions.new_zeros(len(actions)) if own is None else own.float()
            for own in (self.log_probs, self.values)
        )
        return ungrouped({"actions": actions, "log_probs": log_probs, "values": values, EXTRAS: self.extras})


class Actor(NamedTuple):
    """What chooses a policy's actions, in a form that every built-in algorithm can take."""

    modules: dict[str, nn.Module]  # the `encoder`, the `hidden` layers, and any `memory`, `pointer` or `head`
    weight: Tensor | None = None  # of the last layer: a row for each Box element's mean, then for each option
    bias: Tensor | None = None  # a user's head has neither
    squashed: bool = False
    span: tuple[Tensor, Tensor] | None = None  # the centre and the reach that the means are in units of
    log_std: Tensor | None = None

    def tensors(self) -> dict[str, Tensor]:
        """They share the policy's memory."""
        last = {"weight": self.weight, "bias": self.bias}
        own = {name: tensor.detach() for name, tensor in last.items() if tensor is not None}
        return nn.ModuleDict(self.modules).state_dict() | own


class Policy(nn.Module, ABC):
    """Every method treats each row alone.

    `masks` is [B, options], true where an option is allowed, or None. `state` is [B, state_size], or None.
    """

    state_size = 0
    action_centre: Tensor
    action_reach: Tensor

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__()
        self.config = config
        self.spec = spec
        self.inputs = Inputs(config, spec)
        self.memories: list[Recurrent] = []
        self.noise_width = spec.continuous + sum(spec.choices)
        centre, reach = spec.action_span()
        self.register_buffer("action_centre", torch.tensor(centre), persistent=False)
        self.register_buffer("action_reach", torch.tensor(reach), persistent=False)

    @abstractmethod
    def greedy(self, observations: Observations, masks: Tensor | None, state: Tensor | None) -> Decision:
        """The best actions. Evaluation and the export use this."""

    def sample(
        self, observations: Observations, masks: Tensor | None, state: Tensor | None, noise: Tensor
    ) -> Decision:
        """Random actions, made from the `noise` of `draw_noise`."""
        return self.greedy(observations, masks, state)

    def explore(
        self, observations: Observations, masks: Tensor | None, state: Tensor | None, noise: Tensor
    ) -> Decision:
        """The actions that collect training data."""
        return self.sample(observations, masks, state, noise)

    def draw_noise(self, random: np.random.Generator, noise: Array) -> None:
        """Fill `noise` [B, noise_width]: normal for each Box element, then Gumbel for each option."""
        rows, width = noise.shape
        normal = self.spec.continuous if self.spec.choices else width
        if normal < width:
            noise[:, normal:] = random.gumbel(size=(rows, width - normal))
        if normal:
            noise[:, :normal] = random.standard_normal((rows, normal), np.float32)

    @property
    def has_usual_noise(self) -> bool:
        """Whether its noise is that of this class's `draw_noise`, whose zeros give the greedy action."""
        return type(self).draw_noise is Policy.draw_noise

    def normal_columns(self) -> list[int]:
        """The columns of the noise that are standard normal, to which `policy.noise_hold` applies."""
        return list(range(self.spec.continuous)) if self.has_usual_noise else []

    def value(self, observations: Observations, state: Tensor | None) -> Tensor:
        """[B], in the units trained on."""
        raise UsageError(f"{type(self).__name__} defines no `value`, so this agent has none.")

    def masked_value(self, observations: Observations, masks: Tensor | None, state: Tensor | None) -> Tensor:
        """`value`, where only the actions in `masks` are allowed. A state-value critic needs no masks."""
        return self.value(observations, state)

    def initialise(self) -> None:
        """Replace the layers' own first weights. It runs only before training, as it may be slow."""

    def actor_parts(self) -> Actor | None:
        """None, if another algorithm cannot take its actor."""
        return None

    def parts_to_fill(self) -> Actor | None:
        """Where another algorithm's actor goes. Nothing else of this policy then decides its actions."""
        return self.actor_parts()

    def make_encoder(
        self, critic: bool = False, remembers: bool = False
    ) -> Encoder | UserEncoder | RecurrentEncoder:
        """A new module from `self.inputs(observations)` to features [B, its `width`].

        It convolves images, or is the user's `policy.factory`. Only a `critic`'s sees `policy.critic_only`.
        One that `remembers` has the core of `policy.recurrent`, and in acting takes the inputs of `look`.
        """
        parts = self.spec.observation
        seen = [place for place, part in enumerate(parts) if critic or not self.config.policy.hides(part)]
        kind = UserEncoder if self.config.policy.factory else Encoder
        encoder, settings = kind(self.config, parts, self.inputs, seen), self.config.policy
        if not remembers or settings.recurrent == "none":
            return encoder
        return self._with_state(RecurrentEncoder(encoder, encoder.width, settings))

    def make_trunk(
        self,
        critic: bool = False,
        place: str = "before",
        hidden: Callable[[int], nn.Sequential] | None = None,
    ) -> Trunk:
        """A new encoder with hidden layers, and with any core `before` or `after` those.

        `policy.recurrent_place` overrides the `place`. `hidden` makes other layers for so many inputs.
        """
        settings = self.config.policy
        follows = settings.recurrent != "none" and (settings.recurrent_place or place) == "after"
        encoder = self.make_encoder(critic, remembers=not follows)
        layers = hidden(encoder.width) if hidden else self._hidden_layers(encoder.width, critic)
        trunk = Trunk(encoder, layers, _width(layers, encoder.width), settings if follows else None)
        return self._with_state(trunk) if follows else trunk

    def make_pointer(self, features: int) -> Pointer | None:
        """With `policy.points_at`, a new module that scores the items, given so many other features."""
        if self.config.policy.points_at is None:
            return None
        return Pointer(self.config.policy, self.spec.observation, features, self.spec.choices[0])

    def make_head(self, features: int) -> ActionHead | None:
        """With `policy.head`, a new one of the user's heads, for so many features."""
        return make_head(self.config.policy, features, self.spec)

    def make_layers(self, inputs: int, outputs: int, critic: bool = False) -> nn.Sequential:
        """New layers from [B, inputs] to [B, outputs], by `policy.hidden`, `activation` and `layer_norm`.

        Those of a `critic` follow `policy.critic_hidden`, if that is set.
        """
        layers = self._hidden_layers(inputs, critic)
        return layers.append(self.make_output(_width(layers, inputs), outputs))

    def make_output(self, inputs: int, outputs: int) -> Dense:
        """A new last layer, which keeps its precision under `learner.precision`."""
        return Dense(inputs, outputs)

    def look(self, observations: Observations, state: Tensor | None) -> tuple[Observed, Tensor | None]:
        """The inputs for its encoders, and the state of their cores after these observations."""
        if state is None:
            return self.inputs(observations), None
        inputs = self.inputs(Observed(observations, Past(state)))
        for memory in self.memories:
            memory.recall(inputs)
        return inputs, inputs.past.next_state()

    def _hidden_layers(self, inputs: int, critic: bool) -> nn.Sequential:
        settings = self.config.policy
        if critic and settings.critic_hidden:
            settings = settings.model_copy(update={"hidden": settings.critic_hidden, "activation": "relu"})
        return hidden_layers(settings, inputs, "relu")

    def _with_state(self, module: Remembering) -> Remembering:
        assert module.memory is not None
        module.offset = self.state_size
        self.state_size += module.memory.state_size
        self.memories.append(module)
        return module

    def from_unit(self, actions: Tensor) -> Tensor:
        """Box actions between -1 and 1, stretched to the env's bounds."""
        return self.action_centre + self.action_reach * actions

    def to_unit(self, actions: Tensor) -> Tensor:
        return (actions - self.action_centre) / self.action_reach.clamp(min=1e-30)


def _width(layers: nn.Sequential, inputs: int) -> int:
    return len(cast(Dense, layers[-1]).weight) if len(layers) else inputs

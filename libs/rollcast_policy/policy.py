"""The base class of every policy: the torch module that acts, and whose weights the learner publishes."""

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

RecurrentModule = TypeVar("RecurrentModule", bound=Recurrent)


class Decision(NamedTuple):
    """What a policy returns for B observations. Every field but `state` is stored in the horizon."""

    actions: Tensor
    """[B, action_width]: every Box element in the env's units, and then each discrete element's index."""
    log_probs: Tensor | None = None
    """[B]: the log-probability of each action. If it is None, the horizon holds zeros."""
    values: Tensor | None = None
    """[B]: the critic's value of each observation. If it is None, the horizon holds zeros."""
    state: Tensor | None = None
    """[B, state_size]: a recurrent policy's hidden state after this step."""
    extras: Mapping[str, Tensor] | None = None
    """Any other tensors [B, ...], with the same keys at every step. They reach `horizon.extras` and
    `batch.extras`."""

    def columns(self) -> dict[str, Tensor]:
        """Return the fields that are stored with a step, under their names in the step's schema."""
        actions = self.actions.float()
        log_probs, values = (
            actions.new_zeros(len(actions)) if own is None else own.float()
            for own in (self.log_probs, self.values)
        )
        return ungrouped({"actions": actions, "log_probs": log_probs, "values": values, EXTRAS: self.extras})


class Actor(NamedTuple):
    """The part of a policy that chooses actions, in a form that every built-in algorithm can load.

    `Policy.actor_parts` returns one, which lets `--init-from` move an actor to a different algorithm.
    """

    modules: dict[str, nn.Module]
    """The `encoder`, the `hidden` layers, and any `memory` (the recurrent core), `pointer` or `head`."""
    weight: Tensor | None = None
    """The last layer's weight, with a row for each Box element's mean and then for each discrete logit. It is
    None with a user's head."""
    bias: Tensor | None = None
    """The last layer's bias. It is None with a user's head."""
    squashed: bool = False
    """Whether Box actions are bounded by tanh, rather than clipped."""
    span: tuple[Tensor, Tensor] | None = None
    """The centre and the half-range that scale the means to the env's units, if they are scaled."""
    log_std: Tensor | None = None
    """The log standard deviation of each Box element, if it does not depend on the observation."""

    def tensors(self) -> dict[str, Tensor]:
        """Return the actor's tensors by name. They share memory with the policy's."""
        last = {"weight": self.weight, "bias": self.bias}
        own = {name: tensor.detach() for name, tensor in last.items() if tensor is not None}
        return nn.ModuleDict(self.modules).state_dict() | own


class Policy(nn.Module, ABC):
    """The base class of the torch module that maps observations to actions.

    Build the networks in `__init__`, and define `greedy`. Define `sample` too, or the policy will not
    explore. An algorithm creates its policy in `make_policy`, and the inference replicas run copies of it,
    which receive only its parameters and buffers. Each row of a result must depend on that row alone.

    The acting methods share these arguments:

    - `observations` has a tensor [B, ...] for each part of the observation space, not yet normalised.
    - `masks` is [B, discrete choices] and true where an action is allowed, or None if the env has no mask.
    - `state` is the hidden state [B, state_size], or None if `state_size` is 0.
    """

    state_size = 0
    """The width of the hidden state, which is zero at an episode's start. `make_encoder` and `make_trunk` add
    their cores to it. Set it yourself only for a state that you compute yourself."""
    action_centre: Tensor
    """The midpoint of each Box element's bounds, or 0 if a bound is infinite."""
    action_reach: Tensor
    """Half of the range of each Box element, or 1 if a bound is infinite."""

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        """Call this first in your own `__init__`."""
        super().__init__()
        self.config = config
        """The run's settings. During training, a scheduled hyperparameter has its current value."""
        self.spec = spec
        """The env's observation and action spaces."""
        self.inputs = Inputs(config, spec)
        """The module that preprocesses observations for an encoder. It normalises Boxes, scales images, and
        one-hot encodes discrete values. The learner updates its statistics."""
        self.memories: list[Recurrent] = []
        """The policy's modules that have a recurrent core."""
        self.noise_width = spec.continuous + sum(spec.choices)
        """The number of columns of `noise`. By default each Box element and discrete choice has one."""
        centre, reach = spec.action_span()
        self.register_buffer("action_centre", torch.tensor(centre), persistent=False)
        self.register_buffer("action_reach", torch.tensor(reach), persistent=False)

    @abstractmethod
    def greedy(self, observations: Observations, masks: Tensor | None, state: Tensor | None) -> Decision:
        """Return the best actions, deterministically. Evaluation and the export use this method."""

    def sample(
        self, observations: Observations, masks: Tensor | None, state: Tensor | None, noise: Tensor
    ) -> Decision:
        """Return sampled actions. By default, these are the greedy ones.

        Take all randomness from `noise` [B, noise_width], which `draw_noise` has filled. A policy that calls
        `torch.randn` instead still works, but is not compiled.
        """
        return self.greedy(observations, masks, state)

    def explore(
        self, observations: Observations, masks: Tensor | None, state: Tensor | None, noise: Tensor
    ) -> Decision:
        """Return the actions for training rollouts. Override it if they should differ from `sample`'s."""
        return self.sample(observations, masks, state, noise)

    def draw_noise(self, random: np.random.Generator, noise: Array) -> None:
        """Fill the array `noise` [B, noise_width] from `random`, in place.

        By default, each Box element gets standard normal noise, and then each discrete choice gets Gumbel
        noise, so that `(logits + noise).argmax(1)` is a sample.
        """
        rows, width = noise.shape
        normal = self.spec.continuous if self.spec.choices else width
        if normal < width:
            noise[:, normal:] = random.gumbel(size=(rows, width - normal))
        if normal:
            noise[:, :normal] = random.standard_normal((rows, normal), np.float32)

    @property
    def has_usual_noise(self) -> bool:
        """Whether `draw_noise` is the default one, for which zero noise gives the greedy action."""
        return type(self).draw_noise is Policy.draw_noise

    def normal_columns(self) -> list[int]:
        """Return the columns of the noise that are standard normal, which `policy.noise_hold` affects."""
        return list(range(self.spec.continuous)) if self.has_usual_noise else []

    def value(self, observations: Observations, state: Tensor | None) -> Tensor:
        """Return the critic's values [B], for `Agent.value`. Define it if your policy has a critic."""
        raise UsageError(f"{type(self).__name__} defines no `value`, so this agent has none.")

    def masked_value(self, observations: Observations, masks: Tensor | None, state: Tensor | None) -> Tensor:
        """Return `value` when only the actions in `masks` are allowed. Override it for a Q-function."""
        return self.value(observations, state)

    def initialise(self) -> None:
        """Initialise the weights, if the layers' own initialisation does not suit.

        It is called only before training, and not when weights will be loaded, so it may be slow.
        """

    def actor_parts(self) -> Actor | None:
        """Return the actor for `--init-from` to move to another algorithm, or None if that cannot work."""
        return None

    def parts_to_fill(self) -> Actor | None:
        """Return the `Actor` into which another algorithm's actor is copied, or None.

        After the copy, that actor alone must decide the greedy actions.
        """
        return self.actor_parts()

    def make_encoder(
        self, critic: bool = False, remembers: bool = False
    ) -> Encoder | UserEncoder | RecurrentEncoder:
        """Build a module that maps `self.inputs(observations)` to features [B, its `width`].

        The module is the built-in encoder, with a CNN for images, or the user's `policy.factory`. With
        `critic`, it also sees the parts in `policy.critic_only`. With `remembers`, it includes the core that
        `policy.recurrent` names, and when the policy acts it needs the inputs from `look`.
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
        """Build an encoder with hidden layers, and with the recurrent core if `policy.recurrent` is set.

        The module maps inputs to features [B, its `width`]. `place` puts the core `"before"` or `"after"` the
        hidden layers, unless `policy.recurrent_place` is set. `hidden` is an optional function that builds
        other hidden layers, given the width of their input.
        """
        settings = self.config.policy
        follows = settings.recurrent != "none" and (settings.recurrent_place or place) == "after"
        encoder = self.make_encoder(critic, remembers=not follows)
        layers = hidden(encoder.width) if hidden else self._hidden_layers(encoder.width, critic)
        trunk = Trunk(encoder, layers, _width(layers, encoder.width), settings if follows else None)
        return self._with_state(trunk) if follows else trunk

    def make_pointer(self, features: int) -> Pointer | None:
        """Build the module that scores the items of `policy.points_at`, or return None if that is unset.

        `features` is the width of the features that the scores are conditioned on.
        """
        if self.config.policy.points_at is None:
            return None
        return Pointer(self.config.policy, self.spec.observation, features, self.spec.choices[0])

    def make_head(self, features: int) -> ActionHead | None:
        """Build the `ActionHead` of `policy.head` for `features` inputs, or return None if that is unset."""
        return make_head(self.config.policy, features, self.spec)

    def make_layers(self, inputs: int, outputs: int, critic: bool = False) -> nn.Sequential:
        """Build an MLP from [B, inputs] to [B, outputs], with a linear last layer.

        It follows `policy.hidden`, `policy.activation` and `policy.layer_norm`. With `critic`, it has ReLU
        layers of the widths in `policy.critic_hidden`, if that is set.
        """
        layers = self._hidden_layers(inputs, critic)
        return layers.append(self.make_output(_width(layers, inputs), outputs))

    def make_output(self, inputs: int, outputs: int) -> Dense:
        """Build a linear output layer, which stays in float32 whatever `learner.precision` is."""
        return Dense(inputs, outputs)

    def look(self, observations: Observations, state: Tensor | None) -> tuple[Observed, Tensor | None]:
        """Preprocess observations, and advance every recurrent core by one step.

        Returns the inputs for the encoders, and the next hidden state, which belongs in the `Decision`.
        """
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

    def _with_state(self, module: RecurrentModule) -> RecurrentModule:
        assert module.memory is not None
        module.offset = self.state_size
        self.state_size += module.memory.state_size
        self.memories.append(module)
        return module

    def from_unit(self, actions: Tensor) -> Tensor:
        """Scale Box actions from [-1, 1] to the env's bounds."""
        return self.action_centre + self.action_reach * actions

    def to_unit(self, actions: Tensor) -> Tensor:
        """Scale Box actions from the env's bounds to [-1, 1]."""
        return (actions - self.action_centre) / self.action_reach.clamp(min=1e-30)


def _width(layers: nn.Sequential, inputs: int) -> int:
    return len(cast(Dense, layers[-1]).weight) if len(layers) else inputs

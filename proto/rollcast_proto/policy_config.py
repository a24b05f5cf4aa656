"""The `policy` table of the config, and how it treats each part of an observation."""

# ruff: noqa: RUF012  (pydantic copies mutable defaults)

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from rollcast_proto.config_types import Count, Listed, Positive, Table, Whole
from rollcast_proto.spaces import Part

MAX_ONE_HOT_WIDTH = 1024
MIN_EMBEDDED_CHOICES = 32
EMBEDDING_WIDTH = 32

NETWORK_CODE = ("factory", "recurrent", "head")
"""The keys of `policy` that may name a user's code."""

Activation = Literal["tanh", "relu", "leaky_relu", "elu", "silu", "gelu"]


def _core(name: str) -> str:
    if name not in ("none", "lstm", "gru", "long") and ":" not in name:
        raise ValueError("it must be none, lstm, gru, long, or your own RecurrentCore as file.py:Class")
    return name


class PolicyConfig(Table):
    hidden: Annotated[list[Count], Listed] = [64, 64]
    """The widths of the hidden layers."""
    critic_hidden: Annotated[list[Count], Listed] = []
    """Different widths for a critic that shares no layer with the actor. An off-policy critic then uses
    ReLU."""
    activation: Activation | None = None
    """The hidden layers' activation: `tanh`, `relu`, `leaky_relu`, `elu`, `silu` or `gelu`. If unset, it is
    `relu`, except in PPO without images. That uses `tanh`, or with `robust_scaling` `elu` in the actor and
    `relu` in the critic."""
    layer_norm: bool = False
    """Apply layer normalisation before each hidden layer's activation."""
    critic_only: Annotated[list[str], Listed] = []
    """Privileged observation keys, which only the critic sees and the export does not need. For a vector env,
    the default is `critic` and the keys that begin with `privileged`."""
    recurrent: Annotated[str, AfterValidator(_core)] = "none"
    """The recurrent network: `none`, `lstm`, `gru`, `long` for long delays, or your own `RecurrentCore` as
    `file.py:Class`."""
    recurrent_size: Count = 64
    """The hidden size of the recurrent core."""
    recurrent_place: Literal["before", "after"] | None = None
    """Whether the recurrent core comes `before` or `after` the hidden layers. If unset, it follows
    `--init-from`, or else [the algorithm](built-in.md#networks)."""
    head: str | None = None
    """Your own `ActionHead`, as `file.py:Class` or `module:Class`."""
    initial_std: Positive = 1.0
    """The initial standard deviation of PPO's Gaussian policy."""
    squash: bool | None = None
    """Bound Box actions with tanh instead of clipping them. If unset, SAC does and PPO does not."""
    full_gain_inputs: Whole = 0
    """With more inputs than this, the initial weights of PPO's first layer shrink by the square root of the
    ratio, so that input noise does not swamp the layer. 0 means never."""
    noise_hold: Count = 1
    """The longest time for which exploration noise on Box actions stays correlated, in steps."""
    normalize_obs: bool = True
    """Standardise Box observations, other than images, by their running mean and standard deviation."""
    clip_obs: Positive = 10.0
    """Without `robust_scaling`, standardised observations are clipped to this magnitude."""
    normalize_pixels: bool = False
    """With `normalize_obs`, also standardise each pixel of an image."""
    robust_scaling: bool = False
    """[Scale observations and values](built-in.md#robust-scaling) in a way that tolerates any units,
    diverging states and rare large rewards."""
    scale_actions: bool = True
    """Rescale PPO's actions from ±1 to a Box's finite bounds."""
    convolve_floats: bool = True
    """Use a CNN for a Box of any range that has an image's shape, such as a depth map."""
    convolve_tables: bool = False
    """Use a CNN for every Box from 0 to 1 with sides of 16 or more, even one that is shaped like a table."""
    picture_features: Whole = 0
    """If above 0, images of 36 pixels or more get the Nature CNN and a ReLU layer of this width, as in
    Stable-Baselines3."""
    embed_choices: bool = True
    """Embed a discrete observation in 32 features per element, if its one-hot encoding would be wider than
    1,024 and than 32 per element."""
    points_at: str | None = None
    """The key of a Sequence or Graph among whose items or nodes the Discrete action chooses."""
    item_width: Annotated[Count, Field(le=8192)] = 32
    """The number of features for each item, node and edge, and for a text."""
    item_layers: Annotated[Whole, Field(le=64)] = 1
    """The number of rounds of message passing between items or nodes."""
    attention_heads: Whole = 0
    """The number of self-attention heads over a set's items. 0 means pooling instead."""
    central_critic: bool = False
    """In a game, the critic also sees `env.state()`, or failing that every agent's observation."""
    factory: str | None = None
    """The function that builds your own encoder, as `module:function` or `file.py:function`."""
    raw_inputs: bool | Annotated[list[str], Listed] = False
    """Observation keys that reach your encoder unprocessed, with integers as int64. True means all."""
    compile: bool = True
    """Use [compiled steps](architecture.md#compiled-steps). If false, plain torch acts and trains."""

    @property
    def own_code(self) -> dict[str, str]:
        """The user's own parts of the network, by config key."""
        return {key: name for key in NETWORK_CODE if ":" in (name := getattr(self, key) or "")}

    @property
    def standard_pixels(self) -> bool:
        return self.normalize_obs and self.normalize_pixels

    def convolves(self, part: Part) -> bool:
        """Whether the built-in encoder treats this part as an image."""
        if part.kind == "image" and (part.high[0] != 1 or self.convolve_tables):
            return True
        return self.convolve_floats and part.image_shape is not None

    def embeds(self, part: Part) -> bool:
        many = sum(part.sizes) > max(MAX_ONE_HOT_WIDTH, MIN_EMBEDDED_CHOICES * part.size)
        return part.kind == "choice" and many and self.embed_choices and not self.factory

    def leaves_raw(self, part: Part) -> bool:
        keys = self.raw_inputs
        return keys if isinstance(keys, bool) else any(part.is_under(key) for key in keys)

    def input_width(self, part: Part) -> int:
        """Roughly how many first-layer inputs one frame of this part costs."""
        if part.padded:
            return part.shape[0] * (1 if part.kind == "text" else self.item_width)
        if self.embeds(part) or self.leaves_raw(part):
            return part.size * (EMBEDDING_WIDTH if self.embeds(part) else 1)
        return sum(part.sizes) or part.size

    def hides(self, part: Part) -> bool:
        """Whether this part of the observation is kept from the actor."""
        return part.central or any(part.is_under(key) for key in self.critic_only)

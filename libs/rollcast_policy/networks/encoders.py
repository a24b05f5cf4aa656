"""The built-in encoder, which encodes each part of an observation and concatenates the features."""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from rollcast_policy.networks.inputs import Inputs
from rollcast_policy.networks.items import Embeddings, ItemEncoder, TextEncoder, pooled
from rollcast_policy.networks.layers import Dense
from rollcast_proto.config import EMBEDDING_WIDTH, Config
from rollcast_proto.spaces import Part, image_layout


class _Convolutions(nn.Module):
    """The Nature CNN (Mnih et al. 2015), or three 3×3 layers for images that are too small for it."""

    def __init__(self, shape: tuple[int, ...], features: int) -> None:
        """`features` is `policy.picture_features`."""
        super().__init__()
        channels, height, width = shape
        large = min(height, width) >= (36 if features else 64)
        self.layers = nn.ModuleList()
        for outputs, kernel, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if large else [(32, 3, 2)] * 3:
            self.layers.append(nn.Conv2d(channels, outputs, kernel, stride))
            channels, height, width = outputs, (height - kernel) // stride + 1, (width - kernel) // stride + 1
        self.layers.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.dense = Dense(channels * height * width, features, "relu") if features else None
        self.width = features or channels * height * width

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x).relu_()
        x = x.permute(0, 2, 3, 1).flatten(1)
        return x if self.dense is None else cast(Tensor, self.dense(x))


class _FloatConvolutions(_Convolutions):
    """A CNN for a float Box that is shaped like an image. Its input is normalised, in the env's layout."""

    def __init__(self, part: Part, frames: int, features: int) -> None:
        layout = image_layout(part.shape)
        assert part.image_shape and layout
        channels, height, width = part.image_shape
        super().__init__((frames * channels, height, width), features)
        self._stack = (frames, *part.shape)
        self._channels_last = layout[2]
        self._shape = (frames * channels, height, width)

    def forward(self, x: Tensor) -> Tensor:
        if self._channels_last:
            x = x.reshape(-1, *self._stack).movedim(-1, -3)
        return super().forward(x.reshape(-1, *self._shape).contiguous(memory_format=torch.channels_last))


class _Embedded(Embeddings):
    def __init__(self, part: Part, frames: int) -> None:
        super().__init__(part.sizes * frames, EMBEDDING_WIDTH, len(set(part.sizes)) == 1, deviation=0.3)
        self.width = part.size * frames * EMBEDDING_WIDTH

    def forward(self, choices: Tensor) -> Tensor:
        return super().forward(choices).flatten(1)


def _encoder_for(config: Config, part: Part) -> nn.Module:
    settings, frames = config.policy, config.env.frame_stack
    if part.kind == "text":
        return TextEncoder(part, settings.item_width)
    if settings.embeds(part):
        return _Embedded(part, frames)
    if not settings.convolves(part):
        return nn.Flatten()
    if part.kind == "image":
        return _Convolutions(part.stacked_shape(frames), settings.picture_features)
    return _FloatConvolutions(part, frames, settings.picture_features)


class Encoder(nn.Module):
    """Maps the parts to features [B, width]. Each item of a set is encoded together with the other parts."""

    def __init__(self, config: Config, parts: Sequence[Part], inputs: Inputs, seen: Sequence[int]) -> None:
        """`seen` holds the indices of the parts to encode."""
        super().__init__()
        self._seen = [place for place in seen if parts[place].kind != "items"]
        self.parts = nn.ModuleList(_encoder_for(config, parts[place]) for place in self._seen)
        self.width = sum(
            getattr(encode, "width", math.prod(inputs.shapes[place]))
            for encode, place in zip(self.parts, self._seen, strict=True)
        )
        sets = [place for place in seen if parts[place].kind == "items" and not parts[place].is_edges]
        self.sets = nn.ModuleList(ItemEncoder(config.policy, parts, place, self.width) for place in sets)
        self.width += len(sets) * (2 * config.policy.item_width + 1)
        alone = len(seen) == len(self._seen) == len(inputs.shapes[seen[0]]) == 1
        self._already_flat = alone and isinstance(self.parts[0], nn.Flatten)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        if self._already_flat:
            return inputs[self._seen[0]]
        features = [encode(inputs[place]) for encode, place in zip(self.parts, self._seen, strict=True)]
        features = [_joined(features)] if features else []
        context = features[0] if features else None
        return _joined([*features, *(pooled(*encode(inputs, context)) for encode in self.sets)])


def _joined(features: list[Tensor]) -> Tensor:
    return features[0] if len(features) == 1 else torch.cat(features, 1)

"""From observations on the wire to one row of features, with a fitting encoder for each part."""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from rollcast_policy.networks.layers import Dense
from rollcast_policy.networks.normaliser import LOST, Normaliser
from rollcast_policy.networks.recurrent import History
from rollcast_proto.config import Config
from rollcast_proto.spaces import EnvSpec, Part, image_layout

PIXEL_CLIP = 5.0


def _float_image(x: Tensor) -> Tensor:
    # Transposed while still bytes: convolutions are fastest with the channels last.
    return x.contiguous(memory_format=torch.channels_last).to(torch.float32, copy=True)


class _Pixels(nn.Module):
    def __init__(self, part: Part) -> None:
        super().__init__()
        self._scale = 1 / (part.high[0] or 1.0)

    def forward(self, x: Tensor) -> Tensor:
        return _float_image(x).mul_(self._scale)


class StandardPixels(Normaliser):
    """Each pixel by its own statistics, so a still background is 0 and a small moving thing is large."""

    def __init__(self, part: Part, shape: tuple[int, ...]) -> None:
        super().__init__(shape)
        self.mean = _float_image(self.mean[None])[0]
        self.deviation = _float_image(self.deviation[None])[0] * (part.high[0] or 1.0)

    def forward(self, x: Tensor) -> Tensor:
        return _float_image(x).sub_(self.mean).div_(self.deviation).clamp_(-PIXEL_CLIP, PIXEL_CLIP)


class _OneHot(nn.Module):
    element: Tensor
    option: Tensor

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("element", torch.from_numpy(np.repeat(np.arange(len(sizes)), sizes)), False)
        self.register_buffer("option", torch.cat([torch.arange(size) for size in sizes]), False)

    def forward(self, x: Tensor) -> Tensor:
        return (x.index_select(1, self.element) == self.option).float()


class _Float(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.float()


class Inputs(nn.Module):
    """Makes every part a float tensor: Boxes and images scaled or standardised, choices one-hot."""

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__()
        frames = config.env.frame_stack
        self.parts = nn.ModuleList()
        self.shapes = []
        for part in spec.observation:
            shape = part.stacked_shape(frames)
            if part.kind == "image" and config.policy.standard_pixels:
                self.parts.append(StandardPixels(part, shape))
            elif part.kind == "image":
                self.parts.append(_Pixels(part))
            elif part.kind == "choice":
                self.parts.append(_OneHot(part.sizes * frames))
                shape = (sum(part.sizes) * frames,)
            elif part.kind == "vector" and config.policy.normalize_obs:
                self.parts.append(Normaliser(shape, config.policy.robust_scaling, config.policy.clip_obs))
            else:
                self.parts.append(_Float())
            self.shapes.append(shape)
        self.can_run_away = any(getattr(part, "runs_away", None) is not None for part in self.parts)

    def forward(self, observations: Sequence[Any]) -> list[Any]:
        if isinstance(observations[-1], History):
            return [*self(observations[:-1]), observations[-1].as_inputs(self, observations[0].device)]
        return [convert(x) for convert, x in zip(self.parts, observations, strict=True)]

    def relevance(self, inputs: Sequence[Tensor]) -> Tensor:
        """[B], from what `forward` gave: 1, or less by about the square of how far a state has run away.

        The errors there would drown those of the states that can still be saved. A weight that follows from
        the state alone leaves the best action in each state as it is.
        """
        beyond = inputs[0].new_zeros(len(inputs[0]))
        for part, x in zip(self.parts, inputs, strict=False):
            if isinstance(part, Normaliser) and part.runs_away is not None:
                beyond = torch.maximum(beyond, (x.detach().abs() * part.runs_away).flatten(1).amax(1) - LOST)
        return (-2 * beyond).exp()


class _Convolutions(nn.Module):
    """The Nature CNN (Mnih et al. 2015), or three small layers for images that it would shrink away."""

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
    """For a Box that is an image by its shape alone. It comes standardised, in the env's own layout."""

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


class Encoder(nn.Module):
    """Convolves each image, and joins the results with the other parts into [B, width]."""

    def __init__(
        self, config: Config, parts: Sequence[Part], shapes: Sequence[tuple[int, ...]], seen: Sequence[int]
    ) -> None:
        """`seen` are the places of the parts that it reads."""
        super().__init__()
        self.parts = nn.ModuleList()
        self.width = 0
        self._seen = seen
        for place in seen:
            part, shape = parts[place], shapes[place]
            encode: nn.Module = nn.Flatten()
            if config.policy.convolves(part):
                frames, features = config.env.frame_stack, config.policy.picture_features
                encode = (
                    _Convolutions(shape, features)
                    if part.kind == "image"
                    else _FloatConvolutions(part, frames, features)
                )
            self.parts.append(encode)
            self.width += encode.width if isinstance(encode, _Convolutions) else math.prod(shape)
        self._already_flat = len(seen) == len(shapes[seen[0]]) == 1

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        if self._already_flat:
            return inputs[self._seen[0]]
        features = [encode(inputs[place]) for encode, place in zip(self.parts, self._seen, strict=True)]
        return cast(Tensor, features[0] if len(features) == 1 else torch.cat(features, 1))

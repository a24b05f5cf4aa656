"""Preprocessing: from observations as they are sent to the tensors that encoders read."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollcast_policy.networks.normaliser import UNRECOVERABLE, Normaliser
from rollcast_policy.networks.sequences import History, Observed
from rollcast_proto.config import Config
from rollcast_proto.spaces import Array, EnvSpec, Part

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
    """Standardises each pixel separately, so a static background is 0 and a moving object stands out."""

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


class _Long(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.long()


class _Raw(nn.Module):
    """Restores the env's own values and layout, for `policy.raw_inputs`."""

    starts: Tensor

    def __init__(self, part: Part, frames: int) -> None:
        super().__init__()
        self._part = part
        self.shape = part.shape if frames == 1 else (frames, *part.shape)
        self.register_buffer("starts", torch.tensor(part.starts * frames, dtype=torch.int64), False)

    def forward(self, x: Tensor) -> Tensor:
        part = self._part
        if part.kind == "choice":
            x = x + self.starts
        if part.channels_last:
            x = x.reshape(-1, *self.shape[:-3], part.shape[-1], *part.shape[-3:-1]).movedim(-3, -1)
        x = x.reshape(-1, *self.shape)
        return x if part.kind == "image" or "float" in part.dtype else x.long()


class ItemNormaliser(Normaliser):
    """Standardises each numeric column over all items, whatever their position. Padding stays 0."""

    def __init__(self, columns: slice, robust: bool, clip: float, wide: bool) -> None:
        super().__init__((columns.stop - columns.start,), robust, clip, wide)
        self.runs_away = None
        self._columns = columns

    def forward(self, x: Tensor) -> Tensor:
        own = self._columns
        standard = super().forward(x[..., own])
        x = x.float()
        standard = standard * x[..., :1]
        choices = [x[..., own.stop :]] if own.stop < x.shape[-1] else []
        return torch.cat([x[..., : own.start], standard, *choices], -1)

    def counted(self, frames: Array, ages: Array | None) -> tuple[Array, Array | None]:
        return frames[frames[..., 0] > 0][:, self._columns], None


def number_columns(part: Part) -> slice:
    """The columns of an item that hold continuous fields."""
    first = 1 + 2 * part.is_edges
    return slice(first, first + sum(field.size for field in part.fields if field.kind != "choice"))


class Inputs(nn.Module):
    """Scales or standardises Boxes and images, and one-hot encodes discrete values that are not embedded."""

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__()
        frames, settings = config.env.frame_stack, config.policy
        self.parts = nn.ModuleList()
        self.shapes = []
        for part in spec.observation:
            shape = part.stacked_shape(frames)
            scaling = settings.robust_scaling, settings.clip_obs, part.wide
            if settings.leaves_raw(part) and not part.central:
                self.parts.append(raw := _Raw(part, frames))
                shape = raw.shape
            elif part.kind == "text" or settings.embeds(part):
                self.parts.append(_Long())
            elif (
                part.kind == "items"
                and settings.normalize_obs
                and (own := number_columns(part)).stop > own.start
            ):
                self.parts.append(ItemNormaliser(own, *scaling))
            elif part.kind == "image" and settings.standard_pixels:
                self.parts.append(StandardPixels(part, shape))
            elif part.kind == "image":
                self.parts.append(_Pixels(part))
            elif part.kind == "choice":
                self.parts.append(_OneHot(part.sizes * frames))
                shape = (sum(part.sizes) * frames,)
            elif part.kind == "vector" and settings.normalize_obs:
                self.parts.append(Normaliser(shape, *scaling))
            else:
                self.parts.append(_Float())
            self.shapes.append(shape)
        self.can_run_away = any(getattr(part, "runs_away", None) is not None for part in self.parts)

    def forward(self, observations: Sequence[Any]) -> Observed:
        if isinstance(past := getattr(observations, "past", None), History):
            past = past.as_past(self, observations[0].device)
        scaled = [convert(x) for convert, x in zip(self.parts, observations, strict=True)]
        return Observed(scaled, past, raw=observations)

    def relevance(self, inputs: Sequence[Tensor]) -> Tensor:
        """Loss weights [B] for the outputs of `forward`: 1, or about 1 / distance² in a diverged state.

        The errors in diverged states would swamp those in recoverable ones. A weight that depends only on the
        state does not change the best action in any state.
        """
        beyond = inputs[0].new_zeros(len(inputs[0]), dtype=torch.float32)
        for part, x in zip(self.parts, inputs, strict=True):
            if isinstance(part, Normaliser) and part.runs_away is not None:
                farthest = (x.detach().abs() * part.runs_away).flatten(1).amax(1)
                beyond = torch.maximum(beyond, farthest - UNRECOVERABLE)
        return (-2 * beyond).exp()


def made_up(part: Part, rows: int, frames: int, random: np.random.Generator) -> Array:
    """A dummy part for `rows` observations, in wire format, whose values are valid for any network."""
    uniform = random.random((rows, *part.stacked_shape(frames)))
    if part.padded:
        present = np.arange(part.shape[0]) < 1 + np.arange(rows)[:, None] % 3
        if part.kind == "text":
            return (present * (97 + 26 * uniform)).astype(np.uint8)
        table = np.zeros(uniform.shape, part.wire_dtype)
        table[..., 0], table[..., number_columns(part)] = 1, uniform[..., number_columns(part)].round(1)
        return table * present[..., None]
    if part.kind == "vector" and "int" in part.dtype:  # it may hold ids, of which there may be few
        return uniform.round().astype(part.wire_dtype)
    return (uniform * (1 if part.discrete else 9)).astype(part.wire_dtype)

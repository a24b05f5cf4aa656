"""Trimming the padding that no row of a batch uses from sets, graphs and text, in a learner on a CPU.

Acting keeps a fixed shape, since a row's bits must not depend on the other rows. So does a CUDA graph.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from rollcast_proto.spaces import Array, Part

Extents = Mapping[tuple[int, ...], int]
"""The trimmed lengths that a compiled loss uses, by the shape of one observation's padded part."""


@dataclass
class Trimming:
    extents: Extents
    fixed: bool  # use the extents whatever the data, since a recording needs fixed shapes
    outgrown: bool = False  # the loss has added items beyond the extents


_trimming: ContextVar[Trimming | None] = ContextVar("trimming", default=None)


def trimmed(padded: Tensor, present: Tensor, training: bool) -> Tensor:
    """Drop the unused end of axis 1. `present` [B, positions] is 0 for padding, and may have gaps."""
    if not training or padded.device.type != "cpu":
        return padded
    trimming = _trimming.get() or Trimming({}, fixed=False)
    extent = trimming.extents.get(tuple(padded.shape[1:]))
    if extent is None or not trimming.fixed:
        used = _places_used(present.detach().bool().numpy())
        trimming.outgrown |= extent is not None and used > extent
        return padded[:, :used]
    if extent == padded.shape[1]:
        return padded
    # If the loss has added items, this index is out of range, and the step falls back to torch.
    beyond = (present[:, extent:].float().abs().sum() > 0).long().view(1)
    return padded[None, :, :extent].index_select(0, beyond)[0]


def extents_of(arrays: Iterable[Any], parts: Sequence[Part]) -> Extents:
    """Find the lengths in use in these padded `parts`, rounded up so that few shapes are compiled."""
    extents: dict[tuple[int, ...], int] = {}
    for array in (array for array in arrays if isinstance(array, np.ndarray)):
        for part in parts:
            if array.ndim > len(shape := part.wire_shape) and array.shape[-len(shape) :] == shape:
                present = array if part.kind == "text" else array[..., 0]
                used = _places_used(present.reshape(-1, shape[0]))
                step = 1 << max(1, used.bit_length() - 2)
                extents[shape] = max(extents.get(shape, 0), min(shape[0], used + -used % step))
    return extents


@contextlib.contextmanager
def trimming_to(extents: Extents, fixed: bool = True) -> Iterator[Trimming]:
    token = _trimming.set(trimming := Trimming(extents, fixed))
    try:
        yield trimming
    finally:
        _trimming.reset(token)


def _places_used(present: Array) -> int:
    """The length up to the last position that any row of `present` [B, positions] uses, at least 1."""
    return int(np.flatnonzero(present.any(0)).max(initial=0)) + 1

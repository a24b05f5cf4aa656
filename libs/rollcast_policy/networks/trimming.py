"""In a learner on a CPU, sets, graphs and texts are cut down to the places that some row of a batch uses.

Acting keeps one shape, since a row's bits must not depend on the others, and so does a GPU's graph.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from torch import Tensor

from rollcast_proto.spaces import Part

Extents = Mapping[tuple[int, ...], int]
"""By the shape of one observation's padded part, how many places a compiled loss keeps."""

_extents: ContextVar[Extents | None] = ContextVar("extents", default=None)


def trimmed(padded: Tensor, present: Tensor, training: bool) -> Tensor:
    """`present` is [B, places], and not 0 where there is something."""
    if not training or padded.device.type != "cpu":
        return padded
    if (extent := (_extents.get() or {}).get(tuple(padded.shape[1:]))) is None:
        return padded[:, : max(1, int(present.count_nonzero(1).max()))]
    if extent == padded.shape[1]:
        return padded
    # If the loss has added items of its own, this index is out of range, and so torch takes over.
    beyond = (present[:, extent:].float().abs().sum() > 0).long().view(1)
    return padded[None, :, :extent].index_select(0, beyond)[0]


def extents_of(arrays: Iterable[Any], parts: Sequence[Part]) -> Extents:
    """For the arrays that are shaped like these padded parts. They are rounded up, so that few occur."""
    extents: dict[tuple[int, ...], int] = {}
    for array in (array for array in arrays if isinstance(array, np.ndarray)):
        for part in parts:
            if array.ndim > len(shape := part.wire_shape) and array.shape[-len(shape) :] == shape:
                present = array if part.kind == "text" else array[..., 0]
                used = int(np.flatnonzero(present.reshape(-1, shape[0]).any(0)).max(initial=0)) + 1
                step = 1 << max(1, used.bit_length() - 2)
                extents[shape] = max(extents.get(shape, 0), min(shape[0], used + -used % step))
    return extents


@contextlib.contextmanager
def trimming_to(extents: Extents) -> Iterator[None]:
    """For a recording, which cannot look at values."""
    token = _extents.set(extents)
    try:
        yield
    finally:
        _extents.reset(token)

"""A copy on the GPU of a replay buffer's frames, so that a batch of them costs only its index to send."""

from collections.abc import Sequence

import numpy as np
import structlog
import torch
from torch import Tensor

from rollcast_learner.data.horizon import stack_frames
from rollcast_policy.transfers import on_device
from rollcast_proto.spaces import Array
from rollcast_runtime.machine import size_text

log = structlog.get_logger()

_MEMORY_SHARE = 0.5
_COPY_BYTES = 1 << 26


class GpuFrames:
    """Where the frames do not fit, each batch's are gathered on the CPU and sent. No bit depends on that."""

    def __init__(self, rings: Sequence[Array], device: torch.device) -> None:
        self._device = device
        self.follow(rings)

    def follow(self, rings: Sequence[Array]) -> None:
        """Make room for these, one for each part of the observation. `refresh` fills it."""
        self._rings = rings
        self._copies: list[Tensor] = []
        torch.cuda.empty_cache()
        size, (free, _) = sum(ring.nbytes for ring in rings), torch.cuda.mem_get_info(self._device)
        if size > _MEMORY_SHARE * free:
            log.info("the replay buffer stays off the GPU", needs=size_text(size), free=size_text(free))
            return
        self._copies = [
            torch.zeros(ring.shape, dtype=getattr(torch, ring.dtype.name), device=self._device)
            for ring in rings
        ]

    def refresh(self, places: Array) -> None:
        """Copy the frames that lie at these places in the rings."""
        for ring, copy in zip(self._rings, self._copies, strict=False):
            for some in np.array_split(places, 1 + len(places) * ring[0].nbytes // _COPY_BYTES):
                copy.index_copy_(0, *on_device([some, ring[some]], self._device))

    def observations(self, places: list[Array]) -> list[list[Tensor]]:
        """For each array [B, K] of places, the parts of those observations."""
        if self._copies:
            indexes = on_device(places, self._device)
            return [[stack_frames(copy, index) for copy in self._copies] for index in indexes]
        return [on_device([stack_frames(ring, own) for ring in self._rings], self._device) for own in places]

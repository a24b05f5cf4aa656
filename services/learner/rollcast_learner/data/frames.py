"""A replay buffer's observation frames, which are numbered from the run's start and kept in a ring buffer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import structlog
import torch
from torch import Tensor

from rollcast_learner.data.horizon import stack_frames
from rollcast_policy.cuda import on_device
from rollcast_proto.spaces import Array, EnvSpec
from rollcast_runtime.machine import size_text

log = structlog.get_logger()

_GPU_SHARE = 0.5
_COPY_BYTES = 1 << 26


class Frames:
    def __init__(self, spec: EnvSpec, room: int, device: torch.device | None) -> None:
        """If `device` is a GPU, batches of observations are gathered there."""
        self.written = 0
        self._room = room
        self._rings = [np.zeros((room, *part.wire_shape), part.wire_dtype) for part in spec.observation]
        self._gpu = GpuFrames(self._rings, device) if device and device.type == "cuda" else None
        self.names = ["frame_numbers", *(f"frames{part}" for part in range(len(self._rings)))]

    def hold(self, frames: list[Array], device: torch.device) -> None:
        """Use these arrays as full ring buffers, without copying them."""
        self._rings = frames
        self.written = self._room = len(frames[0])
        if device.type == "cuda":
            self._gpu = GpuFrames(frames, device)
            self._gpu.refresh(np.arange(self.written))

    def of_part(self, part: int, numbers: Array) -> Array:
        return self._rings[part].take(numbers % self._room, 0)

    def observations(self, *stacks: Array) -> list[list[Any]]:
        """For each array [B, K] of frame numbers, return the parts of those stacked observations."""
        places = [numbers % self._room for numbers in stacks]
        if self._gpu:
            return self._gpu.observations(places)
        return [[stack_frames(ring, own) for ring in self._rings] for own in places]

    def export(self, numbers: Array) -> dict[str, Array]:
        parts = [self.of_part(part, numbers) for part in range(len(self._rings))]
        return dict(zip(self.names, [numbers, *parts], strict=True))

    def load(self, chunk: Mapping[str, Array], oldest: int) -> None:
        """Add frames from `export`, and grow if that is needed to keep every frame from `oldest` on."""
        numbers, *parts = (chunk[name] for name in self.names)
        end = max(self.written, int(numbers.max(initial=0)) + 1)
        if end - oldest > self._room:
            self._grow((end - oldest) * 5 // 4, np.arange(oldest, self.written))
        for ring, frames in zip(self._rings, parts, strict=True):
            ring[numbers % self._room, : frames.shape[1]] = frames  # older frames may have less padding
        if self._gpu:
            self._gpu.refresh(numbers % self._room)
        self.written = end

    def _grow(self, room: int, kept: Array) -> None:
        def grown(ring: Array) -> Array:
            larger = np.zeros((room, *ring.shape[1:]), ring.dtype)
            for numbers in np.array_split(kept, 64):  # so that there is never a third copy
                larger[numbers % room] = ring[numbers % len(ring)]
            return larger

        self._rings = [grown(ring) for ring in self._rings]
        self._room = room
        if self._gpu:
            self._gpu.allocate(self._rings)
            self._gpu.refresh(kept % room)


class GpuFrames:
    """A copy of the frames on the GPU, so that only a batch's indices need to be uploaded.

    If the frames do not fit, each batch is gathered on the CPU and uploaded, with the same result.
    """

    def __init__(self, rings: Sequence[Array], device: torch.device) -> None:
        self._device = device
        self.allocate(rings)

    def allocate(self, rings: Sequence[Array]) -> None:
        """Allocate a copy of each part's ring buffer, for `refresh` to fill."""
        self._rings = rings
        self._copies: list[Tensor] = []
        torch.cuda.empty_cache()
        size, (free, _) = sum(ring.nbytes for ring in rings), torch.cuda.mem_get_info(self._device)
        if size > _GPU_SHARE * free:
            log.info("the replay buffer stays off the GPU", needs=size_text(size), free=size_text(free))
            return
        self._copies = [
            torch.zeros(ring.shape, dtype=getattr(torch, ring.dtype.name), device=self._device)
            for ring in rings
        ]

    def refresh(self, places: Array) -> None:
        """Upload the frames at these positions in the ring buffers."""
        for ring, copy in zip(self._rings, self._copies, strict=False):
            for some in np.array_split(places, 1 + len(places) * ring[0].nbytes // _COPY_BYTES):
                copy.index_copy_(0, *on_device([some, ring[some]], self._device))

    def observations(self, places: list[Array]) -> list[list[Tensor]]:
        """For each array [B, K] of positions, return the parts of those stacked observations."""
        if self._copies:
            indexes = on_device(places, self._device)
            return [[stack_frames(copy, index) for copy in self._copies] for index in indexes]
        return [on_device([stack_frames(ring, own) for ring in self._rings], self._device) for own in places]

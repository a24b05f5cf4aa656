"""Moving NumPy arrays to a device as tensors. Copies to a GPU do not block."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast_proto.spaces import Array

_ALIGNMENT = 512
"""The alignment of CUDA's own allocations. With less, a kernel may sum in a different order."""


def to_tensor(array: Array, device: torch.device | str = "cpu") -> Tensor:
    """Convert `array` to a tensor on `device`. A copy to a GPU uses pinned memory, and does not block.

    Floats are always copied, since NumPy's alignment varies, which can change the bits of a matrix product.
    """
    tensor = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    if torch.device(device).type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.clone() if tensor.is_floating_point() else tensor


def on_device(value: Any, device: torch.device) -> Any:
    """Convert an array, or the arrays in a list, to tensors on `device`. Other values are unchanged."""
    if isinstance(value, np.ndarray):
        return to_tensor(value, device)
    if not isinstance(value, list):
        return value
    moved = copy.copy(value)  # with the attributes of a subclass
    if device.type == "cpu":
        moved[:] = [on_device(item, device) for item in value]
        return moved
    arrays = [item for item in value if isinstance(item, np.ndarray)]
    tensors = iter(PinnedUpload(arrays, device).send(arrays))
    moved[:] = [next(tensors) if isinstance(item, np.ndarray) else on_device(item, device) for item in value]
    return moved


class PinnedUpload:
    """A GPU buffer for arrays shaped like `examples`, which are uploaded together in one copy."""

    def __init__(self, examples: Sequence[Array], device: torch.device) -> None:
        self._dtypes = [array.dtype for array in examples]
        sizes = [array.size * dtype.itemsize for array, dtype in zip(examples, self._dtypes, strict=True)]
        *self._offsets, total = np.cumsum([0, *(size + -size % _ALIGNMENT for size in sizes)]).tolist()
        self._bytes = torch.empty(total, dtype=torch.uint8, device=device)
        self._tensors = [
            # `.data` gives each view its own version counter in autograd.
            self._bytes[offset : offset + size].view(getattr(torch, dtype.name)).view(array.shape).data
            for array, dtype, offset, size in zip(examples, self._dtypes, self._offsets, sizes, strict=True)
        ]

    def send(self, arrays: Sequence[Array]) -> list[Tensor]:
        """Start the upload, without blocking. Every call returns the same tensors."""
        if len(self._bytes):
            # Torch reuses pinned memory only after the copy from it has finished.
            pinned = torch.empty(len(self._bytes), dtype=torch.uint8, pin_memory=True)
            host = pinned.numpy()
            for array, dtype, offset in zip(arrays, self._dtypes, self._offsets, strict=True):
                np.ndarray(array.shape, dtype, host, offset)[...] = array
            self._bytes.copy_(pinned, non_blocking=True)
        return self._tensors


def quick_view(tensor: Tensor) -> Any:
    """A view for small in-place arithmetic. On a CPU it is a NumPy array, whose calls cost far less."""
    return tensor.numpy() if tensor.device.type == "cpu" else tensor


def narrowed(value: Any) -> Any:
    """Cast a float64 array to float32. Other values are unchanged."""
    return value.astype(np.float32) if isinstance(value, np.ndarray) and value.dtype == np.float64 else value

"""Arrays as tensors on a device. They reach a GPU with no waiting."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast_proto.spaces import Array

_ALIGNMENT = 512
"""That of a GPU's own allocations. A kernel may add in another order for an address that is less aligned."""


def to_tensor(array: Array, device: torch.device | str = "cpu") -> Tensor:
    """`array` on a device. It goes to a GPU through pinned memory, without waiting.

    Floats are always copied: NumPy leaves their alignment to chance, and that can change a product's bits.
    """
    tensor = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    if torch.device(device).type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.clone() if tensor.is_floating_point() else tensor


def on_device(value: Any, device: torch.device) -> Any:
    """Arrays become tensors there, and so do those in a list. The rest stays."""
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
    """Room on a GPU for arrays like the `examples`, which travel there in one copy."""

    def __init__(self, examples: Sequence[Array], device: torch.device) -> None:
        self._dtypes = [array.dtype for array in examples]
        sizes = [array.size * dtype.itemsize for array, dtype in zip(examples, self._dtypes, strict=True)]
        *self._offsets, total = np.cumsum([0, *(size + -size % _ALIGNMENT for size in sizes)]).tolist()
        self._bytes = torch.empty(total, dtype=torch.uint8, device=device)
        self._tensors = [
            # With `data`, autograd does not take a change to one for a change to all.
            self._bytes[offset : offset + size].view(getattr(torch, dtype.name)).view(array.shape).data
            for array, dtype, offset, size in zip(examples, self._dtypes, self._offsets, sizes, strict=True)
        ]

    def send(self, arrays: Sequence[Array]) -> list[Tensor]:
        """Gives the same tensors each time. It does not wait."""
        if len(self._bytes):
            # Torch hands out pinned memory again only once the copy from it is over.
            pinned = torch.empty(len(self._bytes), dtype=torch.uint8, pin_memory=True)
            host = pinned.numpy()
            for array, dtype, offset in zip(arrays, self._dtypes, self._offsets, strict=True):
                np.ndarray(array.shape, dtype, host, offset)[...] = array
            self._bytes.copy_(pinned, non_blocking=True)
        return self._tensors


def quick_view(tensor: Tensor) -> Any:
    """The same memory, for small sums in place. On a CPU that is an array, whose calls cost far less."""
    return tensor.numpy() if tensor.device.type == "cpu" else tensor


def narrowed(value: Any) -> Any:
    """An array of doubles as float32. Whatever else stays."""
    return value.astype(np.float32) if isinstance(value, np.ndarray) and value.dtype == np.float64 else value

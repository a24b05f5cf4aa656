"""Array operations for a group's observations and actions: NumPy on the host, or torch on a GPU."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from rollcast_proto import mapping
from rollcast_proto.config import Config
from rollcast_proto.gate import ActionGate
from rollcast_proto.nesting import value_at
from rollcast_proto.packing import LARGEST_REWARD, pack_batch
from rollcast_proto.spaces import Array, EnvSpec, Part


def finite(array: Array) -> bool:
    """Whether every value would be finite as a float32."""
    fits = np.isfinite(array) if array.itemsize <= 4 else abs(array) <= LARGEST_REWARD
    return 0 not in fits.tobytes()  # `all` costs three times as much on a few values


class HostArrays:
    on_gpu = False
    finite: Callable[[Any], bool] = staticmethod(finite)
    pack: Callable[[Part, Any, int], Any] = staticmethod(pack_batch)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return mapping.zeros(shape, dtype)

    def put(self, array: Array) -> Any:
        return array

    def to_host(self, array: Any) -> Array:
        return array  # type: ignore[no-any-return]

    def joined(self, arrays: list[Any]) -> Any:
        return np.concatenate(arrays)

    def gate(self, spec: EnvSpec) -> ActionGate:
        return ActionGate(spec)


class GpuArrays(HostArrays):
    """Keeps tensors on the simulator's GPU. It uses the torch that the simulator has imported."""

    on_gpu = True

    def __init__(self, device: Any) -> None:
        self._torch = sys.modules["torch"]
        self._device = device
        self.finite = lambda tensor: bool(tensor.float().isfinite().all())
        self.pack = _pack_tensor

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return self._torch.zeros(shape, dtype=getattr(self._torch, np.dtype(dtype).name), device=self._device)

    def put(self, array: Array) -> Any:
        return self._torch.tensor(array, device=self._device)

    def to_host(self, array: Any) -> Array:
        return array.cpu().numpy()  # type: ignore[no-any-return]

    def joined(self, arrays: list[Any]) -> Any:
        return self._torch.cat(arrays)

    def gate(self, spec: EnvSpec) -> ActionGate:
        return ActionGate(spec, self._torch, self._device)


def _pack_tensor(part: Part, observations: Any, count: int) -> Any:
    observations = value_at(observations, part.path)
    channels_first = observations.movedim(-1, -3) if part.channels_last else observations
    return channels_first.reshape(count, *part.wire_shape)


def arrays_for(config: Config, spec: EnvSpec, gpu: Any) -> HostArrays:
    """`GpuArrays` if the simulator and the policy share the device `gpu`, and nothing needs NumPy."""
    plain_observations = not any(part.discrete or part.padded for part in spec.observation)
    stays = gpu is not None and plain_observations and config.env.frame_stack == 1 and not config.env.wrappers
    return GpuArrays(gpu) if stays else HostArrays()

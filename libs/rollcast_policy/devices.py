"""Choosing a device, and making its arithmetic repeatable."""

import os
import platform
from typing import Any

import numpy as np
import torch

from rollcast_policy.compiler.graph import RUNTIME_VERSION
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import Array


def choose_device(name: str) -> torch.device:
    """`name` is `auto`, `cpu` or `cuda`."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "no GPU is visible" if torch.backends.cuda.is_built() else "this torch is built without CUDA"
        raise UsageError(f"--device cuda needs a GPU, but {cause}. Use --device cpu, or auto.")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    return torch.device("cuda")


def exit_0_with_gpu() -> None:
    os._exit(choose_device("auto").type != "cuda")


def describe_device(device: torch.device) -> str:
    """Whatever about this machine could change the bits of a result."""
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu
    return f"{hardware}, torch {torch.__version__}, NumPy {np.__version__}, ONNX Runtime {RUNTIME_VERSION}"


def to_tensor(array: Array, device: torch.device | str = "cpu") -> torch.Tensor:
    """`array` on a device. It goes to a GPU through pinned memory, without waiting.

    Floats are always copied: NumPy leaves their alignment to chance, and that can change a product's bits.
    """
    tensor = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    if torch.device(device).type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor if tensor.dtype != torch.float32 else tensor.clone()


def on_device(value: Any, device: torch.device) -> Any:
    """Arrays become tensors there, with doubles as float32, and so do those in a list. The rest stays."""
    if type(value) is list:
        return [on_device(item, device) for item in value]
    if not isinstance(value, np.ndarray):
        return value
    return to_tensor(value.astype(np.float32) if value.dtype == np.float64 else value, device)
